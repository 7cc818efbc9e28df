#include "launch/run/run_folder.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>

#include "runtime/error.h"
#include "sharding/training/checkpoint.h"

namespace shardwise {
namespace {

File locked(File file, const Path& folder) {
  // A file system without locks answers with another error, and then runs are not kept apart.
  if (::flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    refuse("output_dir {} is in use by a run that is still going. Set another output_dir.", folder.string());
  }
  return file;
}

File lock_file_in(const Path& folder) {
  prepare_output_dir(folder);
  return locked(File::create(folder / ".lock"), folder);
}

// The manifest comes first. There are none if the folder is no checkpoint that this run could have written.
std::vector<std::string> files_of_checkpoint(const Path& folder) {
  try {
    return is_symlink(folder) ? std::vector<std::string>{} : Checkpoint(folder).files();
  } catch (const InputError&) {
    return {};
  }
}

}  // namespace

void prepare_output_dir(const Path& folder) {
  std::error_code error;
  create_directories(folder, error);
  if (!error && ::access(folder.c_str(), W_OK | X_OK) != 0) error = {errno, std::generic_category()};
  if (error) refuse("output_dir {} cannot be written: {}.", folder.string(), error.message());
}

// A lock on the folder outlasts the removal of .lock, but a network file system honours only one on a file.
RunFolder::RunFolder(Path folder, bool may_resume)
    : folder_(std::move(folder)), lock_(lock_file_in(folder_)), handle_(locked(File::open_folder(folder_), folder_)) {
  if (!may_resume && (has_final() || exists(folder_ / "metrics.jsonl") || !checkpoints().empty())) {
    refuse(
        "output_dir {} holds a run, and resume_from_checkpoint is false. Set another output_dir, or remove that one.",
        folder_.string());
  }
}

Path RunFolder::place() const {
  const Path handle = fmt::format("/proc/self/fd/{}", handle_.descriptor());
  std::error_code ignored;
  for (const Path& candidate : {folder_, read_symlink(handle, ignored)}) {
    struct stat own{};
    struct stat found{};
    if (::fstat(handle_.descriptor(), &own) == 0 && ::stat(candidate.c_str(), &found) == 0 &&
        own.st_dev == found.st_dev && own.st_ino == found.st_ino)
      return candidate;
  }
  throw std::runtime_error(fmt::format(
      "output_dir {} was removed while the run was going, so nothing more is written there.", folder_.string()));
}

Json RunFolder::summary() const { return read_run_file(folder_ / "summary.json"); }

std::vector<int64_t> RunFolder::checkpoints() const { return checkpoint_steps(folder_); }

std::optional<Path> RunFolder::put_aside(const std::vector<Path>& paths, const char* name) const {
  std::optional<Path> aside;
  for (const Path& path : paths) {
    if (!exists(path)) continue;
    for (int number = 1; !aside; ++number) {
      const Path candidate = folder_ / fmt::format("{}-{}", name, number);
      if (create_directory(candidate)) aside = candidate;
    }
    publish(path, *aside / path.filename());
  }
  return aside;
}

RunFolder::Start RunFolder::begin(const Json& config, std::optional<int64_t> step) {
  for (const Path& path : std::vector<Path>(std::filesystem::directory_iterator(folder_), {})) {
    if (checkpoint_step_in(path.filename(), ".partial") || path == partial_name(folder_ / "final")) remove_all(path);
  }
  const std::array records{folder_ / "metrics.jsonl", folder_ / resolved_config_name};
  std::vector<Path> replaced{folder_ / "final", folder_ / "summary.json"};
  if (!step) replaced.insert(replaced.end(), records.begin(), records.end());
  for (const int64_t other : checkpoints()) {
    if (other > step) replaced.push_back(checkpoint_path(folder_, other));
  }
  Start start{.aside = put_aside(replaced, step ? "earlier" : "interrupted")};
  for (const Path& record : records) {
    if (start.aside && exists(record)) copy_file(record, *start.aside / record.filename());
  }
  write_json(folder_ / resolved_config_name, config);
  keep_log_up_to(step.value_or(-1), start);
  begun_ = std::chrono::steady_clock::now();
  return start;
}

// Drops the lines after `step`, since those steps will be done again, and a last line that was cut off.
void RunFolder::keep_log_up_to(int64_t step, Start& start) {
  const File file = metrics_.emplace(File::create(folder_ / "metrics.jsonl", /*keep=*/true));
  const std::vector<int64_t> saved = checkpoints();
  std::ifstream lines(file.path());
  for (std::string text; std::getline(lines, text) && !lines.eof(); metrics_bytes_ += std::ssize(text) + 1) {
    const Json line = parse_own_json_or_null(text);
    if (!line.is_object()) continue;
    if (line.value("step", Json()) > step) break;
    remember(line);
    start.evaluated = line.value("step", Json()) == step && line.contains("eval_loss");
    if (line.contains("eval_loss") &&
        std::ranges::binary_search(saved, as_integer(line.value("step", Json())).value_or(-1)))
      start.evaluations.push_back(line);
    if (line.value("elapsed_s", Json()).is_number()) earlier_seconds_ = line["elapsed_s"];
  }
  file.truncate(metrics_bytes_);
}

void RunFolder::log_step(const StepReport& report, const Metrics& more) {
  const Outcome& outcome = report.outcome;
  const std::chrono::duration<double> since_start = std::chrono::steady_clock::now() - begun_;
  nlohmann::ordered_json line = {{"step", report.step},
                                 {"loss", outcome.loss},  // null if not finite
                                 {"grad_norm", outcome.gradient_norm},
                                 {"lr", report.rate},
                                 {"tokens_per_s", static_cast<double>(outcome.tokens) / report.seconds},
                                 {"epoch", report.epoch},
                                 {"tokens", report.tokens},
                                 {"elapsed_s", earlier_seconds_ + since_start.count()}};
  for (const auto& [name, value] : more) line[name] = value;
  if (outcome.skipped) line["skipped"] = true;
  log(line);
}

void RunFolder::log_evaluation(int64_t step, const Metrics& losses) {
  nlohmann::ordered_json line = {{"step", step}};
  for (const auto& [name, loss] : losses) line[name] = loss;
  log(line);
}

void RunFolder::remember(const Json& line) {
  for (const auto& [name, value] : line.items()) {
    if (name == "step" || name == "loss" || name.starts_with("eval_")) last_figures_[name] = value;
  }
}

void RunFolder::log(const OrderedJson& line) {
  if (!metrics_) throw std::logic_error("a run logs before it has begun");
  const std::string text = json_text(line) + "\n";
  metrics_->write_at(metrics_bytes_, std::as_bytes(std::span(text)));
  metrics_bytes_ += std::ssize(text);
  remember(line);
}

void RunFolder::sync_log() const {
  if (metrics_) metrics_->sync();
}

void RunFolder::prune(int64_t kept, int64_t best) const {
  if (kept == INT32_MAX) return;
  const Path folder = place();
  std::vector<int64_t> steps = checkpoint_steps(folder);
  std::ranges::reverse(steps);
  for (const int64_t step : steps) {
    const Path path = checkpoint_path(folder, step);
    if (kept > 0 && (whole_checkpoints_.contains(step) || !files_of_checkpoint(path).empty())) {
      whole_checkpoints_.insert(step);
      --kept;
      continue;
    }
    const std::vector<std::string> files = files_of_checkpoint(path);
    if (files.empty() || step == best) continue;
    const auto is_listed = [&](const Path& file) { return std::ranges::count(files, file.filename().string()) > 0; };
    if (std::ranges::all_of(std::vector<Path>(std::filesystem::directory_iterator(path), {}), is_listed)) {
      publish(path, partial_name(path));  // so that a half-removed checkpoint is not taken for a damaged one
      remove_all(partial_name(path));
    } else {
      for (const std::string& name : files) remove(path / name);
    }
  }
}

RunFolder::PartialFinal::PartialFinal(const RunFolder& run) : run_(run), path_(partial_name(run.place() / "final")) {
  create_directory(path_);
}

RunFolder::PartialFinal::~PartialFinal() {
  std::error_code ignored;
  remove_all(path_, ignored);
}

Path RunFolder::PartialFinal::publish(const Json& summary) const {
  const Path folder = path_.parent_path();
  write_json(folder / "summary.json", summary);
  run_.sync_log();
  shardwise::publish(path_, folder / "final");
  return folder / "final";
}

}  // namespace shardwise
