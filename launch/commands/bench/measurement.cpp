#include "launch/commands/bench/measurement.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "launch/commands/calibrate.h"
#include "launch/run/run.h"
#include "launch/spec/report.h"
#include "runtime/cpu/host_limits.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

std::string name_precision(const Precision& precision) {
  std::string type(name_of(precision.type));
  if (!precision.tf32) return type;
  return precision.type == DType::fp32 ? "tf32" : type + " with tf32";
}

// The links that these ranks cannot measure keep the figures of a typical processor.
HardwareFile calibrate_cpu(const Run& run) {
  const Platform& platform = run.spec().platform;
  HardwareFile figures =
      read_hardware(calibrate({platform.hardware, run.back_end(), platform.threads, run.cores().host_cores, nullptr,
                               run.spec().job->strategy.precision.type}),
                    "calibration");
  if (platform.ranks == 1) figures.machine.interconnect = platform.figures.machine.interconnect;
  if (platform.hosts.count() == 1) figures.machine.network = platform.figures.machine.network;
  return figures;
}

// The hardware figures for a case's MFU and predicted time. The planner has used the figures that `train` would use.
Platform reference_platform(const Run& run, std::optional<HardwareFile>& calibrated, Communicator& communicator) {
  Platform platform = run.spec().platform;
  if (!platform.figures_are_stated && !platform.hardware.gpu) {
    const bool is_known =
        calibrated && calibrated->machine.flops_per_s.contains(run.spec().job->strategy.precision.type);
    if (all_reduce_max(communicator, communicator.rank() == 0 && !is_known ? 1 : 0) > 0)
      calibrated = calibrate_cpu(run);
    const Machine actual = platform.figures.machine;
    if (communicator.rank() == 0) platform.figures = calibrated.value_or(platform.figures);
    platform.figures.machine.cores = actual.cores;
    platform.figures.machine.ranks_per_host = actual.ranks_per_host;
  }
  platform.figures_are_stated = true;
  return platform;
}

std::string describe_figures(const Platform& platform) {
  if (platform.figures_are_stated) return "the figures of " + platform.figures.name;
  if (!platform.hardware.gpu) return "the rates that this processor reached in a calibration";
  return fmt::format("the built-in figures of {}, as the nearest to this GPU", platform.figures.name);
}

// A step's time includes the update of the step before it. So a step is timed only if that one was not skipped, as fp16
// does while its loss scale settles. Returns the traffic of a step.
Traffic time_steps(Run& run, int64_t steps, Measurement& measurement) {
  const RunSpec& spec = run.spec();
  SavePolicy policy;
  Traffic traffic;
  while (std::ssize(measurement.step_seconds) < steps) {
    const int64_t more = warm_up_steps + steps - std::ssize(measurement.step_seconds);
    bool follows_update = false;
    const auto on_step = [&](const StepReport& report) {
      if (follows_update && report.step > policy.start.step + warm_up_steps) {
        measurement.step_seconds.push_back(report.seconds);
        measurement.tokens += report.outcome.tokens;
      }
      follows_update = !report.outcome.skipped;
    };
    const Samples& samples = run.training_order(policy.start.samples + more * spec.job->batch_size());
    const TrainingTotals totals =
        run_training_loop(run.engine(), samples, nullptr, spec.training.settings, {.on_step = on_step}, policy);
    policy.start = totals.reached;
    traffic = totals.traffic;
  }
  return traffic;
}

// Warns of each --set that has no effect on this case. A file's unused keys are not listed, since most are about its
// data.
void warn_of_idle_assignments(const RunSpec& spec, const Reporter& reporter) {
  std::vector<Entry> idle = spec.resolved.without_effect;
  idle.push_back(spec.settings.output_dir.entry());
  for (const Entry& entry : idle) {
    if (entry.is_stated() && entry.origin == command_line_origin)
      reporter.warning(fmt::format("--set {} has no effect on this benchmark.", entry.spelling));
  }
}

}  // namespace

double Measurement::mean_step_seconds() const {
  return std::accumulate(step_seconds.begin(), step_seconds.end(), 0.0) / static_cast<double>(step_seconds.size());
}

double Measurement::tokens_per_second() const {
  return static_cast<double>(tokens) / static_cast<double>(step_seconds.size()) / mean_step_seconds();
}

std::optional<double> Measurement::spread() const {
  if (step_seconds.size() < 2) return std::nullopt;
  const double mean = mean_step_seconds();
  double squares = 0;
  for (const double seconds : step_seconds) squares += (seconds - mean) * (seconds - mean);
  return std::sqrt(squares / static_cast<double>(step_seconds.size() - 1)) / mean;
}

Measurement measure_case(const Settings& settings, BenchContext& context, Communicator& communicator) {
  const Reporter reporter(context.observer, communicator);
  const AffinityKeeper keeper;
  Run run(settings, context.request, communicator, reporter);
  const RunSpec& spec = run.spec();
  const Job& job = *spec.job;
  warn_of_idle_assignments(spec, reporter);
  const Platform reference = reference_platform(run, context.calibrated, communicator);
  const MemoryUse planned = run.forecast().memory;
  Measurement measurement{.batch_size = job.batch_size(),
                          .sequence_length = job.strategy.batch.sequence_length,
                          .processors = reference.processors(),
                          .predicted_step_seconds = predict_step(job, reference.deployment(job.strategy)),
                          .model = spec.model.description.summary,
                          .device = spec.platform.hardware.describe(),
                          .precision = name_precision(job.strategy.precision),
                          .figures = describe_figures(spec.platform),
                          .choice = spec.search_space ? describe_choice(job.strategy) : ""};

  context.on_start(measurement.predicted_step_seconds * static_cast<double>(warm_up_steps + context.steps));
  forget_peak_resident_bytes();
  run.start();
  const Traffic traffic = time_steps(run, context.steps, measurement);

  const Json summary = run.summary(traffic, context.steps, measurement.tokens_per_second());
  const Json& measured = summary["measured"];
  measurement.plan = summary["plan"];
  measurement.traffic = {measured["collectives_per_step"], measured["bytes_sent_per_step"],
                         measured["bytes_leaving_host_per_step"]};
  measurement.mfu = mfu_at(job, reference, measurement.tokens_per_second()).value_or(0);
  measurement.host_memory = {measured["peak_rss_bytes"], planned[Space::host].arena_bytes};
  if (const std::optional<Gpu>& gpu = spec.platform.hardware.gpu) {
    // Nothing is freed on a GPU during a run, so what is in use at its end is the peak.
    const int64_t used = gpu->bytes - run.back_end().free_gpu_bytes().value_or(0);
    measurement.gpu_memory = {all_reduce_max(communicator, used), planned[Space::device].arena_bytes};
  } else {
    measurement.host_memory.planned += planned[Space::device].arena_bytes;
  }
  return measurement;
}

}  // namespace shardwise
