#include "launch/run/run.h"

#include "launch/config/shipped.h"
#include "launch/run/calls.h"
#include "launch/run/identity.h"
#include "launch/run/kernel_checks.h"
#include "launch/spec/auto_strategy.h"
#include "launch/spec/report.h"
#include "launch/spec/warnings.h"
#include "models/bridge/bridge.h"
#include "runtime/io/text.h"
#include "sharding/warm_up.h"

namespace shardwise {
namespace {

std::unique_ptr<RunSpec> read_on_all_ranks(const Settings& settings, const RunRequest& request, const CoreShare& cores,
                                           Communicator& communicator, const Reporter& reporter) {
  const Hardware hardware = claim_hardware(settings, installed_cuda(), communicator);
  if (!hardware.warning.empty()) reporter.warning(hardware.warning);
  const RankInfo info{communicator.rank(),
                      communicator.ranks(),
                      cores.threads,
                      cores.host_cores,
                      static_cast<int>(communicator.local_ranks().size()),
                      communicator.hosts()};
  const auto on_progress = [&](const Path& file, int64_t done, int64_t bytes) {
    reporter.tell(&Observer::on_progress, WorkDone{WorkDone::Kind::tokenizing, done, bytes, file.string()});
  };
  std::unique_ptr<RunSpec> spec;
  // Rank 0 goes first, so that it is the one that downloads and tokenises, and shows how far it is.
  for (const bool first : {true, false}) {
    fail_together(communicator, [&] {
      if (first == (info.rank == 0)) spec = read_run(settings, request, hardware, info, on_progress);
    });
  }
  reporter.end_of_work();
  return spec;
}

// A folder that is missing is refused only once it is needed.
std::optional<int64_t> free_disk(const RunSpec& spec) {
  if (!spec.nvme_path) return std::nullopt;
  std::error_code error;
  const auto bytes = static_cast<int64_t>(space(*spec.nvme_path, error).available);
  return error ? std::nullopt : std::optional(bytes);
}

std::unique_ptr<DiskFile> open_disk(const RunSpec& spec, int64_t bytes) {
  if (bytes == 0) return nullptr;
  const Path folder = spec.nvme_path.value_or("");
  if (std::error_code ignored; !is_directory(folder, ignored))
    refuse("nvme_path {} is no folder on this host. Make it, or name another.", folder.string());
  return std::make_unique<DiskFile>(folder, bytes);
}

std::unique_ptr<const Samples> in_training_order(const RunSpec& spec, int64_t samples) {
  const uint64_t seed = spec.settings.data.seed.value_or(*spec.settings.seed);
  return spec.data.train->in_order(samples, spec.data.shuffle ? std::optional(seed) : std::nullopt);
}

void check_data(const RunSpec& spec) {
  const Data& data = spec.data;
  const Platform& platform = spec.platform;
  if (data.train)
    data.train->check(*in_training_order(spec, spec.training.samples.value_or(0)), platform.rank, platform.ranks);
  if (data.eval) data.eval->check(*data.eval, platform.rank, platform.ranks);
}

}  // namespace

Settings read_settings(const Configs& configs, Command command, Communicator& communicator) {
  const bool writes_nothing = command == Command::plan || command == Command::bench;
  return compute_together(
      communicator, [&] { return Settings(with_shipped_configs(configs.files, writes_nothing), configs.assignments); });
}

Run::Run(const Settings& settings, const RunRequest& request, Communicator& communicator, const Reporter& reporter)
    : communicator_(communicator),
      reporter_(reporter),
      cores_(share_cores(communicator)),
      spec_(read_on_all_ranks(settings, request, cores_, communicator, reporter)) {
  const RunSpec& spec = *spec_;
  const Platform& platform = spec.platform;
  communicator.set_timeout(platform.stall_timeout);
  check_same_on_all_ranks(spec, communicator);

  if (const auto& module = spec.model.description.bridged) {
    const std::optional<Gpu>& gpu = platform.hardware.gpu;
    fail_together(communicator, [&] {
      module->configure({gpu ? std::optional(gpu->index) : std::nullopt, platform.threads,
                         spec.stated_strategy.reproducible, spec.stated_strategy.precision.tf32});
    });
  }
  back_end_ = std::make_unique<BackEnd>(platform.hardware, platform.threads, communicator, platform.stall_timeout);
  // This comes first, so that cuBLASLt has taken its own memory before the rest is counted.
  if (platform.hardware.gpu) compare_with_cpu(*back_end_, spec, communicator, reporter);
  available_ = compute_together(communicator, [&] {
    return AvailableMemory{free_memory(), std::ssize(communicator.local_ranks()), back_end_->free_gpu_bytes(),
                           free_disk(spec)};
  });
  settle_with_routes();
  fail_together(communicator, [&] {
    programs_ = compile(*spec.job);
    forecast_ = programs_.forecast();
    check_memory(spec, forecast_, available_);
  });
  if (platform.hardware.gpu) compare_at_real_shapes(*back_end_, *spec.job, forecast_, communicator, reporter);
  fail_together(communicator, [&] { disk_ = open_disk(spec, forecast_.memory[Space::disk].arena_bytes); });
  fail_together(communicator, [&] { check_data(spec); });
}

// NCCL takes memory for the routes that a strategy uses. If the planner has counted on that memory, it chooses again.
void Run::settle_with_routes() {
  for (;;) {
    settle_strategy(*spec_, available_, communicator_);
    if (!available_.gpu || communicator_.ranks() == 1) return;
    warm_up_collectives(*spec_->job, back_end_->device(), back_end_->communicator());
    const int64_t before = available_.gpu.value_or(0);
    fail_together(communicator_, [&] { available_.gpu = back_end_->free_gpu_bytes(); });
    if (!spec_->search_space) return;
    const bool overflows = available_.gpu < before &&
                           limits_within(*spec_, available_).excess(shardwise::forecast(*spec_->job).memory) > 0;
    if (all_reduce_max(communicator_, overflows ? 1 : 0) == 0) return;
  }
}

void Run::start(const Checkpoint* checkpoint) {
  const RunSpec& spec = *spec_;
  const Job& job = *spec.job;
  launches_before_ = back_end_->device().optimizer_launches();
  StateReader states;
  std::string description;
  fail_together(communicator_, [&] {
    if (checkpoint != nullptr) states = checkpoint->optimizer_states(job.model.parameters, state_names(job.storage));
    description = describe_run(spec, back_end_->kernel_architecture());
  });
  reporter_.message(description);
  if (!back_end_->locality().empty()) reporter_.message(report_row("host", "on rank 0, " + back_end_->locality()));
  reporter_.message(report_row("memory", arena_sizes(forecast_.memory) + " per rank" + describe_plan_bytes(forecast_)));
  if (job.hosts.count() > 1) reporter_.message(report_row("traffic", describe_traffic(job, forecast_)));
  if (disk_) reporter_.message(report_row("disk", describe_disk_traffic(spec, forecast_.disk_traffic)));
  fail_together(communicator_, [&] {
    reporter_.failure()->rethrow();
    try {
      engine_ = std::make_unique<Engine>(job, std::move(programs_), back_end_->device(), back_end_->communicator(),
                                         disk_.get(), reporter_.failure());
    } catch (const PinningFailure& failure) {
      available_.pinned = failure.most_bytes;
      check_memory(spec, forecast_, available_);
      throw;
    }
  });
  if (disk_ && !disk_->warning().empty()) reporter_.warning(disk_->warning());
  warn();
  // `bench` measures the steps alone.
  if (has_task(job.model, dpo_task) && spec.command != Command::bench) score_with_reference();
  if (states || !reference_ || !reference_->has_loaded_start()) load(states);
}

void Run::score_with_reference() {
  const RunSpec& spec = *spec_;
  const Data& data = spec.data;
  std::vector<const Samples*> sets;
  const int64_t samples = spec.training.samples.value_or(0);
  if (data.train) sets.push_back(samples >= data.train->count() ? data.train.get() : &training_order(samples));
  if (data.eval && (spec.mode == Mode::evaluate || spec.training.evaluates)) sets.push_back(data.eval.get());
  reference_.emplace(spec, sets, *engine_, communicator_, reporter_);
}

const Samples& Run::completed(const Samples& samples) {
  return reference_ ? *orders_.emplace_back(reference_->added_to(samples)) : samples;
}

const Samples& Run::evaluation_set() { return completed(*spec_->data.eval); }

void Run::go_back_to(const Path& checkpoint) {
  StateReader states;
  fail_together(communicator_, [&] {
    const Checkpoint opened(checkpoint);
    opened.verify(communicator_.rank(), communicator_.ranks());
    states = opened.optimizer_states(spec_->job->model.parameters, state_names(spec_->job->storage));
  });
  load(states);
}

const Samples& Run::training_order(int64_t samples) {
  return completed(*orders_.emplace_back(in_training_order(*spec_, samples)));
}

// `resumed` is empty without a checkpoint. With one, only the frozen tensors come from the model's folders.
void Run::load(const StateReader& resumed) const {
  const OpenModel& model = spec_->model;
  const uint64_t seed = spec_->training.settings.seed;
  if (!resumed && model.base && model.base->lacks_task_head() && model.trained.empty())
    reporter_.warning(
        fmt::format("the model's folder has no {}, so it gets a fresh one, from seed {}.",
                    model.description.has_scores()
                        ? fmt::format("head for {}", counted(std::ssize(model.description.labels), "score"))
                        : "answer head",
                    seed));
  if (!resumed && model.base && model.base->lacks_pooler() && model.trained.empty())
    reporter_.warning("the model's folder has no pooler, so it gets a fresh one.");
  TensorSources trained;
  if (resumed) trained = by_tensor(model.tuned.parameters, std::bind_front(resumed, master_state, /*block=*/1));
  std::erase_if(trained, [&](const auto& entry) { return model.tuning.frozen.contains(entry.first); });
  const StartingWeights weights = model.starting_weights(seed, spec_->platform.threads, std::move(trained));
  engine_->load(weights.values, weights.packed);
  if (resumed) engine_->load_states(resumed);
}

void Run::warn() const {
  for (const std::string& warning : warnings_about(*spec_)) reporter_.warning(warning);
  const int64_t idle = all_reduce_max(communicator_, cores_.idle_cores);
  if (idle > 0 && !environment("OMPI_COMM_WORLD_SIZE").empty()) {
    reporter_.warning(fmt::format(
        "the ranks are bound so that {} on a host will stay idle. To use them all, pass `--bind-to none` to mpirun.",
        counted(idle, "core")));
  }
  const Strategy& strategy = spec_->job->strategy;
  const bool offloads = strategy.offload.optimizer || strategy.offload.parameters || strategy.offload.activations;
  const Arena& host = engine_->arena(Space::host);
  if (all_reduce_max(communicator_, offloads && !host.pinned ? 1 : 0) > 0) {
    reporter_.warning(
        fmt::format("the system would not lock the host arena's {} (see `ulimit -l`).\n"
                    "The run goes on, but that memory may be swapped out.",
                    format_bytes(host.bytes)));
  }
}

Json Run::summary(const Traffic& traffic, int64_t steps, double tokens_per_second) const {
  const auto largest = [&](int64_t value) { return all_reduce_max(communicator_, value); };
  Json measured = {{"tokens_per_s", tokens_per_second}};
  measured["peak_rss_bytes"] = largest(peak_resident_bytes());
  measured["collectives_per_step"] = largest(traffic.collectives);
  measured["bytes_sent_per_step"] = largest(traffic.bytes_sent);
  const bool on_first_host = spec_->job->hosts.of(spec_->job->rank) == 0;
  measured["bytes_leaving_host_per_step"] = all_reduce_sum(communicator_, on_first_host ? traffic.bytes_leaving : 0);
  if (const std::optional<double> share = mfu_at(*spec_->job, spec_->platform, tokens_per_second))
    measured["mfu"] = *share;
  measured["optimizer_launches_per_step"] =
      largest((back_end_->device().optimizer_launches() - launches_before_) / steps);
  return {{"plan", plan_json(*spec_, forecast_)}, {"measured", measured}};
}

}  // namespace shardwise
