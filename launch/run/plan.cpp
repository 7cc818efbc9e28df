// Works out a run's memory, traffic and predicted time, without its data or weights.
#include <fmt/format.h>

#include "launch/run/calls.h"
#include "launch/spec/auto_strategy.h"
#include "launch/spec/report.h"
#include "launch/spec/warnings.h"
#include "sharding/schedule/schedule.h"

namespace shardwise {
namespace {

void write_predicted_trace(const RunSpec& spec, const Path& path) {
  const Job& job = *spec.job;
  const Plan step =
      spec.mode == Mode::evaluate ? evaluation_plan(job) : unrolled_training_plan(job, job.strategy.batch.accumulation);
  write_timeline(path, "predicted for " + spec.platform.figures.name, step,
                 simulate(step, spec.platform.deployment(job.strategy)).spans);
}

std::string plan_report(const RunSpec& spec, const Forecast& planned, const AvailableMemory& available) {
  std::string text = describe_run(spec);
  if (available.host) text += "\n" + report_row("host", describe_planned_host(available));
  if (planned.memory[Space::disk].arena_bytes > 0)
    text += "\n" + report_row("disk", describe_disk_traffic(spec, planned.disk_traffic));
  text += fmt::format("\n{}\n\n{}", report_row("traffic", describe_traffic(*spec.job, planned)),
                      memory_table(planned.memory));
  if (const std::string clause = describe_plan_bytes(planned); !clause.empty())
    text += "\nThat is for the arenas" + clause + ".";
  return text;
}

PlanResult make_plan(const Settings& settings, const Caller& caller, const PlanOptions& options, int cores) {
  if (options.ranks < 1) refuse("a plan needs at least one rank, not {}.", options.ranks);
  if (!options.trace.empty()) check_json_output("--trace", options.trace, "traceEvents");
  // Rank 0 is the largest, since it alone stages what is saved.
  const std::unique_ptr<RunSpec> spec = read_planned_run(
      settings, {Command::plan, caller, options.hardware, options.evaluation}, 0, options.ranks, cores);
  const AvailableMemory available = planned_memory(*spec, options.host_bytes);
  settle_strategy(*spec, available, *make_single_rank_communicator());
  const Forecast planned = forecast(*spec->job);
  check_memory(*spec, planned, available);
  if (!options.trace.empty()) write_predicted_trace(*spec, options.trace);

  Json json = plan_json(*spec, planned);
  if (available.host) json["host_memory_bytes"] = available.whole_host;
  const Json& seconds = json["predicted_step_s"];
  return {.device_bytes = planned.memory[Space::device].arena_bytes,
          .host_bytes = planned.memory[Space::host].arena_bytes,
          .disk_bytes = planned.memory[Space::disk].arena_bytes,
          .step_seconds = seconds.is_null() ? std::nullopt : std::optional(seconds.get<double>()),
          .report = plan_report(*spec, planned, available),
          .json = ascii_json_text(json),
          .warnings = warnings_about(*spec),
          .strategy = describe_choice(spec->job->strategy),
          .step_tokens = tokens_of(*spec->job),
          .steps = spec->training.steps.value_or(0)};
}

}  // namespace

PlanResult plan(const Settings& settings, const Caller& caller, const PlanOptions& options, int cores) {
  try {
    return make_plan(settings, caller, options, cores);
  } catch (const std::bad_alloc&) {
    refuse("the plan itself does not fit into this process's memory, since it lists every pass of a wave{}.\n{}",
           options.trace.empty() ? "" : ", and with --trace of a whole step",
           options.trace.empty() ? "Lower accumulation_wave." : "Leave out --trace, or lower train_batch_size.");
  }
}

}  // namespace shardwise
