#include "launch/output/trackers.h"

#include <algorithm>

#include "runtime/error.h"

namespace shardwise {

std::vector<std::string> read_trackers(const LogSettings& logging) {
  const Json named = logging.report_to.value_or(Json());
  std::vector<std::string> services;
  for (const std::string service : {"wandb", "mlflow", "trackio"}) {
    if (std::count(named.begin(), named.end(), service) > 0 || (service == "wandb" && logging.wandb.value_or(false)))
      services.push_back(service);
  }
  return services;
}

Trackers::Trackers(const std::vector<std::string>& services, const Reporter& reporter) : reporter_(reporter) {
  constexpr const char* script =
#include "tracker_script.inc"
      ;
  for (const std::string& service : services) {
    const std::string remedy = fmt::format("`pip install {}`, or set report_to to none", service);
    const std::string purpose = fmt::format("the logs for {}", service);
    trackers_.push_back({service, std::make_unique<PythonChild>(
                                      script, PythonChild::Library{service.c_str(), remedy.c_str(), purpose.c_str()})});
  }
}

Trackers::~Trackers() {
  try {
    finish("failed");
  } catch (const std::exception&) {
    trackers_.clear();  // The run's own failure is the one to report.
  }
}

void Trackers::start(const LogSettings& logging, const Path& output_dir, const Json& config, bool resumes) {
  const Path folder = weakly_canonical(absolute(output_dir));
  for (const Tracker& tracker : trackers_) {
    tracker.child->tell(json_text({{"service", tracker.service},
                                   {"folder", folder.string()},
                                   {"folder_name", folder.filename().string()},
                                   {"name", logging.run_name.value_or("")},
                                   {"project", logging.project.value_or("shardwise")},
                                   {"wandb_project", logging.wandb_project.value_or("")},
                                   {"wandb_team", logging.wandb_team.value_or("")},
                                   {"wandb_group", logging.wandb_group.value_or("")},
                                   {"config", config},
                                   {"resumes", resumes}}));
  }
  has_started_ = true;
}

void Trackers::listen(Tracker& tracker, std::chrono::milliseconds patience) {
  const Json said = parse_own_json_or_null(tracker.child->listen(patience).value_or(""));
  const std::string& service = tracker.service;
  if (said.contains("message"))
    reporter_.message(fmt::format("{:<10} {}", service, said["message"].get<std::string>()));
  if (said.contains("warning"))
    reporter_.warning(
        fmt::format("{} fails. The run goes on, and tries again: {}", service, said["warning"].get<std::string>()));
  if (tracker.child->has_ended())
    reporter_.warning(fmt::format("{} has not got every step. They are all in metrics.jsonl.", service));
  if (tracker.child->has_ended() || said.contains("done")) tracker.child.reset();
}

void Trackers::report() {
  for (Tracker& tracker : trackers_) {
    if (tracker.child) listen(tracker, {});
  }
}

void Trackers::finish(const std::string& ending) {
  using namespace std::chrono_literals;
  if (!std::exchange(has_started_, false)) return;
  for (const Tracker& tracker : trackers_) {
    if (tracker.child) tracker.child->tell(ending);
  }
  // A run that is being stopped may have little time, and its resume sends what is missing.
  const auto deadline = std::chrono::steady_clock::now() + (ending == "finished" ? 60s : 15s);
  for (Tracker& tracker : trackers_) {
    while (tracker.child && std::chrono::steady_clock::now() < deadline) listen(tracker, 100ms);
    if (tracker.child)
      reporter_.warning(fmt::format("{} does not answer, and has not got every step. They are all in metrics.jsonl.",
                                    tracker.service));
  }
  trackers_.clear();
}

}  // namespace shardwise
