#include "launch/run/final_model.h"

#include "launch/run/model_writer.h"
#include "launch/run/update_probe.h"

namespace shardwise {
namespace {

std::string write_model(const RunSpec& spec, const std::function<void(const WeightSink&)>& save, const Path& folder,
                        bool& has_changed) {
  const OpenModel& model = spec.model;
  const uint64_t seed = spec.training.settings.seed;
  ModelWriter writer = model.tuning.adapter
                           ? ModelWriter::adapter(folder, model, spec.output.save_type)
                           : ModelWriter::whole(folder, model, spec.output.save_type, spec.output.shard_bytes, seed);
  // A session no longer has its starting weights, and may export at any time.
  const bool is_session = spec.command == Command::session;
  UpdateProbe probe(tensors_of(model.tuned.parameters), is_session ? TensorSources{} : model.tensors(seed),
                    spec.job->strategy.precision.master_type);
  const auto write = [&](int index, int64_t first, std::span<const float> values) {
    const Parameter& parameter = model.tuned.parameters[index];
    writer.write(parameter, first, values);
    for_parts(parameter, first, std::ssize(values), [&](const PartRun& run) {
      probe.observe(parameter.tensor_name(run.part), run.first, values.subspan(run.offset, run.count));
    });
  };
  save(write);
  // The frozen tensors come from their files, which may be more exact than the device's copy.
  writer.finish_with(model.merged_tensors(seed));
  describe_model_in(spec, folder);
  if (model.tuning.adapter) {
    make_peft_folder(folder);
  } else {
    remove(folder / base_note_name);
  }
  has_changed = is_session || probe.saw_change();
  const DType source_type = model.base && !model.tuning.adapter ? model.base->type() : DType::fp32;
  return probe.describe_rounding(spec.output.save_type, source_type, "save_dtype");
}

}  // namespace

std::string save_model(const RunSpec& spec, Engine& engine, const Path* folder, Communicator& communicator) {
  // Rank 0 takes part in the gathers even if it cannot write, so that all ranks learn of its failure together.
  DeferredFailure failure(communicator.ranks());
  bool has_gathered = false;
  const auto save = [&](const WeightSink& sink) {
    has_gathered = true;
    engine.save([&](int index, int64_t first, std::span<const float> values) {
      failure.attempt([&] { sink(index, first, values); });
    });
    failure.rethrow();
  };
  bool has_changed = true;
  std::string remark;
  if (folder != nullptr) failure.attempt([&] { remark = write_model(spec, save, *folder, has_changed); });
  if (!has_gathered) engine.save([](int /*index*/, int64_t /*first*/, std::span<const float> /*values*/) {});
  failure.throw_together(communicator);
  if (all_reduce_max(communicator, has_changed ? 0 : 1) == 0) return remark;
  const bool scales_loss = spec.training.settings.loss_scaling.dynamic;
  throw SharedError(
      fmt::format("no update has changed a weight, so no final/ is written.\n{}",
                  scales_loss ? "If every step was skipped while the loss scale fell, lower fp16.initial_scale_power "
                                "or train for longer."
                              : "Check that the steps have targets, and raise the learning rate or train for longer."),
      /*bad_input=*/false);
}

void describe_model_in(const RunSpec& spec, const Path& folder) {
  const OpenModel& model = spec.model;
  write_model_config(folder, model.description, spec.output.save_type);
  if (spec.data.text) spec.data.text->write(folder);
  if (model.needs_base_for_export()) model.base_note(spec.training.settings.seed).write(folder);
  if (model.copies_base_files() && !model.tuning.adapter) copy_other_files(model.source.base.value_or(""), folder);
  if (model.tuning.adapter) write_adapter_config(folder, *model.tuning.adapter, model.description);
}

}  // namespace shardwise
