#include "data/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "runtime/error.h"

namespace shardwise {
namespace {

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 200> text{};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// tokenizers uses Oniguruma, whose \s is Unicode's white space. PCRE2's own also has U+180E.
std::string in_pcre2(const std::string& expression) {
  std::string text;
  for (size_t at = 0; at < expression.size(); ++at) {
    text += expression[at];
    if (expression[at] != '\\' || at + 1 == expression.size()) continue;
    const char letter = expression[++at];
    if (letter == 'h' || letter == 'H') refuse("\\{} means something else in PCRE2", letter);
    text += letter == 's' ? "p{White_Space}" : (letter == 'S' ? "P{White_Space}" : std::string(1, letter));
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
  if (code == nullptr) throw InputError(message_of(error));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // without it, matching is slower and the same
}

std::string_view Pattern::find(std::string_view text, size_t offset) const {
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int status = pcre2_match(static_cast<pcre2_code*>(code_.get()), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                 text.size(), offset, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr);
  if (status == PCRE2_ERROR_NOMATCH) return text.substr(text.size());
  if (status < 0) refuse("a regular expression gives up on this text: {}.", message_of(status));
  const size_t* found = pcre2_get_ovector_pointer(match.get());
  if (found[0] < offset || found[1] <= found[0]) refuse("a regular expression does not move forward in this text.");
  return text.substr(found[0], found[1] - found[0]);
}

void Pattern::split(std::string_view text, std::vector<std::string_view>& pieces) const {
  for (size_t done = 0; done < text.size();) {
    const std::string_view match = find(text, done);
    const auto start = static_cast<size_t>(match.data() - text.data());
    if (start > done) pieces.push_back(text.substr(done, start - done));
    if (!match.empty()) pieces.push_back(match);
    done = start + match.size();
  }
}

std::vector<std::string_view> Pattern::matches(std::string_view text) const {
  std::vector<std::string_view> all;
  for (size_t done = 0; done < text.size();) {
    const std::string_view match = find(text, done);
    if (!match.empty()) all.push_back(match);
    done = match.data() + match.size() - text.data();
  }
  return all;
}

}  // namespace shardwise
