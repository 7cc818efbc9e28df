#include "launch/commands/report/runs.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <fstream>
#include <future>
#include <set>

#include "launch/config/keys.h"
#include "launch/inputs/earlier_run.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

constexpr size_t most_chart_points = 800;

bool is_run_folder(const Path& folder) {
  std::error_code ignored;
  return is_regular_file(folder / "metrics.jsonl", ignored);
}

std::vector<Path> run_folders(const std::vector<std::string>& folders) {
  std::vector<Path> runs;
  for (const std::string& folder : folders) {
    std::set<Path> found;
    std::error_code error;
    for (const Path& inner : std::filesystem::directory_iterator(folder, error)) {
      if (is_run_folder(inner)) found.insert(inner);
    }
    if (is_run_folder(folder)) found = {(Path(folder) / "").parent_path()};
    if (error) refuse("{}: {}. Name a run's output_dir.", folder, error.message());
    if (found.empty())
      refuse("{}: has no metrics.jsonl, and nor has any folder in it. Name a run's output_dir.", folder);
    std::ranges::copy_if(found, std::back_inserter(runs),
                         [&](const Path& run) { return std::ranges::count(runs, run) == 0; });
  }
  return runs;
}

ReportedRun read_reported_run(const Path& folder) {
  ReportedRun run{.name = folder.string(), .is_finished = exists(folder / "final")};
  run.settings = with_dotted_keys(read_run_file(folder / resolved_config_name));
  if (const Json plan = read_run_file(folder / "summary.json").value("plan", Json()); plan.is_object()) run.plan = plan;
  std::ifstream lines(folder / "metrics.jsonl");
  if (!lines) refuse("{}: cannot be read.", (folder / "metrics.jsonl").string());
  int64_t number = 1;
  for (std::string text; std::getline(lines, text); ++number) {
    const Json line = parse_own_json_or_null(text);
    if (!line.is_object() || !line.value("step", Json()).is_number()) {
      // The last line may be half written.
      if (lines.eof() || text.find_first_not_of(" \r") == std::string::npos) continue;
      refuse("{}: line {} is damaged.", (folder / "metrics.jsonl").string(), number);
    }
    const double step = line["step"];
    for (const auto& [name, value] : line.get_ref<const Json::object_t&>()) {
      if (!value.is_number() && !value.is_null()) continue;
      Curve& curve = run.curves[name];
      curve.steps.push_back(step);
      curve.values.push_back(value.is_null() ? NAN : value.get<double>());
    }
  }
  for (auto& [name, curve] : run.curves) {
    run.last[name] = name == "tokens_per_s" ? curve.thinned(1).values.back() : curve.values.back();
    curve = curve.thinned(most_chart_points, /*keeps_peaks=*/name == "grad_norm");
  }
  for (const char* name : {"step", "epoch", "tokens", "elapsed_s"}) run.curves.erase(name);
  return run;
}

std::string in_one_line(std::string text) {
  std::ranges::replace_if(text, [](char letter) { return letter == '\n' || letter == '\t'; }, ' ');
  return text;
}

}  // namespace

Curve Curve::thinned(size_t most, bool keeps_peaks) const {
  if (values.size() <= most) return *this;
  Curve thin;
  for (size_t point = 0; point < most; ++point) {
    const size_t first = point * values.size() / most;
    const size_t end = (point + 1) * values.size() / most;
    double sum = 0;
    double peak = NAN;
    int count = 0;
    for (size_t at = first; at < end; ++at) {
      if (std::isnan(values[at])) continue;
      sum += values[at];
      peak = std::fmax(peak, values[at]);
      ++count;
    }
    thin.steps.push_back(steps[(first + end) / 2]);
    thin.values.push_back(keeps_peaks || count == 0 ? peak : sum / count);
  }
  return thin;
}

std::vector<ReportedRun> read_runs(const std::vector<std::string>& folders, int threads) {
  const std::vector<Path> all = run_folders(folders);
  std::vector<ReportedRun> runs(all.size());
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> readers(std::min<size_t>(threads, all.size()));
  for (std::future<void>& reader : readers) {
    reader = std::async(std::launch::async, [&] {
      for (size_t run = next++; run < all.size(); run = next++) runs[run] = read_reported_run(all[run]);
    });
  }
  for (std::future<void>& reader : readers) reader.get();
  return runs;
}

TextRows table_of_results(const std::vector<ReportedRun>& runs) {
  TextRows rows{{"run", "state", "step", "loss", "eval loss", "tokens/s", "time"}};
  for (const ReportedRun& run : runs) {
    const auto cell = [&](const char* name, const auto& format) -> std::string {
      if (!run.last.contains(name)) return "none";
      return std::isfinite(run.last[name].get<double>()) ? format(run.last[name].get<double>()) : "NaN";
    };
    const auto whole = [](double value) { return format_count(std::llround(value)); };
    const auto loss = [](double value) { return fmt::format("{:.4f}", value); };
    rows.push_back({in_one_line(run.name), run.is_finished ? "finished" : "not finished", cell("step", whole),
                    cell("loss", loss), cell("eval_loss", loss), cell("tokens_per_s", whole),
                    cell("elapsed_s", format_duration)});
  }
  return rows;
}

TextRows table_of_differences(const std::vector<ReportedRun>& runs) {
  TextRows rows{{"setting"}};
  std::set<std::string> keys;
  for (const ReportedRun& run : runs) {
    rows.front().push_back(in_one_line(run.name));
    for (const auto& item : run.settings.items()) keys.insert(item.key());
  }
  keys.erase("output_dir");
  for (const std::string& key : keys) {
    std::vector<std::string> row{in_one_line(key)};
    bool differs = false;
    for (const ReportedRun& run : runs) {
      const Json value = run.settings.value(key, Json());
      differs = differs || value != runs.front().settings.value(key, Json());
      row.push_back(value.is_null() ? "not set" : shown(value));
    }
    if (differs) rows.push_back(std::move(row));
  }
  return rows;
}

}  // namespace shardwise
