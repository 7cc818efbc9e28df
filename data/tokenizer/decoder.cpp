#include "data/tokenizer/decoder.h"

#include <charconv>

#include "data/tokenizer/pattern.h"
#include "data/tokenizer/pre_tokenizer.h"
#include "data/tokenizer/subwords.h"
#include "data/tokenizer/unicode.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

std::string from_byte_level(const std::string& token, bool /*is_first*/) { return bytes_spelt(token).value_or(token); }

std::string from_byte_token(const std::string& token, bool /*is_first*/) {
  uint8_t byte = 0;
  const bool is_byte = token.size() == 6 && token.starts_with("<0x") && token.back() == '>' &&
                       std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5];
  return is_byte ? std::string(1, static_cast<char>(byte)) : token;
}

std::string after_space(const std::string& token, bool is_first) { return is_first ? token : " " + token; }

auto replacing(const Pattern& pattern, const std::string& content, const std::string& in_first) {
  return [=](const std::string& token, bool is_first) {
    return valid_utf8(token) < token.size() ? token : pattern.replaced(token, is_first ? in_first : content);
  };
}

auto joining_word_pieces(const std::string& prefix) {
  return [prefix](const std::string& token, bool is_first) {
    return !is_first && token.starts_with(prefix) ? token.substr(prefix.size()) : after_space(token, is_first);
  };
}

auto stripping_start(const std::string& content, int count, bool only_first) {
  return [=](std::string token, bool is_first) {
    for (int done = 0; done < count && (is_first || !only_first) && !content.empty() && token.starts_with(content);
         ++done)
      token.erase(0, content.size());
    return token;
  };
}

}  // namespace

Decoder::Decoder(const Json& description) {
  if (description.is_null()) steps_.emplace_back(after_space);
  for_steps(description, "decoders", [&](const Json& step) { add(step); });
}

void Decoder::add(const Json& step) {
  const std::string type = step.at("type");
  if (type == "ByteLevel" || type == "ByteFallback") {
    steps_.emplace_back(type == "ByteLevel" ? from_byte_level : from_byte_token);
  } else if (type == "Fuse") {
    fused_ = true;
  } else if (type == "Replace") {
    steps_.emplace_back(replacing(Pattern::read(step.at("pattern")), step.at("content"), step.at("content")));
  } else if (type == "Strip") {
    steps_.emplace_back(stripping_start(step.at("content"), step.at("start"), fused_));
  } else if (type == "Metaspace") {
    steps_.emplace_back(replacing(Pattern::literal(step.at("replacement").get<std::string>()), " ",
                                  prepend_scheme(step) == "never" ? " " : ""));
  } else if (type == "BPEDecoder") {
    steps_.emplace_back(replacing(Pattern::literal(step.at("suffix").get<std::string>()), " ", " "));
  } else if (type == "WordPiece") {
    steps_.emplace_back(joining_word_pieces(step.at("prefix")));
    if (option_in(step, "cleanup", true))
      steps_.emplace_back(replacing(Pattern(" (?=[.?!,]|n't|'m|'s|'ve|'re)"), "", ""));
  } else {
    refuse("it has the decoder {}", shown(type));
  }
}

std::string Decoder::operator()(std::string spelling, bool is_first) const {
  for (const auto& step : steps_) spelling = step(spelling, is_first);
  return spelling;
}

}  // namespace shardwise
