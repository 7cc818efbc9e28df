#include "launch/config/merge.h"

#include <algorithm>
#include <array>

#include "launch/config/keys.h"
#include "launch/config/translate.h"
#include "models/hf/config_file.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

constexpr int deepspeed_place = 0;  // the other sources count from 1

// Pairs of keys that decide one thing in different ways. The first takes back what an earlier source has said through
// the second, which would otherwise outrank it or clash with it.
constexpr std::array<std::pair<const char*, const char*>, 16> rivals{{
    {"data.eval", "data.eval_samples"},
    {"data.eval_samples", "data.eval"},
    {"data.eval_samples", "data.eval_fraction"},
    {"data.eval_fraction", "data.eval_samples"},
    {"max_length", "data.sequence_length"},
    {"data.sequence_length", "max_length"},
    {"data.eval", "data.eval_fraction"},
    {"data.eval_fraction", "data.eval"},
    {"num_train_epochs", "max_steps"},
    {"lr_scheduler_type", "scheduler"},
    {"scheduler.type", "lr_scheduler_type"},
    {"scheduler.type", "lr_scheduler_kwargs"},
    {"warmup_steps", "scheduler.params.warmup_num_steps"},
    {"scheduler.params.warmup_num_steps", "warmup_steps"},
    {"save_steps", "save_strategy"},
    {"eval_steps", "eval_strategy"},
}};

bool is_fixed_by_deepspeed_file(const Entry& entry, const Entry& later) {
  return !entry.fixed_by.empty() && later.source != deepspeed_place && later.origin != command_line_origin;
}

void take_back_rivals(Entries& entries, const Entry& later) {
  for (const auto& [key, rival] : rivals) {
    if (later.key != key) continue;
    std::erase_if(entries, [&, section = rival](const auto& item) {
      const Entry& entry = item.second;
      // The Trainer's warm-up fills in a scheduler's "auto", which therefore stays.
      return lies_in(item.first, section) && entry.source < later.source && !is_fixed_by_deepspeed_file(entry, later) &&
             (entry.is_stated() || later.key != "warmup_steps");
    });
  }
}

// An object changes only the members that it names.
Json overlaid(const Entry& earlier, const Entry& later) {
  if (!earlier.value.is_object() || !later.value.is_object()) return later.value;
  if (is_model_override(later.key)) return overlaid_section(earlier.value, later.value);
  if (later.key == "data.eval" && later.value.contains("path") && !earlier.value.contains("path")) return later.value;
  Json value = earlier.value;
  value.merge_patch(later.value);
  return value;
}

void set(Entries& entries, Entry entry) {
  take_back_rivals(entries, entry);
  // A section that was wrongly given as a plain value.
  for (size_t dot = entry.key.find('.'); dot != std::string::npos; dot = entry.key.find('.', dot + 1))
    entries.erase(entry.key.substr(0, dot));
  const auto found = entries.find(entry.key);
  if (found == entries.end()) return void(entries.emplace(entry.key, entry));
  const Entry& earlier = found->second;
  if (entry.value.is_null() && !entry.problem.empty()) return void(entries.erase(found));  // an unknown key is removed
  if (is_fixed_by_deepspeed_file(earlier, entry) && entry.problem.empty() && earlier.value != entry.value) {
    entry.reject(fmt::format(R"(in {} it is {}. Make them agree, or set it to "auto" there.)", earlier.fixed_by,
                             shown(earlier.value)));
  }
  entry.earlier_spellings = earlier.earlier_spellings;
  if (is_fixed_by_deepspeed_file(earlier, entry)) entry.fixed_by = earlier.fixed_by;
  if (earlier.is_stated() && (earlier.source != deepspeed_place || entry.fixed_by.empty()))
    entry.earlier_spellings.push_back(earlier.spelling);
  if (earlier.source == entry.source && !earlier.problem.empty()) return;
  entry.value = overlaid(earlier, entry);
  found->second = std::move(entry);
}

void apply(Entries& entries, const Change& change) {
  Entry entry = change.entry;
  const auto found = entries.find(entry.key);
  const Entry* earlier = found != entries.end() ? &found->second : nullptr;
  switch (change.kind) {
    case Change::Kind::remove:
      std::erase_if(entries, [&](const auto& item) { return lies_in(item.first, entry.key); });
      break;
    case Change::Kind::take_back:
      if (earlier != nullptr && earlier->spelling == entry.spelling) entries.erase(found);
      break;
    case Change::Kind::rule_out:
      if (earlier != nullptr && earlier->value == entry.value) entries.erase(found);
      break;
    case Change::Kind::keep:
      // TRL's configs have `use_peft: false` by default, so a later `lora` section wins over that.
      if (earlier != nullptr && earlier->spelling == "use_peft" && earlier->value == false) entries.erase(found);
      [[fallthrough]];
    case Change::Kind::suggest:
      entry.source = Entry::by_default;
      entry.problem.clear();
      entries.emplace(entry.key, entry);
      break;
    case Change::Kind::set: set(entries, std::move(entry));
  }
}

Entries merge_over(Entries entries, const std::vector<Source>& sources) {
  int place = deepspeed_place;
  for (const Source& source : sources) {
    for (const Change& change : translate(source, ++place)) apply(entries, change);
  }
  return entries;
}

Entries read_deepspeed_file(const Entry& named) {
  if (named.value.is_string() && !exists(Path(named.value.get<std::string>()))) named.reject("there is no such file.");
  const Source source =
      named.value.is_string() ? parse_config_file(named.value) : Source{named.origin + ", in deepspeed", named.value};
  Entries entries;
  for (const Change& change : translate(source, deepspeed_place)) apply(entries, change);
  for (auto& [key, entry] : entries) entry.fixed_by = entry.is_stated() && entry.problem.empty() ? entry.origin : "";
  // There "auto" means the Trainer's default, and not the device's best.
  for (const char* key : {"bf16.enabled", "fp16.enabled"}) {
    if (entries.contains(key) && entries[key].is_auto) entries.erase(key);
  }
  return entries;
}

void check(Entries& entries) {
  std::string problems;
  for (auto& [key, entry] : entries) {
    // An object may be whole only once the sources have been merged.
    if (const auto known = known_keys().find(key);
        entry.value.is_object() && entry.problem.empty() && known != known_keys().end()) {
      const std::optional<Json> canonical = known->second.canonical(entry.value);
      if (!canonical) entry.problem = fmt::format("is {}, but {}", shown(entry.value), known->second.demand);
      entry.value = canonical.value_or(entry.value);
    }
    if (entry.problem.empty()) continue;
    if (is_in_open_section(key)) {
      entry.is_idle = true;
    } else {
      problems +=
          fmt::format("{}{}: {} {}", problems.empty() ? "" : "\n", entry.place(), entry.spelling, entry.problem);
    }
  }
  if (!problems.empty()) throw InputError(problems);
}

}  // namespace

Entries merge(const std::vector<Source>& sources) {
  Entries entries = merge_over({}, sources);
  if (const auto named = entries.find("deepspeed");
      named != entries.end() && named->second.is_stated() && named->second.problem.empty())
    entries = merge_over(read_deepspeed_file(named->second), sources);
  check(entries);
  return entries;
}

}  // namespace shardwise
