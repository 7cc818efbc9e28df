// `shardwise plan`: a run's memory, traffic and predicted time, without its data or weights.
#include <fmt/format.h>

#include "launch/commands/commands.h"
#include "launch/spec/auto_strategy.h"
#include "launch/spec/report.h"
#include "launch/spec/warnings.h"
#include "sharding/schedule/schedule.h"

namespace shardwise {
namespace {

void show_plan(const Request& request, int cores, Console& console) {
  const std::string& trace = request.plan.trace;
  if (!trace.empty()) check_json_output("--trace", trace, "traceEvents");
  // Rank 0 is the largest, since it alone stages what is saved.
  const std::unique_ptr<const StatedRun> stated = read_planned_run(request, 0, request.ranks.value_or(1), cores);
  const AvailableMemory available = planned_memory(*stated, request.plan.host_bytes);
  const SettledJob settled = settle_strategy(*stated, available, *make_single_rank_communicator());
  const Job& job = *settled.job;
  const Forecast planned = forecast(job);
  check_memory(settled, planned, available);
  if (!trace.empty()) {
    const Plan plan = job.mode() == Mode::evaluate ? evaluation_plan(job)
                                                   : unrolled_training_plan(job, job.strategy.batch.accumulation);
    write_timeline(trace, "predicted for " + stated->platform.figures.name, plan,
                   simulate(plan, stated->platform.deployment(job.strategy)).spans);
  }

  const RunSpec spec = make_run_spec(settled);
  if (request.plan.json) {
    Json json = plan_json(spec, planned);
    if (available.host) json["host_memory_bytes"] = available.whole_host;
    return console.line(ascii_json_text(json));
  }
  console.line(describe_run(spec));
  if (available.host) console.line(report_row("host", describe_planned_host(available)));
  if (planned.memory[Space::disk].arena_bytes > 0)
    console.line(report_row("disk", describe_disk_traffic(spec, planned.disk_traffic)));
  console.line(
      fmt::format("{}\n\n{}", report_row("traffic", describe_traffic(job, planned)), memory_table(planned.memory)));
  if (!describe_plan_bytes(planned).empty())
    console.line("That is for the arenas" + describe_plan_bytes(planned) + ".");
  for (const std::string& warning : warnings_about(spec)) console.warning(warning);
}

}  // namespace

void plan_command(const Request& request, int cores, Console& console) {
  try {
    show_plan(request, cores, console);
  } catch (const std::bad_alloc&) {
    refuse("the plan itself does not fit into this process's memory, since it lists every pass of a wave{}.\n{}",
           request.plan.trace.empty() ? "" : ", and with --trace of a whole step",
           request.plan.trace.empty() ? "Lower accumulation_wave." : "Leave out --trace, or lower train_batch_size.");
  }
}

}  // namespace shardwise
