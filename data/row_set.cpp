#include "data/json_rows.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/json.h"
#include "runtime/kernels.h"
#include "runtime/text.h"

namespace shardwise {
namespace {

constexpr size_t longest_line = 64 << 20;

struct ParsedRow {
  std::vector<int32_t> inputs;
  std::vector<int32_t> targets;  // shifted: the label of the next token
  bool cut = false;
};

// Each value lies below `limit`, or is `exception`.
std::vector<int32_t> ids_at(const Json& row, const char* key, int64_t limit, int32_t exception,
                            const std::string& where) {
  const Json& list = row[key];
  if (!list.is_array() || list.empty())
    refuse("{}: {} is {}, but it must be a list of numbers.", where, key, shown(list));
  std::vector<int32_t> ids;
  ids.reserve(list.size());
  for (const Json& value : list) {
    const int64_t id = as_integer(value).value_or(-1);
    if ((id < 0 || id >= limit) && id != exception) {
      refuse("{}: {}[{}] is {}, but it must be a whole number from 0 to {}{}.", where, key, ids.size(), shown(value),
             limit - 1, exception == no_target ? ", or -100 for no target" : "");
    }
    ids.push_back(static_cast<int32_t>(id));
  }
  if (ids.size() != row["input_ids"].size()) {
    refuse("{}: {} has {} values, but input_ids has {}.", where, key, ids.size(), row["input_ids"].size());
  }
  return ids;
}

// The tokens that are no padding, as a first index and an end.
std::pair<int64_t, int64_t> unpadded(const Json& row, const std::string& where) {
  if (row.value("attention_mask", Json()).is_null()) return {0, std::ssize(row["input_ids"])};
  const std::vector<int32_t> mask = ids_at(row, "attention_mask", 2, 0, where);
  const auto first = std::ranges::find(mask, 1);
  const auto end = std::find(first, mask.end(), 0);
  if (first == mask.end() || std::find(end, mask.end(), 1) != mask.end()) {
    refuse("{}: attention_mask must be one run of ones, with zeros only for padding at its ends.", where);
  }
  return {first - mask.begin(), end - mask.begin()};
}

ParsedRow parse_row(std::string_view text, const DataOptions& options, const std::string& where) {
  if (text.size() > longest_line) refuse("{}: is longer than {}.", where, format_bytes(longest_line));
  if (text[text.find_first_not_of(" \t")] != '{') {
    refuse(R"({}: is no JSON object. Each line must be one row, such as {{"input_ids": [5, 8, 2]}}.)", where);
  }
  const Json row = parse_json(text, where);
  if (!row.contains("input_ids")) {
    refuse("{}: has no input_ids, and only tokenised rows are read. Its first key is {}.", where,
           row.empty() ? "missing" : shown(row.begin().key()));
  }
  const std::vector<int32_t> ids = ids_at(row, "input_ids", options.vocabulary, 0, where);
  const bool labelled = row.contains("labels") && !row["labels"].is_null();
  const std::vector<int32_t> labels = labelled ? ids_at(row, "labels", options.vocabulary, no_target, where) : ids;
  const auto [first, whole_end] = unpadded(row, where);
  const int64_t end = std::min(whole_end, first + options.sequence_length + 1);
  return {{ids.begin() + first, ids.begin() + end - 1},
          {labels.begin() + first + 1, labels.begin() + end},
          end < whole_end};
}

}  // namespace

JsonRows::JsonRows(const std::vector<Path>& paths, const DataOptions& options)
    : options_(options), files_(paths.begin(), paths.end()) {
  for (int32_t file = 0; file < std::ssize(files_); ++file) index_file(file);
  if (rows_.empty()) refuse("{}: has no rows.", paths.front().string());
  if (std::ranges::count(rows_, 0, &Row::targets) == count()) {
    refuse(
        "{}: no row has a target within its first {} tokens. A row needs two tokens, and a label other than -100 "
        "after its first.",
        paths.front().string(), options.sequence_length + 1);
  }
}

void JsonRows::index_file(int32_t file) {
  const MappedFile& mapped = files_[file];
  std::string_view rest = without_byte_order_mark(mapped.bytes(), mapped.path());
  std::string_view unreleased = rest;
  for (int64_t line = 1; !rest.empty(); ++line) {
    // A line ends with LF, CRLF or CR; JSON allows none of them inside a string.
    const std::string_view text = rest.substr(0, rest.substr(0, longest_line + 1).find_first_of("\r\n"));
    rest.remove_prefix(text.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<size_t>(1, rest.size()));
    if (text.find_first_not_of(" \t") == std::string_view::npos) continue;

    const ParsedRow row = parse_row(text, options_, fmt::format("{}: line {}", mapped.path().string(), line));
    const auto targets = std::ssize(row.targets) - std::ranges::count(row.targets, no_target);
    rows_.push_back({text, file, static_cast<int32_t>(row.inputs.size()), static_cast<int32_t>(targets)});
    longest_ = std::max(longest_, std::ssize(row.inputs));
    cut_rows_ += row.cut ? 1 : 0;
    if (unreleased.size() - rest.size() > (8 << 20)) {
      mapped.release(unreleased.substr(0, unreleased.size() - rest.size()));
      unreleased = rest;
    }
  }
  mapped.release(unreleased);
}

void JsonRows::read(int64_t index, const NamedTensors& inputs) const {
  const Row& row = rows_[index];
  const std::string path = files_[row.file].path().string();
  const ParsedRow parsed = parse_row(row.text, options_, path);
  files_[row.file].release(row.text);
  if (std::ssize(parsed.inputs) != row.tokens) refuse("{}: changed while it was being used.", path);
  std::ranges::copy(parsed.inputs, inputs["input_ids"].row<int32_t>());
  std::ranges::copy(parsed.targets, inputs["targets"].row<int32_t>());
}

std::string JsonRows::summary() const {
  return fmt::format("{} of up to {} tokens, from {}; {} cut, {} without a target", counted(count(), "row"),
                     longest_ + 1, counted(std::ssize(files_), "JSON Lines file"), format_count(cut_rows_),
                     format_count(std::ranges::count(rows_, 0, &Row::targets)));
}

}  // namespace shardwise
