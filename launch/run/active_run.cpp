#include "launch/run/active_run.h"

#include "launch/run/model_writer.h"
#include "launch/run/update_probe.h"
#include "launch/spec/report.h"
#include "launch/spec/warnings.h"
#include "runtime/cpu/host_limits.h"
#include "runtime/io/text.h"

namespace shardwise {

ActiveRun::ActiveRun(PreparedRun& prepared, const RunSpec& spec, const Checkpoint* checkpoint,
                     Communicator& communicator, Console& console)
    : spec_(spec),
      communicator_(communicator),
      device_(prepared.back_end->device()),
      forecast_(prepared.programs.forecast()),
      launches_before_(device_.optimizer_launches()) {
  const BackEnd& back_end = *prepared.back_end;
  StateReader state;
  fail_together(communicator, [&] {
    if (checkpoint != nullptr)
      state = checkpoint->optimizer_states(spec.job.model.parameters, state_names(spec.job.storage));
  });
  console.line(describe_run(spec, back_end.kernel_architecture()));
  if (!back_end.locality().empty()) console.line(report_row("host", "on rank 0, " + back_end.locality()));
  console.line(report_row("memory", arena_sizes(forecast_.memory) + " per rank" + describe_plan_bytes(forecast_)));
  if (spec.job.hosts.count() > 1) console.line(report_row("traffic", describe_traffic(spec.job, forecast_)));
  if (prepared.disk) console.line(report_row("disk", describe_disk_traffic(spec, forecast_.disk_traffic)));
  fail_together(communicator, [&] {
    try {
      engine_ = std::make_unique<Engine>(spec.job, std::move(prepared.programs), device_, back_end.communicator(),
                                         prepared.disk.get());
    } catch (const PinningFailure& failure) {
      prepared.available.pinned = failure.most_bytes;
      check_memory(prepared.settled, forecast_, prepared.available);
      throw;
    }
  });
  if (prepared.disk && !prepared.disk->warning().empty()) console.warning(prepared.disk->warning());
  warn(prepared.cores, console);
  load(state, console);
}

// `resumed` is empty without a checkpoint. With one, only the frozen tensors come from the model's folders.
void ActiveRun::load(const StateReader& resumed, Console& console) const {
  const OpenModel& model = spec_.stated.model;
  const uint64_t seed = spec_.training.settings.seed;
  if (!resumed && model.base && model.base->lacks_task_head() && model.trained.empty())
    console.warning(fmt::format("the model's folder has no answer head, so it gets a fresh one, from seed {}.", seed));
  TensorSources trained;
  if (resumed) trained = by_tensor(model.tuned.parameters, std::bind_front(resumed, master_state, /*block=*/1));
  std::erase_if(trained, [&](const auto& entry) { return model.tuning.frozen.contains(entry.first); });
  const StartingWeights weights = model.starting_weights(seed, spec_.stated.platform.threads, std::move(trained));
  engine_->load(weights.values, weights.packed);
  if (resumed) engine_->load_states(resumed);
}

void ActiveRun::go_back_to(const Path& checkpoint, Console& console) const {
  std::optional<Checkpoint> opened;
  StateReader state;
  fail_together(communicator_, [&] {
    opened.emplace(checkpoint).verify(communicator_.rank(), communicator_.ranks());
    state = opened->optimizer_states(spec_.job.model.parameters, state_names(spec_.job.storage));
  });
  load(state, console);
}

void ActiveRun::warn(const CoreShare& cores, Console& console) const {
  for (const std::string& warning : warnings_about(spec_)) console.warning(warning);
  const int64_t idle = all_reduce_max(communicator_, cores.idle_cores);
  if (idle > 0 && !environment("OMPI_COMM_WORLD_SIZE").empty()) {
    console.warning(fmt::format(
        "the ranks are bound so that {} on a host will stay idle. To use them all, pass `--bind-to none` to mpirun.",
        counted(idle, "core")));
  }
  const Strategy& strategy = spec_.job.strategy;
  const bool offloads = strategy.offload.optimizer || strategy.offload.parameters || strategy.offload.activations;
  const Arena& host = engine_->arena(Space::host);
  if (all_reduce_max(communicator_, offloads && !host.pinned ? 1 : 0) > 0) {
    console.warning(
        fmt::format("the system would not lock the host arena's {} (see `ulimit -l`).\n"
                    "The run goes on, but that memory may be swapped out.",
                    format_bytes(host.bytes)));
  }
}

std::string ActiveRun::save(const Path* folder) const {
  bool has_changed = true;
  if (folder == nullptr) engine_->save({});
  std::string remark = folder != nullptr ? write_model(*folder, has_changed) : "";
  if (all_reduce_max(communicator_, has_changed ? 0 : 1) == 0) return remark;
  const bool scales_loss = spec_.training.settings.loss_scaling.dynamic;
  throw SharedError(
      fmt::format("no update has changed a weight, so no final/ is written.\n{}",
                  scales_loss ? "If every step was skipped while the loss scale fell, lower fp16.initial_scale_power "
                                "or train for longer."
                              : "Check that the steps have targets, and raise the learning rate or train for longer."),
      /*bad_input=*/false);
}

std::string ActiveRun::write_model(const Path& folder, bool& has_changed) const {
  const StatedRun& stated = spec_.stated;
  const OpenModel& model = stated.model;
  const uint64_t seed = spec_.training.settings.seed;
  ModelWriter writer = model.tuning.adapter
                           ? ModelWriter::adapter(folder, model, stated.save_type)
                           : ModelWriter::whole(folder, model, stated.save_type, stated.output.shard_bytes);
  UpdateProbe probe(tensors_of(model.tuned.parameters), model.tensors(seed), spec_.job.strategy.precision.master_type);
  engine_->save([&](int index, int64_t first, std::span<const float> values) {
    const Parameter& parameter = model.tuned.parameters[index];
    writer.write(parameter, first, values);
    for_parts(parameter, first, std::ssize(values), [&](const PartRun& run) {
      probe.observe(parameter.tensor_name(run.part), run.first, values.subspan(run.offset, run.count));
    });
  });
  // The frozen tensors come from their files, which may be more exact than the device's copy.
  writer.finish_with(model.merged_tensors(seed));
  describe_model_in(folder);
  model.tuning.adapter ? make_peft_folder(folder) : void(remove(folder / base_note_name));
  has_changed = probe.saw_change();
  const DType source_type = model.base && !model.tuning.adapter ? model.base->type() : DType::fp32;
  return probe.describe_rounding(stated.save_type, source_type, "save_dtype");
}

void ActiveRun::describe_model_in(const Path& folder) const {
  const StatedRun& stated = spec_.stated;
  const OpenModel& model = stated.model;
  write_model_config(folder, model.description, stated.save_type);
  if (stated.data.text) stated.data.text->write(folder);
  if (model.has_frozen_tensors()) model.base_note(spec_.training.settings.seed).write(folder);
  if (model.tuning.adapter) write_adapter_config(folder, *model.tuning.adapter, model.description);
}

Json ActiveRun::summary(const Traffic& traffic, int64_t steps, double tokens_per_second) const {
  const auto largest = [&](int64_t value) { return all_reduce_max(communicator_, value); };
  Json measured = {{"tokens_per_s", tokens_per_second}};
  measured["peak_rss_bytes"] = largest(peak_resident_bytes());
  measured["collectives_per_step"] = largest(traffic.collectives);
  measured["bytes_sent_per_step"] = largest(traffic.bytes_sent);
  const bool on_first_host = spec_.job.hosts.of(spec_.job.rank) == 0;
  measured["bytes_leaving_host_per_step"] = all_reduce_sum(communicator_, on_first_host ? traffic.bytes_leaving : 0);
  if (const std::optional<double> share = mfu_at(spec_.job, spec_.stated.platform, tokens_per_second))
    measured["mfu"] = *share;
  measured["optimizer_launches_per_step"] = largest((device_.optimizer_launches() - launches_before_) / steps);
  return {{"plan", plan_json(spec_, forecast_)}, {"measured", measured}};
}

}  // namespace shardwise
