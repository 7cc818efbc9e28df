#include "launch/output/monitors.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "launch/output/event_file.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

// A file for each tag, with a header before each run's rows.
class CsvFiles {
 public:
  CsvFiles(Path folder, int64_t resumed_at) : folder_(std::move(folder)), resumed_at_(resumed_at) {}

  void write(const std::string& tag, int64_t samples, double value) {
    const File& file = files_.contains(tag) ? files_.at(tag) : open(tag);
    append(file, fmt::format("{},{}\n", samples, value));
  }

 private:
  static void append(const File& file, const std::string& line) {
    file.write_at(file.size(), std::as_bytes(std::span(line)));
  }

  const File& open(const std::string& tag) {
    std::string name = tag + ".csv";
    std::ranges::replace(name, '/', '_');
    const File& file = files_.emplace(tag, File::create(folder_ / name, /*keep=*/true)).first->second;
    if (resumed_at_ > 0) file.truncate(bytes_kept(MappedFile(file.path()).bytes()));
    if (resumed_at_ == 0 || file.size() == 0) append(file, fmt::format("step,{}\n", tag.substr(tag.rfind('/') + 1)));
    return file;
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
  int64_t resumed_at_;
  std::map<std::string, File> files_;
};

std::optional<Path> folder_of(Config& config, const std::string& section) {
  if (!config.find<bool>(section + ".enabled").value_or(false)) return std::nullopt;
  return Path(config.get<std::string>(section + ".output_path")) / config.get<std::string>(section + ".job_name");
}

}  // namespace

MonitorFolders read_monitor_folders(Config& config) {
  return {folder_of(config, "tensorboard"), folder_of(config, "csv_monitor")};
}

Monitors::Monitors(const MonitorFolders& folders, int64_t samples, Console& console)
    : samples_(samples), console_(console) {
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
        [=](const Path& place) { return std::bind_front(&CsvFiles::write, CsvFiles(place, samples)); });
}

void Monitors::log_step(const StepReport& report, bool with_loss_scale) {
  samples_ = report.samples;
  log("Train/Samples/train_loss", report.outcome.loss);
  log("Train/Samples/lr", report.rate);
  log("Train/Samples/grad_norm", report.outcome.gradient_norm);
  log("Train/Samples/tokens_per_s", static_cast<double>(report.outcome.tokens) / report.seconds);
  if (with_loss_scale) log("Train/Samples/loss_scale", report.loss_scale);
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
    console_.warning(fmt::format("{} cannot write, and the run goes on without it: {}", monitor.key, error.what()));
  }
}

}  // namespace shardwise
