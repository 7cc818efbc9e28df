#include "launch/run_folder.h"

#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "runtime/error.h"

namespace shardwise {
namespace {

constexpr std::array run_files{"metrics.jsonl", "resolved_config.json", "summary.json", "final.partial"};

File lock(const Path& folder) {
  prepare_output_dir(folder);
  File file = File::create(folder / ".lock");
  // A file system without locks answers with another error, and then runs are not kept apart.
  if (::flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    refuse("output_dir {} is in use by a run that is still going. Set another output_dir.", folder.string());
  }
  return file;
}

}  // namespace

void prepare_output_dir(const Path& folder) {
  std::error_code error;
  create_directories(folder, error);
  if (!error && ::access(folder.c_str(), W_OK | X_OK) != 0) error = {errno, std::generic_category()};
  if (error) refuse("output_dir {} cannot be written: {}.", folder.string(), error.message());
}

RunFolder::RunFolder(Path folder, Json config, bool may_resume)
    : folder_(std::move(folder)),
      config_(std::move(config)),
      lock_(lock(folder_)),
      finished_(exists(folder_ / "final")) {
  const Path earlier_config = folder_ / "resolved_config.json";
  if (!may_resume && (finished_ || exists(folder_ / "metrics.jsonl"))) {
    refuse(
        "output_dir {} holds a run, and resume_from_checkpoint is false. Set another output_dir, or remove that one.",
        folder_.string());
  }
  if (finished_ && !(exists(earlier_config) && read_json_object(earlier_config) == config_)) {
    refuse("output_dir {} holds the final/ of a run with other settings. Set another output_dir, or remove that one.",
           folder_.string());
  }
}

std::optional<Path> RunFolder::begin() {
  std::optional<Path> aside;
  for (const char* name : run_files) {
    if (!exists(folder_ / name)) continue;
    for (int number = 1; !aside; ++number) {
      const Path candidate = folder_ / fmt::format("interrupted-{}", number);
      if (create_directory(candidate)) aside = candidate;
    }
    publish(folder_ / name, *aside / name);
  }
  write_json(folder_ / "resolved_config.json", config_);
  metrics_ = File::create(folder_ / "metrics.jsonl");
  return aside;
}

void RunFolder::log_step(const StepReport& report, bool with_loss_scale) {
  const Outcome& outcome = report.outcome;
  nlohmann::ordered_json line = {{"step", report.step},
                                 {"loss", outcome.loss},  // null if not finite
                                 {"grad_norm", outcome.gradient_norm},
                                 {"lr", report.rate},
                                 {"tokens_per_s", static_cast<double>(outcome.tokens) / report.seconds}};
  if (with_loss_scale) line["loss_scale"] = report.loss_scale;
  if (outcome.skipped) line["skipped"] = true;
  log(line.dump());
}

void RunFolder::log_evaluation(int64_t step, double loss) {
  log(nlohmann::ordered_json{{"step", step}, {"eval_loss", loss}}.dump());
}

void RunFolder::log(const std::string& line) {
  if (!metrics_) throw std::logic_error("a run logs before it has begun");
  const std::string text = line + "\n";
  metrics_->write_at(metrics_bytes_, std::as_bytes(std::span(text)));
  metrics_bytes_ += std::ssize(text);
}

void RunFolder::write_final(const std::function<void(const Path&)>& fill) const {
  const Path partial = folder_ / "final.partial";
  create_directory(partial);
  fill(partial);
  publish(partial, folder_ / "final");
}

void RunFolder::write_summary(const Json& summary) const { write_json(folder_ / "summary.json", summary); }

}  // namespace shardwise
