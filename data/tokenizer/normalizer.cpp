#include "data/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <map>

#include "data/tokenizer/charsmap.h"
#include "data/tokenizer/pattern.h"
#include "data/tokenizer/subwords.h"
#include "data/tokenizer/unicode.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

using Ranges = std::initializer_list<std::pair<int32_t, int32_t>>;

bool is_in(int32_t point, Ranges ranges) {
  return std::ranges::any_of(ranges, [=](const auto& range) { return point >= range.first && point <= range.second; });
}

// The rules below append what one character becomes.
using CharacterRule = void (*)(std::string&, int32_t);

void lower_case(std::string& text, int32_t point) {
  append_character(text, utf8proc_tolower(point));
  if (point == 0x130) append_character(text, 0x307);  // İ keeps its dot
}

void drop_marks(std::string& text, int32_t point) {
  if (!is_in(utf8proc_category(point), {{UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME}})) append_character(text, point);
}

void drop_nonspacing_marks(std::string& text, int32_t point) {
  if (point < 0x300 || utf8proc_category(point) != UTF8PROC_CATEGORY_MN) append_character(text, point);
}

void clean_as_bert(std::string& text, int32_t point) {
  const utf8proc_category_t category = utf8proc_category(point);
  const bool is_control = is_in(category, {{UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO}}) || point == 0xfffd;
  if (!is_control || point == '\t' || point == '\n' || point == '\r')
    append_character(text, is_white_space(point) ? ' ' : point);
}

void set_chinese_apart(std::string& text, int32_t point) {
  const bool is_chinese = point >= 0x3400 && is_in(point, {{0x3400, 0x4dbf},
                                                           {0x4e00, 0x9fff},
                                                           {0xf900, 0xfaff},
                                                           {0x20000, 0x2a6df},
                                                           {0x2a700, 0x2b81f},
                                                           {0x2b920, 0x2ceaf},
                                                           {0x2f800, 0x2fa1f}});
  if (is_chinese) text += ' ';
  append_character(text, point);
  if (is_chinese) text += ' ';
}

void clean_as_nmt(std::string& text, int32_t point) {
  if (is_in(point, {{1, 8}, {0xb, 0xb}, {0xe, 0x1f}, {0x7f, 0x7f}, {0x8f, 0x8f}, {0x9f, 0x9f}})) return;
  const bool is_space = is_in(point, {{9, 0xd},
                                      {0x1680, 0x1680},
                                      {0x200b, 0x200f},
                                      {0x2028, 0x2029},
                                      {0x2581, 0x2581},
                                      {0xfeff, 0xfeff},
                                      {0xfffd, 0xfffd}});
  append_character(text, is_space ? ' ' : point);
}

auto by_character(CharacterRule rule) {
  return [rule](std::string_view text, TextPlace /*place*/) {
    std::string result;
    result.reserve(text.size());
    while (!text.empty()) rule(result, take_character(text));
    return result;
  };
}

auto to_form(const std::string& form) {
  return [form](std::string_view text, TextPlace /*place*/) { return normal_form(text, form); };
}

auto stripping(bool left, bool right) {
  return [=](std::string_view text, TextPlace place) {
    if (left && place != TextPlace::continued) text = without_leading_space(text);
    return std::string(right ? without_trailing_space(text) : text);
  };
}

auto prepending(const std::string& start) {
  return [start](std::string_view text, TextPlace place) {
    return std::string(text.empty() || place == TextPlace::continued ? "" : start).append(text);
  };
}

}  // namespace

void for_steps(const Json& step, const char* list, const std::function<void(const Json&)>& visit) {
  if (step.is_null()) return;
  if (step.at("type") != "Sequence") return visit(step);
  for (const Json& member : step.at(list)) for_steps(member, list, visit);
}

Normalizer::Normalizer(const Json& description) {
  for_steps(description, "normalizers", [&](const Json& step) { add(step); });
}

void Normalizer::add(const Json& step) {
  const std::string type = step.at("type");
  const std::map<std::string, CharacterRule> rules{
      {"Lowercase", lower_case}, {"StripAccents", drop_marks}, {"Nmt", clean_as_nmt}};
  if (rules.contains(type)) {
    steps_.emplace_back(by_character(rules.at(type)));
  } else if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    steps_.emplace_back(to_form(type));
  } else if (type == "Strip") {
    steps_.emplace_back(stripping(step.at("strip_left"), step.at("strip_right")));
  } else if (type == "Prepend") {
    steps_.emplace_back(prepending(step.at("prepend")));
  } else if (type == "Replace") {
    steps_.emplace_back([pattern = Pattern::read(step.at("pattern")), content = step.at("content").get<std::string>()](
                            std::string_view text, TextPlace /*place*/) { return pattern.replaced(text, content); });
  } else if (type == "Precompiled") {
    steps_.emplace_back([map = Charsmap(step.at("precompiled_charsmap").get<std::string>())](
                            std::string_view text, TextPlace /*place*/) { return map.normalize(text); });
  } else if (type == "BertNormalizer") {
    const bool lowers = option_in(step, "lowercase", true);
    if (option_in(step, "clean_text", true)) steps_.emplace_back(by_character(clean_as_bert));
    if (option_in(step, "handle_chinese_chars", true)) steps_.emplace_back(by_character(set_chinese_apart));
    if (option_in(step, "strip_accents", lowers))
      steps_.insert(steps_.end(), {to_form("NFD"), by_character(drop_nonspacing_marks)});
    if (lowers) steps_.emplace_back(by_character(lower_case));
  } else {
    refuse("it has the normalizer {}", shown(type));
  }
}

std::string Normalizer::operator()(std::string_view text, TextPlace place) const {
  std::string result(text);
  for (const auto& step : steps_) result = step(result, place);
  return result;
}

}  // namespace shardwise
