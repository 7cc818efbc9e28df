// `shardwise report`: compares runs in the terminal, or on one HTML page that needs no network.
#include <algorithm>
#include <array>
#include <cmath>

#include "launch/commands/commands.h"
#include "launch/commands/report/runs.h"
#include "runtime/error.h"
#include "runtime/io/python.h"

namespace shardwise {
namespace {

constexpr std::string_view page_mark = R"(<meta name="generator" content="shardwise report">)";

// All runs share one scale.
void add_small_curves(TextRows& rows, const std::vector<ReportedRun>& runs) {
  constexpr std::array bars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr size_t length = 24;
  std::vector<std::vector<double>> losses;
  double low = NAN;
  double high = NAN;
  for (const ReportedRun& run : runs) {
    for (const double loss : losses.emplace_back(
             run.curves.contains("loss") ? run.curves.at("loss").thinned(length).values : std::vector<double>{})) {
      low = std::fmin(low, loss);
      high = std::fmax(high, loss);
    }
  }
  rows.front().push_back(std::isnan(low) ? "curve" : fmt::format("loss from {:.3g} (▁) to {:.3g} (█)", low, high));
  for (size_t run = 0; run < runs.size(); ++run) {
    std::string& text = rows[run + 1].emplace_back();
    for (const double loss : losses[run]) {
      const double height = high > low ? (loss - low) / (high - low) : 0;
      text += std::isnan(loss) || std::isnan(height) ? "×" : bars.at(std::lround(7 * height));
    }
  }
}

std::string plotting_library() {
  PythonChild child(
      "import json, plotly.offline\ninput()\nprint(json.dumps(plotly.offline.get_plotlyjs()), flush=True)",
      {"plotly", "`pip install plotly` or `apt-get install python3-plotly`", "HTML reports"});
  const Json script = parse_own_json_or_null(child.ask("").value_or(""));
  if (!script.is_string()) refuse("Python's plotly has not given its script, for the reason above.");
  return script;
}

// Users' text reaches the page only in here. Without a <, it cannot end its element.
std::string data_of_page(const std::vector<ReportedRun>& runs) {
  Json data = {
      {"results", table_of_results(runs)}, {"differences", table_of_differences(runs)}, {"runs", Json::array()}};
  for (const ReportedRun& run : runs) {
    Json curves = Json::object();
    for (const auto& [name, curve] : run.curves) curves[name] = {{"x", curve.steps}, {"y", curve.values}};
    Json memory = Json::object();
    for (const char* space : {"device", "host", "disk"}) {
      if (const Json bytes = run.plan.value(fmt::format("{}_bytes", space), Json()); bytes.is_number() && bytes > 0)
        memory[space] = bytes;
    }
    data["runs"].push_back({{"name", run.name},
                            {"curves", curves},
                            {"memory", memory},
                            {"peaks", run.plan.value("device", Json::object())}});
  }
  std::string text;
  for (const char letter : json_text(data)) text += letter == '<' ? "\\u003c" : std::string(1, letter);
  return text;
}

void write_page(const Path& path, const std::vector<ReportedRun>& runs) {
  std::string page =
#include "page.inc"
      ;
  // The later place first, so that no user's text is searched.
  for (const auto& [place, text] :
       {std::pair{std::string_view("/*library*/"), plotting_library()}, {"/*data*/", data_of_page(runs)}})
    page.replace(page.find(place), place.size(), text);
  write_file(path, page);
}

}  // namespace

void report_command(const ReportOptions& options, int cores, Console& console) {
  if (!options.output.empty()) {
    check_output_file("--output", options.output);
    if (exists(Path(options.output)) && read_file(options.output, 1 << 30).find(page_mark) == std::string::npos)
      refuse("--output {} exists, and is no report. Name another file.", options.output);
  }
  const std::vector<ReportedRun> runs = read_runs(options.runs, cores);
  TextRows results = table_of_results(runs);
  add_small_curves(results, runs);
  console.line(text_table(results));
  if (const TextRows differences = table_of_differences(runs); differences.size() > 1)
    console.line("\n" + text_table(differences));
  if (!options.output.empty()) {
    write_page(options.output, runs);
    console.line(fmt::format("\nThe charts are in {}.", options.output));
  }
  console.check_written();
}

}  // namespace shardwise
