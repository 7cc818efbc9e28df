#include "launch/inputs/data_sources.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "data/files/glob.h"
#include "data/subset.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

std::vector<std::string> texts_in(const Json& value) {
  return value.is_string() ? std::vector{value.get<std::string>()} : value.get<std::vector<std::string>>();
}

void set_split(DataSource& source, const std::string& split) {
  const size_t bracket = split.ends_with(']') ? split.find('[') : std::string::npos;
  source.split.splits = {split.substr(0, bracket)};
  source.slice = bracket == std::string::npos ? "" : split.substr(bracket + 1, split.size() - bracket - 2);
}

// `source` has what holds for an entry that does not say otherwise.
DataSource source_of(const Json& entry, DataSource source) {
  source.entries = texts_in(entry.is_object() ? entry.at("path") : entry);
  if (!entry.is_object()) return source;
  source.columns = entry.value("columns", source.columns);
  if (entry.contains("weight")) source.weight = entry["weight"].get<double>();
  source.split.config = entry.value("config", source.split.config);
  if (entry.contains("split")) set_split(source, entry["split"]);
  source.names_part = entry.contains("config") || (entry.contains("split") && source.split.splits.front() != "train");
  source.fraction = entry.value("fraction", 1.0);
  source.fields = entry.value("fields", source.fields);
  return source;
}

std::vector<DataSource> read_sources(const Setting<Json>& files, const DataSettings& data,
                                     const Setting<std::string>& split, std::vector<std::string> usual_splits) {
  const std::optional<Json> value = files.find();
  if (!value) return {};
  DataSource usual{.columns = data.columns(), .split = {std::move(usual_splits), data.config.value_or("")}};
  if (split.has_value()) set_split(usual, *split);
  const bool has_names = value->is_object() && !value->contains("path");
  const bool has_entries = value->is_array() && std::ranges::any_of(*value, &Json::is_object);
  if (!has_names && !has_entries) return {source_of(*value, usual)};

  std::vector<DataSource> sources;
  for (const auto& item : value->items()) {
    if (has_names && item.value().is_array() && item.value().front().is_object())
      files.reject("a set with a name can have only one entry in braces.");
    sources.push_back(source_of(item.value(), usual));
    if (has_names) sources.back().name = item.key();
  }
  if (std::ranges::any_of(sources, [](const DataSource& source) { return source.weight.has_value(); })) {
    for (DataSource& source : sources) source.weight = source.weight.value_or(1);
  }
  return sources;
}

// One end of a slice, as Python has it, or in percent.
int64_t slice_end(const std::string& text, int64_t count, int64_t otherwise) {
  if (text.empty()) return otherwise;
  const bool is_percent = text.ends_with('%');
  const char* last = text.data() + text.size() - (is_percent ? 1 : 0);
  double number = 0;
  if (const auto read = std::from_chars(text.data(), last, number);
      read.ptr != last || read.ec != std::errc() || !(std::abs(number) < 1e15))
    refuse("{} cannot stand in the slice of a split. Write train[:1000] or train[10%:].", shown(text));
  const auto place = static_cast<int64_t>(
      std::nearbyint(is_percent ? std::clamp(number, -100.0, 100.0) * static_cast<double>(count) / 100 : number));
  return std::clamp<int64_t>(number < 0 ? count + place : place, 0, count);
}

}  // namespace

bool DataSource::has_splits() const {
  std::error_code ignored;
  return std::ranges::any_of(
      entries, [&](const std::string& entry) { return is_directory(Path(entry), ignored) || is_hub_dataset(entry); });
}

std::vector<DataSource> training_sources(const DataSettings& data) {
  return read_sources(data.train, data, data.train_split, {"train"});
}

std::vector<DataSource> evaluation_sources(const Settings& settings) {
  const DataSettings& data = settings.data;
  if (data.eval.has_value())
    return read_sources(data.eval, data, data.test_split, {"validation", "valid", "dev", "eval", "test"});
  // As in TRL, the evaluation set is then another split of the training set.
  std::vector<DataSource> sources = training_sources(data);
  if (data.holds_out() || settings.evaluation.strategy.value_or("no") == "no" || sources.size() != 1 ||
      !sources[0].has_splits())
    return {};
  set_split(sources[0], data.test_split.value_or("test"));
  sources[0].fraction = 1;
  return sources;
}

std::vector<Path> locate_files(const DataSource& source, HubClient& client, Hub& hub, bool offline) {
  std::vector<Path> files;
  for (const std::string& entry : source.entries) {
    std::ranges::copy(is_hub_dataset(entry) ? client.fetch_dataset(entry, source.split, hub, offline)
                                            : find_files({entry}, source.split),
                      std::back_inserter(files));
  }
  return files;
}

std::shared_ptr<const Dataset> part_taken(const DataSource& source, std::shared_ptr<const Dataset> set, bool has_rows,
                                          uint64_t seed) {
  if (const std::string& slice = source.slice; !slice.empty()) {
    const size_t colon = slice.find(':');
    if (colon == std::string::npos) refuse("the slice of a split needs a colon, as in train[:1000].");
    if (!has_rows)
      refuse(
          "a slice counts rows, and these are joined into a stream. Give the entry a fraction, or set data.join_text "
          "to false.");
    const int64_t first = slice_end(slice.substr(0, colon), set->count(), 0);
    const int64_t end = slice_end(slice.substr(colon + 1), set->count(), set->count());
    if (first >= end) refuse("the slice [{}] leaves none of {}.", slice, counted(set->count(), "row"));
    set = sample_range(set, first, end);
  }
  if (source.fraction == 1) return set;
  return drawn_samples(
      set, std::max<int64_t>(1, static_cast<int64_t>(source.fraction * static_cast<double>(set->count()))), seed);
}

}  // namespace shardwise
