#include "data/rows/columns.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// The fields that each format needs.
const std::map<RowFormat, std::vector<std::string>>& needed_fields() {
  static const std::map<RowFormat, std::vector<std::string>> all{
      {RowFormat::input_ids, {"input_ids"}},
      {RowFormat::messages, {"messages"}},
      {RowFormat::sharegpt, {"conversations"}},
      {RowFormat::alpaca, {"instruction", "output"}},
      {RowFormat::prompt_completion, {"prompt", "completion"}},
      {RowFormat::text, {"text"}}};
  return all;
}

std::vector<std::string> field_names(const OrderedJson& row) {
  std::vector<std::string> names;
  for (const auto& item : row.items()) names.push_back(item.key());
  return names;
}

// As the row spells it.
std::optional<std::string> find_field(const OrderedJson& row, const std::string& name) {
  if (row.contains(name)) return name;
  for (const auto& item : row.items()) {
    if (lowercase(item.key()) == lowercase(name)) return item.key();
  }
  return std::nullopt;
}

}  // namespace

bool holds_turns(const OrderedJson& value) {
  return value.is_array() && !value.empty() && (value.front().contains("role") || value.front().contains("from"));
}

std::optional<RowFormat> rename_columns(OrderedJson& row, const Columns& columns, DataNotes& notes) {
  Columns found;
  for (const auto& [ours, theirs] : columns) {
    if (const std::optional<std::string> name = find_field(row, theirs)) found[ours] = *name;
  }
  for (const auto& [ours, theirs] : found) notes.found_columns.insert(ours);
  // The format is the first of which a needed field has been found, or else the first of which one is named.
  auto named = needed_fields().end();
  for (const Columns* names : {&std::as_const(found), &columns}) {
    if (named != needed_fields().end()) break;
    named = std::ranges::find_if(needed_fields(), [&](const auto& entry) {
      return std::ranges::any_of(entry.second, [&](const std::string& name) { return names->contains(name); });
    });
  }
  for (const std::string& name : named != needed_fields().end() ? named->second : std::vector<std::string>{}) {
    if (!columns.contains(name) || found.contains(name)) continue;
    refuse("has no field {}, which data.columns.{} names.{}{}", shown(columns.at(name)), name,
           did_you_mean(columns.at(name), field_names(row)),
           found.empty() ? "\nTo read this file by its own names, give it as {\"path\": ..., \"columns\": {}}." : "");
  }
  if (found.empty()) return std::nullopt;

  OrderedJson renamed = OrderedJson::object();
  for (const auto& [ours, theirs] : found) renamed[ours] = row[theirs];
  for (const auto& [ours, theirs] : found) row.erase(theirs);
  for (const auto& [name, value] : row.items()) {
    found.contains(lowercase(name)) ? notes.ignore(name) : void(renamed[name] = std::move(value));
  }
  row = std::move(renamed);
  return named != needed_fields().end() ? std::optional(named->first) : std::nullopt;
}

void read_cells(OrderedJson& row) {
  constexpr std::array texts{"text",   "prompt", "completion", "instruction", "input",
                             "output", "system", "chosen",     "rejected",    "text_pair"};
  for (const auto& [name, value] : row.items()) {
    const std::string cell = value;
    const bool is_text = std::ranges::count(texts, lowercase(name)) > 0;
    const std::string json =
        cell == "TRUE" || cell == "True" || cell == "FALSE" || cell == "False" ? lowercase(cell) : cell;
    if (cell.empty() && !is_text) value = nullptr;
    if ((is_text && !cell.starts_with("[{")) || !is_json(json)) continue;
    OrderedJson parsed = parse_ordered_json(json, name);
    if (!is_text || (holds_turns(parsed) && lowercase(name) != "text")) value = std::move(parsed);
  }
}

std::vector<std::vector<std::string>> headers_that_suffice(const Columns& columns) {
  std::vector<std::vector<std::string>> own;
  std::vector<std::vector<std::string>> renamed;
  std::vector<std::vector<std::string>> all{{"chosen", "rejected"}, {"chosen_ids", "rejected_ids"}};
  for (const auto& [format, names] : needed_fields()) all.insert(all.end() - 2, names);
  for (std::vector<std::string>& names : all) {
    const bool is_renamed = std::ranges::any_of(names, [&](const std::string& name) { return columns.contains(name); });
    for (std::string& name : names) name = columns.contains(name) ? columns.at(name) : name;
    (is_renamed ? renamed : own).push_back(names);
  }
  return renamed.empty() ? own : renamed;
}

void check_columns_occur(const Columns& columns, const DataNotes& notes) {
  for (const auto& [ours, theirs] : columns) {
    if (!notes.has_rows || notes.found_columns.contains(ours)) continue;
    refuse("data.columns.{} is {}, but no row has that field.{}", ours, shown(theirs),
           did_you_mean(theirs, {notes.ignored_fields.begin(), notes.ignored_fields.end()}));
  }
}

}  // namespace shardwise
