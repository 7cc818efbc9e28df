#include "data/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "data/tokenizer/unicode.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 200> text{};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

std::string escape_in_pcre2(char letter) {
  if (letter == 'h' || letter == 'H') refuse("its pattern has \\{}, which means something else in PCRE2", letter);
  if (letter == 's' || letter == 'S') return letter == 's' ? "\\p{White_Space}" : "\\P{White_Space}";
  return {'\\', letter};
}

// The tokenizers library uses Oniguruma. Its \s lacks PCRE2's U+180E, and its classes may hold further classes.
std::string in_pcre2(std::string_view rest) {
  std::string text;
  for (int classes = 0; !rest.empty();) {
    size_t length = 1;
    if (classes > 0 && (rest.starts_with("&&") || rest.starts_with("[^")))
      refuse("its pattern intersects classes of characters, which PCRE2 cannot");
    if (rest.front() == '\\' && rest.size() > 1) {
      text += escape_in_pcre2(rest[length++]);
    } else if (classes > 0 && rest.starts_with("[:") && rest.find(":]") < 12) {
      text += rest.substr(0, length = rest.find(":]") + 2);
    } else if (rest.front() == '[') {
      text += classes++ == 0 ? "[" : "";
    } else if (rest.front() == ']' && classes > 0) {
      text += --classes == 0 ? "]" : "";
    } else {
      text += rest.front();
    }
    rest.remove_prefix(length);
  }
  return text;
}

}  // namespace

Pattern::Pattern(const std::string& expression) {
  const std::string text = in_pcre2(expression);
  int error = 0;
  size_t offset = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr);
  if (code == nullptr) refuse("its pattern {} does not compile: {}", shown(expression), message_of(error));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // without it, matching is slower and the same
}

Pattern Pattern::literal(std::string_view text) {
  std::string expression;
  while (!text.empty()) expression += fmt::format("\\x{{{:x}}}", take_character(text));
  return Pattern(expression);
}

Pattern Pattern::read(const Json& pattern) {
  return pattern.contains("Regex") ? Pattern(pattern.at("Regex")) : literal(pattern.at("String").get<std::string>());
}

std::pair<size_t, size_t> Pattern::find(std::string_view text, size_t offset) const {
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int status = pcre2_match(static_cast<pcre2_code*>(code_.get()), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                 text.size(), offset, PCRE2_NO_UTF_CHECK, match.get(), nullptr);
  if (status == PCRE2_ERROR_NOMATCH) return {SIZE_MAX, SIZE_MAX};
  if (status < 0) refuse("a regular expression gives up on this text: {}.", message_of(status));
  const size_t* found = pcre2_get_ovector_pointer(match.get());
  if (found[0] < offset || found[1] < found[0]) refuse("a regular expression does not move forward in this text.");
  return {found[0], found[1]};
}

void Pattern::partition(std::string_view text, std::vector<Part>& parts) const {
  size_t done = 0;
  for (size_t from = 0; !text.empty() && from <= text.size();) {
    const auto [start, end] = find(text, from);
    if (start > text.size()) break;
    if (start > done) parts.push_back({text.substr(done, start - done), false});
    // An empty match right behind another does not count.
    if (end > done || from == 0) parts.push_back({text.substr(start, end - start), true});
    from = done = end;
    if (start != end) continue;
    ++from;
    while (from < text.size() && is_continuation(text[from])) ++from;
  }
  if (done < text.size()) parts.push_back({text.substr(done), false});
}

std::string Pattern::replaced(std::string_view text, std::string_view replacement) const {
  std::vector<Part> parts;
  partition(text, parts);
  std::string result;
  for (const Part& part : parts) {
    result += part.is_match ? replacement : part.text;
    if (result.size() > longest_normalized_text) refuse("grows without bound when it is normalised.");
  }
  return result;
}

}  // namespace shardwise
