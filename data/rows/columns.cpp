#include "data/rows/columns.h"

#include <algorithm>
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

bool holds_turns(const OrderedJson& value) {
  return value.is_array() && !value.empty() && (value.front().contains("role") || value.front().contains("from"));
}

// A data set often has one of these names for each side.
std::optional<std::string> likeliest(const std::vector<std::string>& fields, std::initializer_list<const char*> usual) {
  for (const char* name : usual) {
    const auto found = std::ranges::find(fields, name, [](const std::string& field) { return lowercase(field); });
    if (found != fields.end()) return *found;
  }
  return std::nullopt;
}

OrderedJson likeliest_columns(const OrderedJson& row) {
  std::vector<std::string> texts;
  for (const auto& [name, value] : row.items()) {
    if (holds_turns(value)) return {{"messages", name}};
    const bool is_number = value.is_string() && is_json(value.get<std::string>());
    if (value.is_string() && !(is_number && lowercase(name).ends_with("id"))) texts.push_back(name);
  }
  const auto prompt = likeliest(texts, {"prompt", "question", "instruction", "query", "problem", "input", "user"});
  const auto completion =
      likeliest(texts, {"completion", "answer", "response", "output", "solution", "target", "assistant"});
  if (prompt && completion) return {{"prompt", *prompt}, {"completion", *completion}};
  if (const auto text = likeliest(texts, {"content", "document", "body", "article", "sentence", "code"}))
    return {{"text", *text}};
  if (texts.size() == 1) return {{"text", texts.front()}};
  if (texts.empty()) return {};
  return {{"prompt", texts[texts.size() - 2]}, {"completion", texts.back()}};
}

}  // namespace

std::optional<RowFormat> rename_columns(OrderedJson& row, const Columns& columns, DataNotes& notes) {
  Columns found;
  for (const auto& [ours, theirs] : columns) {
    if (const std::optional<std::string> name = find_field(row, theirs)) found[ours] = *name;
  }
  if (found.empty()) {
    // The other files of the run may well need the names.
    if (!columns.empty())
      notes.warn("some rows have none of the fields that data.columns names, and are read by their own.");
    return std::nullopt;
  }
  const auto is_renamed = [&](const std::string& name) { return found.contains(name); };
  const auto named = std::ranges::find_if(
      needed_fields(), [&](const auto& entry) { return std::ranges::any_of(entry.second, is_renamed); });
  for (const std::string& name : named != needed_fields().end() ? named->second : std::vector<std::string>{}) {
    if (!columns.contains(name) || found.contains(name)) continue;
    refuse("has no field {}, which data.columns.{} names.{}", shown(columns.at(name)), name,
           did_you_mean(columns.at(name), field_names(row)));
  }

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
  constexpr std::array texts{"text", "prompt", "completion", "instruction", "input", "output", "system"};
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

std::string propose_columns(const OrderedJson& row) {
  const OrderedJson columns = likeliest_columns(row);
  if (columns.is_null()) return "";
  return fmt::format("\nSay in data.columns which is which, for example: \"columns\": {}", json_text(columns));
}

}  // namespace shardwise
