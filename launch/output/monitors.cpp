#include "launch/output/monitors.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "launch/config/keys.h"
#include "launch/output/event_file.h"
#include "runtime/error.h"
#include "runtime/io/steady_file.h"

namespace shardwise {
namespace {

// A file for each tag. Several runs may share one, so a header stands before each stretch of one run's rows. A note in
// output_dir says where this run's last stretch starts, and a run that resumes takes back rows only from that.
class CsvFiles {
 public:
  CsvFiles(Path folder, const Path& output_dir, int64_t resumed_at)
      : folder_(std::move(folder)), note_(output_dir / ".csv_monitor.json"), resumed_at_(resumed_at) {
    if (resumed_at > 0 && exists(note_)) starts_ = parse_own_json_or_null(read_text(note_));
    if (!starts_.is_object()) starts_ = Json::object();
  }

  void write(const std::string& tag, int64_t samples, double value) {
    Open& open = files_.contains(tag) ? files_.at(tag) : open_file(tag);
    if (open.file.size() != open.own_end) {
      starts_[open.file.path().string()] = open.file.size();
      write_note(note_, json_text(starts_));
      open.append(header_of(tag));
    }
    open.append(fmt::format("{},{}\n", samples, value));
  }

 private:
  struct Open {
    void append(const std::string& line) {
      own_end = file.size() + std::ssize(line);
      file.write_at(own_end - std::ssize(line), std::as_bytes(std::span(line)));
    }

    File file;
    int64_t own_end = -1;  // of this run's rows, if they are the last
  };

  static std::string header_of(const std::string& tag) {
    return fmt::format("step,{}\n", tag.substr(tag.rfind('/') + 1));
  }

  Open& open_file(const std::string& tag) {
    std::string name = tag + ".csv";
    std::ranges::replace(name, '/', '_');
    Open& open = files_.emplace(tag, Open{File::create(folder_ / name, /*keep=*/true)}).first->second;
    const int64_t start = as_integer(starts_.value(open.file.path().string(), Json())).value_or(-1);
    const std::string last = start < 0 ? "" : SteadyFile(open.file.path()).read(start, INT64_MAX);
    if (last.starts_with(header_of(tag)) && last.find(header_of(tag), 1) == std::string::npos) {
      open.own_end = start + bytes_kept(last);
      open.file.truncate(open.own_end);
    }
    return open;
  }

  // Without a line that was cut off, and the last rows as far as they will be logged again.
  int64_t bytes_kept(std::string_view text) const {
    for (text = text.substr(0, text.rfind('\n') + 1); text.size() > 1;) {
      const size_t start = text.rfind('\n', text.size() - 2) + 1;
      int64_t samples = 0;
      std::from_chars(&text[start], &text.back(), samples);
      if (samples <= resumed_at_) break;
      text = text.substr(0, start);
    }
    return std::ssize(text);
  }

  Path folder_;
  Path note_;
  int64_t resumed_at_;
  Json starts_;  // by file
  std::map<std::string, Open> files_;
};

std::optional<Path> folder_of(const MonitorSettings& monitor) {
  if (!monitor.enabled.value_or(false)) return std::nullopt;
  // These sections take any value, and one that is not understood has no effect.
  const Path base = monitor.output_path.value_or("");
  const Path name = monitor.job_name.value_or(default_of(monitor.job_name.key()));
  if (!base.empty() && (name.is_absolute() || std::ranges::count(name.lexically_normal(), "..") > 0))
    monitor.job_name.reject(fmt::format("it must name a folder within {}.", monitor.output_path.key()));
  return base / name;
}

}  // namespace

MonitorFolders read_monitor_folders(const LogSettings& logging, const Path& output_dir) {
  MonitorFolders folders{folder_of(logging.tensorboard), folder_of(logging.csv_monitor)};
  // A single name is walked as a list of one.
  for (const Json& name : logging.report_to.value_or(Json())) {
    if ((name == "tensorboard" || name == "all") && !folders.tensorboard)
      folders.tensorboard = logging.logging_dir.value_or(output_dir / "runs");
  }
  return folders;
}

Monitors::Monitors(const MonitorFolders& folders, const Path& output_dir, int64_t samples, const Reporter& reporter)
    : samples_(samples), reporter_(reporter) {
  const auto start = [&](const char* key, const std::optional<Path>& folder, const auto& make) {
    if (!folder) return;
    Monitor& monitor = monitors_.emplace_back(Monitor{key, {}});
    attempt(monitor, [&] {
      const Path place = std::filesystem::current_path() / *folder;
      create_directories(place);
      monitor.write = make(place);
    });
  };
  start("tensorboard", folders.tensorboard,
        [=](const Path& place) { return std::bind_front(&EventFile::write, EventFile(place, samples)); });
  start("csv_monitor", folders.csv,
        [=](const Path& place) { return std::bind_front(&CsvFiles::write, CsvFiles(place, output_dir, samples)); });
}

void Monitors::log_step(const StepReport& report, const Metrics& more) {
  samples_ = report.samples;
  log("Train/Samples/train_loss", report.outcome.loss);
  log("Train/Samples/lr", report.rate);
  log("Train/Samples/grad_norm", report.outcome.gradient_norm);
  log("Train/Samples/tokens_per_s", static_cast<double>(report.outcome.tokens) / report.seconds);
  for (const auto& [name, value] : more) log("Train/Samples/" + name, value);
}

void Monitors::log_evaluation(const Metrics& losses) {
  for (const auto& [name, loss] : losses) log("Eval/Samples/" + name, loss);
}

void Monitors::log(const std::string& tag, double value) {
  for (Monitor& monitor : monitors_) {
    if (monitor.write) attempt(monitor, [&] { monitor.write(tag, samples_, value); });
  }
}

void Monitors::attempt(Monitor& monitor, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::runtime_error& error) {
    monitor.write = nullptr;
    reporter_.warning(fmt::format("{} cannot write, and the run goes on without it: {}", monitor.key, error.what()));
  }
}

}  // namespace shardwise
