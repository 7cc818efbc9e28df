#include "data/tokenizer/pre_tokenizer.h"

#include <algorithm>
#include <array>

#include "data/tokenizer/pattern.h"
#include "data/tokenizer/subwords.h"
#include "data/tokenizer/unicode.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

using Word = WordList::Word;

constexpr const char* gpt2_words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
// With ASCII's symbols, as in BERT, and two signs that were punctuation in the tokenizers library's version of Unicode.
constexpr const char* punctuation = R"(\p{P}$+<=>^`|~\x{166d}\x{111c9})";
constexpr const char* word_letters = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200c}\x{200d})";

// What becomes of a match.
enum class Behavior : uint8_t { removed, isolated, merged_with_previous, merged_with_next, contiguous };

Behavior behavior_named(const std::string& name) {
  constexpr std::array names{"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"};
  const auto* const found = std::ranges::find(names, name);
  if (found == names.end()) refuse("it splits with the behavior {}", shown(name));
  return static_cast<Behavior>(found - names.begin());
}

bool joins(Behavior behavior, bool after_match, bool is_match) {
  if (behavior == Behavior::merged_with_previous) return is_match && !after_match;
  if (behavior == Behavior::merged_with_next) return after_match && !is_match;
  return behavior == Behavior::contiguous && is_match == after_match;
}

// With `invert`, the matches are the words, and what lies between them counts as a match.
auto splitting(const Pattern& pattern, Behavior behavior, bool invert = false) {
  return [=](const Word& word, WordList& words) {
    thread_local std::vector<Pattern::Part> parts;
    parts.clear();
    pattern.partition(word.text, parts);
    for (size_t index = 0; index < parts.size(); ++index) {
      if (behavior == Behavior::removed && parts[index].is_match != invert) continue;
      const char* begin = parts[index].text.data();
      while (index + 1 < parts.size() &&
             joins(behavior, parts[index].is_match != invert, parts[index + 1].is_match != invert))
        ++index;
      words.add(word, {begin, parts[index].text.data() + parts[index].text.size()});
    }
  };
}

auto keeping(const std::string& expression) {
  return splitting(Pattern(expression), Behavior::removed, /*invert=*/true);
}

// Writes spaces as a mark of their own, and starts a word at each.
auto metaspace(const Json& step) {
  const std::string mark = step.at("replacement");
  if (mark.empty()) refuse("its Metaspace has no replacement");
  return [mark, scheme = prepend_scheme(step), splits = option_in(step, "split", true)](const Word& word,
                                                                                        WordList& words) {
    const bool prepends =
        scheme == "always" ? word.place != TextPlace::continued : scheme == "first" && word.place == TextPlace::start;
    std::string text = prepends && !word.text.starts_with(' ') && !word.text.starts_with(mark) ? mark : "";
    for (const char letter : word.text) letter == ' ' ? text += mark : text += letter;
    const Word marked = words.rewritten(word, std::move(text));
    for (std::string_view rest = marked.text; !rest.empty();) {
      const std::string_view part = rest.substr(0, splits ? rest.find(mark, 1) : rest.size());
      words.add(marked, part);
      rest.remove_prefix(part.size());
    }
  };
}

void add_prefix_space(const Word& word, WordList& words) {
  words.list.push_back(word.text.starts_with(' ') ? word : words.rewritten(word, " " + std::string(word.text)));
}

void spell_as_characters(const Word& word, WordList& words) {
  words.list.push_back(words.rewritten(word, spell_bytes(word.text)));
}

}  // namespace

std::string prepend_scheme(const Json& metaspace) {
  return option_in(metaspace, "add_prefix_space", true) ? option_in<std::string>(metaspace, "prepend_scheme", "always")
                                                        : "never";
}

PreTokenizer::PreTokenizer(const Json& description) {
  for_steps(description, "pretokenizers", [&](const Json& step) { add(step); });
}

void PreTokenizer::add(const Json& step) {
  const std::string type = step.at("type");
  if (std::exchange(leaves_bytes_, type == "ByteLevel")) steps_.emplace_back(spell_as_characters);
  if (type == "ByteLevel") {
    if (option_in(step, "add_prefix_space", true)) steps_.emplace_back(add_prefix_space);
    if (option_in(step, "use_regex", true)) steps_.emplace_back(splitting(Pattern(gpt2_words), Behavior::isolated));
  } else if (type == "Split") {
    steps_.emplace_back(splitting(Pattern::read(step.at("pattern")), behavior_named(step.at("behavior")),
                                  option_in(step, "invert", false)));
  } else if (type == "Metaspace") {
    steps_.emplace_back(metaspace(step));
  } else if (type == "Digits") {
    steps_.emplace_back(
        splitting(Pattern(option_in(step, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)"), Behavior::isolated));
  } else if (type == "Punctuation") {
    steps_.emplace_back(splitting(Pattern(fmt::format("[{}]", punctuation)),
                                  behavior_named(option_in<std::string>(step, "behavior", "Isolated"))));
  } else if (type == "CharDelimiterSplit") {
    steps_.emplace_back(splitting(Pattern::literal(step.at("delimiter").get<std::string>()), Behavior::removed));
  } else if (type == "BertPreTokenizer") {
    steps_.emplace_back(keeping(fmt::format(R"([{0}]|[^{0}\s]+)", punctuation)));
  } else if (type == "Whitespace") {
    steps_.emplace_back(keeping(fmt::format(R"([{0}]+|[^{0}\s]+)", word_letters)));
  } else if (type == "WhitespaceSplit") {
    steps_.emplace_back(keeping(R"(\S+)"));
  } else {
    refuse("it has the pre-tokenizer {}", shown(type));
  }
}

WordList PreTokenizer::operator()(std::string_view text, TextPlace place) const {
  WordList words;
  words.add({text, place}, text);
  for (const auto& step : steps_) {
    for (const Word& word : std::exchange(words.list, {})) step(word, words);
  }
  return words;
}

}  // namespace shardwise
