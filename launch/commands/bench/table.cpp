#include "launch/commands/bench/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "launch/spec/report.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

constexpr std::array status_names{"measured", "does not fit", "refused", "failed"};

std::string percent(double share) { return fmt::format("{:.{}f}%", 100 * share, share < 0.0995 ? 1 : 0); }

Json memory_json(const PeakMemory& memory) {
  return {{"peak_bytes", memory.measured}, {"planned_bytes", memory.planned}};
}

}  // namespace

BenchTable::BenchTable(const Variants& variants, bool has_gpus) : keys_(variants.keys), has_gpus_(has_gpus) {
  for (size_t index = 0; index < keys_.size(); ++index) {
    Column& column = columns_.emplace_back(Column{keys_[index], 0});
    for (const Variant& variant : variants.all) column.width = std::max(column.width, variant.values[index].size());
  }
  const auto add = [&](std::initializer_list<Column> columns) { columns_.insert(columns_.end(), columns); };
  add({{"ranks", 0},
       {"batch", 10},
       {"tokens/s", 9},
       {"spread", 0},
       {"scaling", 0},
       {"MFU", 4},
       {"step", 8},
       {"predicted", 0}});
  if (has_gpus) add({{"peak GPU", 10}, {"planned", 10}});
  add({{"peak RAM", 10}, {"planned", 10}, {"sent", 10}, {"collectives", 0}});
}

std::string BenchTable::joined(const std::vector<std::string>& cells) const {
  std::string text;
  for (size_t index = 0; index < cells.size(); ++index) {
    const size_t width = std::max(columns_[index].width, columns_[index].title.size());
    if (index > 0) text += "  ";
    text +=
        index < keys_.size() ? fmt::format("{:<{}}", cells[index], width) : fmt::format("{:>{}}", cells[index], width);
  }
  return text;
}

std::string BenchTable::header() const {
  std::vector<std::string> titles(columns_.size());
  std::ranges::transform(columns_, titles.begin(), &Column::title);
  return joined(titles);
}

std::string BenchTable::line(const BenchRow& row) const {
  std::vector<std::string> cells = row.variant->values;
  cells.push_back(std::to_string(row.ranks));
  if (row.status != BenchRow::Status::measured) {
    std::string cause = row.message.substr(0, row.message.find('\n'));
    if (cause.ends_with(':')) cause.back() = '.';
    return fmt::format("{}  {}: {}", joined(cells), status_names.at(static_cast<size_t>(row.status)), cause);
  }
  const Measurement& found = row.measurement;
  const auto add = [&](std::initializer_list<std::string> more) { cells.insert(cells.end(), more); };
  const std::optional<double> spread = found.spread();
  add({fmt::format("{} x {}", found.batch_size, found.sequence_length),
       format_count(std::llround(found.tokens_per_second())), spread ? percent(*spread) : "n/a", percent(row.scaling),
       percent(found.mfu), format_seconds(found.mean_step_seconds()), format_seconds(found.predicted_step_seconds)});
  const PeakMemory gpu = found.gpu_memory.value_or(PeakMemory{});
  if (has_gpus_) add({format_bytes(gpu.measured), format_bytes(gpu.planned)});
  add({format_bytes(found.host_memory.measured), format_bytes(found.host_memory.planned),
       format_bytes(found.traffic.bytes_sent), format_count(found.traffic.collectives)});
  return joined(cells);
}

std::string BenchTable::footer(const std::vector<BenchRow>& rows) const {
  std::string text;
  const auto add = [&](std::string_view label, const std::vector<std::string>& lines) {
    for (const std::string& line : lines) text += "\n" + report_row(std::exchange(label, ""), line);
  };
  const auto distinct = [&](std::string Measurement::* member) {
    std::vector<std::string> values;
    for (const BenchRow& row : rows) {
      const std::string& value = row.measurement.*member;
      if (!value.empty() && std::ranges::count(values, value) == 0) values.push_back(value);
    }
    return values;
  };
  const std::vector<std::string> figures = distinct(&Measurement::figures);
  if (figures.empty()) return "";
  add("model", distinct(&Measurement::model));
  add("device", distinct(&Measurement::device));
  add("precision", distinct(&Measurement::precision));
  std::vector<std::string> choices;
  for (const BenchRow& row : rows) {
    if (!row.measurement.choice.empty()) choices.push_back(fmt::format("{}: {}", name_of(row), row.measurement.choice));
  }
  add("planner", choices);
  return fmt::format(
      "{}\n\nThe spread is the standard deviation of a step's time. Scaling is the speed for each {} at work, against "
      "the\n"
      "fewest ranks. Memory and traffic are those of the largest rank, and the peak includes the program itself.\n"
      "The MFU and the prediction go by {}.",
      text, has_gpus_ ? "GPU" : "core", listed(figures, "and"));
}

std::string BenchTable::name_of(const BenchRow& row) const {
  std::vector<std::string> settings;
  settings.reserve(keys_.size());
  for (size_t index = 0; index < keys_.size(); ++index)
    settings.push_back(keys_[index] + "=" + row.variant->values[index]);
  return counted(row.ranks, "rank") + (settings.empty() ? "" : " with " + listed(settings, "and"));
}

Json BenchTable::json(const BenchRow& row) const {
  Json json = {
      {"ranks", row.ranks}, {"set", Json::object()}, {"status", status_names.at(static_cast<size_t>(row.status))}};
  for (size_t index = 0; index < keys_.size(); ++index)
    json["set"][keys_[index]] = parse_json_or_text(row.variant->values[index], "--set");
  if (row.status != BenchRow::Status::measured) {
    json["message"] = row.message;
    return json;
  }
  const Measurement& found = row.measurement;
  const std::optional<double> spread = found.spread();
  json.update({{"device", found.device},
               {"figures", found.figures},
               {"batch_size", found.batch_size},
               {"sequence_length", found.sequence_length},
               {"tokens_per_s", found.tokens_per_second()},
               {"spread", spread ? Json(*spread) : Json()},
               {"scaling_efficiency", row.scaling},
               {"mfu", found.mfu},
               {"step_s", found.mean_step_seconds()},
               {"steps_s", found.step_seconds},
               {"predicted_step_s", found.predicted_step_seconds},
               {"gpu_memory", found.gpu_memory ? memory_json(*found.gpu_memory) : Json()},
               {"host_memory", memory_json(found.host_memory)},
               {"collectives_per_step", found.traffic.collectives},
               {"bytes_sent_per_step", found.traffic.bytes_sent},
               {"bytes_leaving_host_per_step", found.traffic.bytes_leaving},
               {"plan", found.plan}});
  return json;
}

}  // namespace shardwise
