#include "launch/run/active_run.h"

#include "launch/run/identity.h"
#include "launch/spec/auto_strategy.h"
#include "launch/spec/report.h"
#include "runtime/io/text.h"

namespace shardwise {

ActiveRun::ActiveRun(const Request& request, Communicator& communicator, Console& console)
    : communicator_(communicator), console_(console), cores_(share_cores(communicator)) {
  Config config = read_config(request, communicator_);
  const Hardware hardware = claim_hardware(config, installed_cuda(), communicator_);
  if (!hardware.warning.empty()) console_.warning(hardware.warning);
  const RankInfo rank_info{communicator_.rank(),
                           communicator_.ranks(),
                           cores_.threads,
                           cores_.host_cores,
                           &console_,
                           static_cast<int>(communicator_.local_ranks().size())};
  // Rank 0 goes first, so that it is the one that downloads and tokenises, and shows how far it is.
  const auto set_up = [&] { spec_ = std::make_unique<RunSpec>(request, std::move(config), hardware, rank_info); };
  fail_together(communicator_, [&] {
    if (rank_info.rank == 0) set_up();
  });
  Json identity;
  fail_together(communicator_, [&] {
    if (rank_info.rank != 0) set_up();
    const ModelDescription& description = spec_->description;
    if (description.folder) stored_ = std::make_unique<StoredWeights>(*description.folder, description);
    save_type_ = spec_->save_type.value_or(stored_ ? stored_->type() : DType::fp32);
    spec_->config.resolve("save_dtype", name_of(save_type_));
    identity = identity_of(*spec_, stored_.get());
  });
  communicator_.set_timeout(spec_->stall_timeout);
  check_same_on_all_ranks(*spec_, identity, communicator_);
}

void ActiveRun::check(const Samples* run) {
  back_end_ = std::make_unique<BackEnd>(spec_->hardware, spec_->threads, communicator_, spec_->stall_timeout);
  if (spec_->hardware.gpu) spec_->hardware.gpu->kernel_architecture = back_end_->kernel_architecture();
  AvailableMemory available;
  fail_together(communicator_, [&] {
    if (spec_->hardware.gpu) check_kernels();  // first, so that cuBLASLt has taken its own memory
    available = {free_memory(), std::ssize(communicator_.local_ranks()), back_end_->free_gpu_bytes()};
  });
  settle_strategy(*spec_, available, communicator_);
  fail_together(communicator_, [&] {
    programs_ = compile(*spec_->job);
    forecast_ = programs_.forecast();
    check_memory(*spec_, forecast_.memory, available);
  });
  fail_together(communicator_, [&] {
    const Data& data = spec_->data;
    if (run != nullptr) data.train->check(*run, communicator_.rank(), communicator_.ranks());
    if (data.eval) data.eval->check(*data.eval, communicator_.rank(), communicator_.ranks());
  });
}

void ActiveRun::check_kernels() {
  const int64_t head_size = spec_->description.model.head_size;
  const Strategy& strategy = spec_->job->strategy;
  for (const Finding& finding : back_end_->check_kernels(strategy.type, {head_size}, strategy.tf32)) {
    if (finding.passed()) continue;
    throw std::runtime_error(
        fmt::format("the GPU's result differs from the CPU's by {:.1e}, where {:.1e} is allowed, in: {}.\n"
                    "Nothing was trained. Run `shardwise selftest`, and put its table into a bug report.",
                    finding.error, finding.limit, finding.name));
  }
  launches_before_ = back_end_->device().optimizer_launches();
}

Json ActiveRun::begin_at(const TrainingState& state) {
  spec_->begin_at(state);
  return identity_of(*spec_, stored_.get());
}

Engine& ActiveRun::start(const Checkpoint* checkpoint) {
  StateSource state;
  fail_together(communicator_, [&] {
    if (checkpoint != nullptr) state = checkpoint->source(spec_->description.model.parameters);
  });
  console_.line(describe_setup(*spec_));
  if (!back_end_->locality().empty()) console_.line(fmt::format("{:<10} on rank 0, {}", "host", back_end_->locality()));
  console_.line(fmt::format("{:<10} {} per rank", "memory", arena_sizes(forecast_.memory)));
  fail_together(communicator_, [&] {
    engine_ =
        std::make_unique<Engine>(*spec_->job, std::move(programs_), back_end_->device(), back_end_->communicator());
  });
  warn();
  if (checkpoint != nullptr) {
    engine_->load_state(state);
  } else {
    if (stored_ && stored_->lacks_task_head()) {
      console_.warning(fmt::format("the model's folder has no answer head, so it gets a fresh one, from seed {}.",
                                   spec_->training.seed));
    }
    const WeightSource fresh = fresh_weights(spec_->description.model, spec_->training.seed);
    engine_->load(stored_ ? stored_->source(fresh) : fresh);
  }
  return *engine_;
}

void ActiveRun::warn() {
  const int64_t idle = all_reduce_max(communicator_, cores_.idle_cores);
  if (idle > 0 && !environment("OMPI_COMM_WORLD_SIZE").empty()) {
    console_.warning(fmt::format(
        "the ranks are bound so that {} on a host will stay idle. To use them all, pass `--bind-to none` to mpirun.",
        counted(idle, "core")));
  }
  const Strategy& strategy = spec_->job->strategy;
  const bool offloads = strategy.offload_optimizer || strategy.offload_parameters || strategy.offload_activations;
  const Arena& host = engine_->arena(Space::host);
  if (all_reduce_max(communicator_, offloads && !host.pinned ? 1 : 0) > 0) {
    console_.warning(
        fmt::format("the system would not lock the host arena's {} (see `ulimit -l`).\n"
                    "The run goes on, but that memory may be swapped out.",
                    format_bytes(host.bytes)));
  }
  if (stored_ && !stored_->unused().empty()) {
    console_.warning(fmt::format("the model has no use for {} in its folder, such as {}.",
                                 counted(std::ssize(stored_->unused()), "tensor"), stored_->unused().front()));
  }
}

void ActiveRun::save(const Path* folder) {
  if (folder == nullptr) return engine_->save({});
  WeightsWriter writer(*folder, exported_parameters(), save_type_, spec_->shard_bytes);
  engine_->save(std::bind_front(&WeightsWriter::write, &writer));
  writer.finish();
  describe_model_in(*folder);
}

const std::vector<Parameter>& ActiveRun::exported_parameters() const {
  return stored_ ? stored_->parameters() : spec_->description.model.parameters;
}

void ActiveRun::describe_model_in(const Path& folder) const {
  write_model_config(folder, spec_->description, save_type_);
  if (spec_->data.text) spec_->data.text->write(folder);
}

Json ActiveRun::summary(const Traffic& traffic, int64_t steps, double tokens_per_second) const {
  const auto largest = [&](int64_t value) { return all_reduce_max(communicator_, value); };
  Json measured = {{"tokens_per_s", tokens_per_second}};
  measured["peak_rss_bytes"] = largest(peak_resident_bytes());
  measured["collectives_per_step"] = largest(traffic.collectives);
  measured["bytes_sent_per_step"] = largest(traffic.bytes_sent);
  measured["optimizer_launches_per_step"] =
      largest((back_end_->device().optimizer_launches() - launches_before_) / steps);
  return {{"plan", plan_json(*spec_, forecast_)}, {"measured", measured}};
}

}  // namespace shardwise
