#include "data/tokenizer/tokenizer.h"

#include <algorithm>

#include "data/tokenizer/byte_tokenizer.h"
#include "data/tokenizer/unicode.h"
#include "runtime/error.h"
#include "runtime/io/hash.h"

namespace shardwise {
namespace {

constexpr const char* way_round =
    "Tokenise the data with transformers instead, and give each sample as a JSON Lines row of input_ids.";
constexpr const char* gpt2_pattern = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

int32_t token_id(const Json& value) {
  const int64_t id = as_integer(value).value_or(-1);
  if (id < 0 || id >= largest_vocabulary) refuse("it has a token with the id {}", shown(value));
  return static_cast<int32_t>(id);
}

// A step alone, or those of a sequence.
template <class Visit>
void for_steps(const Json& step, const char* list, const Visit& visit) {
  if (step.is_null()) return;
  if (step.at("type") != "Sequence") return visit(step);
  for (const Json& member : step.at(list)) for_steps(member, list, visit);
}

// transformers 5 keeps the template in a file of its own, and 4 may keep the special tokens in one.
Json read_config(const Path& folder) {
  Json settings = Json::object();
  for (const char* name : {"special_tokens_map.json", "tokenizer_config.json"}) {
    if (exists(folder / name)) settings.update(read_json_object(folder / name));
  }
  if (exists(folder / "chat_template.jinja")) settings["chat_template"] = read_text(folder / "chat_template.jinja");
  return settings;
}

}  // namespace

std::string special_token(const Json& settings, const char* key) {
  Json token = settings.value(key, Json());
  if (token.is_object()) token = token.value("content", Json());
  return token.is_string() ? token : "";
}

Tokenizer::Tokenizer(std::optional<int32_t> end_token)
    : is_bytes_(true), end_token_(end_token), fingerprint_(fmt::format("bytes {}", end_token.value_or(-1))) {
  if (end_token && *end_token >= 256) added_texts_[*end_token] = byte_end_text;
}

Tokenizer::Tokenizer(const Json& description, Json settings, std::optional<int32_t> end_token,
                     const std::string& source)
    : end_token_(end_token), settings_(std::move(settings)) {
  try {
    for_steps(description.value("pre_tokenizer", Json()), "pretokenizers",
              [&](const Json& step) { read_pre_tokenizer(step); });
    bpe_ = Bpe(description.at("model"));
    if (!byte_level_) refuse("it has no ByteLevel pre-tokenizer");
    for_steps(description.value("normalizer", Json()), "normalizers", [&](const Json& step) { read_normalizer(step); });
    for_steps(description.value("post_processor", Json()), "processors",
              [&](const Json& step) { read_post_processor(step); });
    read_added_tokens(description.value("added_tokens", Json::array()));
  } catch (const InputError& error) {
    refuse("{}: shardwise runs only byte-level BPE, and {}.\n{}", source, error.what(), way_round);
  } catch (const Json::exception& error) {
    refuse("{}: is damaged, or of a kind that shardwise does not run: {}.\n{}", source, error.what(), way_round);
  }

  if (const std::string end = special_token(settings_, "eos_token"); !end.empty()) {
    const auto added = std::ranges::find(added_texts_, end, [](const auto& entry) { return entry.second; });
    const auto plain = std::ranges::find(bpe_.tokens(), end);
    if (added == added_texts_.end() && plain == bpe_.tokens().end()) {
      refuse("{}: has no token {}, which tokenizer_config.json names as eos_token.", source, shown(end));
    }
    end_token_ = added != added_texts_.end() ? added->first : static_cast<int32_t>(plain - bpe_.tokens().begin());
  }
  fingerprint_ = Hash().add(description.dump()).add(std::to_string(end_token_.value_or(-1))).digest();
}

Tokenizer Tokenizer::open(const Path& folder, std::optional<int32_t> end_token) {
  const Path path = folder / "tokenizer.json";
  if (!exists(path)) {
    refuse(
        "{}: has no tokenizer.json. Load the tokenizer in transformers and call save_pretrained, which writes one.\n"
        "Or: {}",
        folder.string(), way_round);
  }
  if (!has_byte_tokenizer(folder)) return {read_json_object(path), read_config(folder), end_token, path.string()};
  Tokenizer bytes(end_token);
  bytes.settings_ = read_config(folder);
  return bytes;
}

void Tokenizer::read_pre_tokenizer(const Json& step) {
  const Json& type = step.at("type");
  if (byte_level_) refuse("it has the pre-tokenizer {} after ByteLevel", shown(type));
  if (type == "ByteLevel") {
    byte_level_ = true;
    prefix_space_ = step.value("add_prefix_space", true);
    if (prefix_space_ && !patterns_.empty()) refuse("it adds a space before each piece");
    if (step.value("use_regex", true)) patterns_.emplace_back(gpt2_pattern);
  } else if (type == "Digits") {
    patterns_.emplace_back(step.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
  } else if (type == "Split" && step.at("behavior") == "Isolated" && step.at("pattern").contains("Regex")) {
    patterns_.emplace_back(step.at("pattern").at("Regex"));
  } else {
    refuse("it has the pre-tokenizer {}", shown(step));
  }
}

void Tokenizer::read_normalizer(const Json& normalizer) {
  if (normalizer.at("type") != "NFC") refuse("it has the normalizer {}", shown(normalizer.at("type")));
  composes_ = true;
}

// What a template puts after the text is left out: the end token takes its place.
void Tokenizer::read_post_processor(const Json& step) {
  const Json& type = step.at("type");
  if (type == "RobertaProcessing") return start_tokens_.push_back(token_id(step.at("cls").at(1)));
  if (type == "ByteLevel") return;
  if (type != "TemplateProcessing") refuse("it has the post-processor {}", shown(type));
  for (const Json& item : step.at("single")) {
    if (!item.contains("SpecialToken")) break;
    const std::string name = item.at("SpecialToken").at("id");
    for (const Json& id : step.at("special_tokens").at(name).at("ids")) start_tokens_.push_back(token_id(id));
  }
}

void Tokenizer::read_added_tokens(const Json& tokens) {
  for (const Json& token : tokens) {
    std::string text = token.at("content");
    const Added added{token_id(token.at("id")), token.value("lstrip", false), token.value("rstrip", false)};
    if (token.value("single_word", false)) refuse("its token {} is a single_word", shown(text));
    if (text.empty()) continue;
    added_texts_[added.id] = text;
    const bool normalized = token.value("normalized", false);
    if (normalized && composes_) text = composed(text);
    AddedTokens& set = normalized ? normalized_added_ : raw_added_;
    set.lengths.insert(text.size());
    set.first_bytes.set(static_cast<unsigned char>(text.front()));
    set.tokens[text] = added;
  }
}

template <class Plain>
void Tokenizer::AddedTokens::cut(std::string_view text, Ids& ids, const Plain& plain) const {
  for (size_t at = 0; at < text.size(); ++at) {
    if (!first_bytes[static_cast<unsigned char>(text[at])]) continue;
    for (const size_t length : lengths) {
      const auto found = tokens.find(text.substr(at, length));
      if (found == tokens.end()) continue;
      const Added& added = found->second;
      plain(added.strips_left ? without_trailing_space(text.substr(0, at)) : text.substr(0, at));
      ids.push_back(added.id);
      text.remove_prefix(at + found->first.size());
      if (added.strips_right) text = without_leading_space(text);
      at = -1;
      break;
    }
  }
  plain(text);
}

void Tokenizer::encode(std::string_view text, Ids& ids, PieceCache& cache) const {
  if (is_bytes_) return bpe_.encode(text, ids);
  if (valid_utf8(text) != text.size()) refuse("is not valid UTF-8. Save the file as UTF-8.");
  raw_added_.cut(text, ids, [&](std::string_view between) {
    const std::string normalized = composes_ ? composed(between) : "";
    normalized_added_.cut(composes_ ? normalized : between, ids,
                          [&](std::string_view plain) { encode_plain(plain, ids, cache); });
  });
}

void Tokenizer::encode_plain(std::string_view text, Ids& ids, PieceCache& cache) const {
  constexpr size_t longest_cached = 64;
  constexpr size_t most_cached = 1 << 16;
  if (text.empty()) return;
  const std::string spaced = prefix_space_ && text.front() != ' ' ? " " + std::string(text) : "";
  std::vector<std::string_view> pieces{spaced.empty() ? text : spaced};
  for (const Pattern& pattern : patterns_) {
    for (const std::string_view piece : std::exchange(pieces, {})) pattern.split(piece, pieces);
  }
  for (const std::string_view piece : pieces) {
    if (piece.size() == 1 || piece.size() > longest_cached) {
      bpe_.encode(piece, ids);
      continue;
    }
    auto known = cache.find(piece);
    if (known == cache.end()) {
      if (cache.size() == most_cached) cache.clear();
      known = cache.emplace(piece, Ids{}).first;
      bpe_.encode(piece, known->second);
    }
    ids.insert(ids.end(), known->second.begin(), known->second.end());
  }
}

void Tokenizer::encode_start(std::string_view text, Ids& ids, PieceCache& cache) const {
  if (!text.starts_with(decode(start_tokens_))) ids.insert(ids.end(), start_tokens_.begin(), start_tokens_.end());
  encode(text, ids, cache);
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::string text;
  for (const int32_t id : ids) {
    if (added_texts_.contains(id)) {
      text += added_texts_.at(id);
    } else if (id >= 0 && id < std::ssize(bpe_.tokens())) {
      text += bpe_.tokens()[id];
    }
  }
  return text;
}

// No known pattern looks across the start of a word or of a line. Any pattern is then tried on the text around it.
bool Tokenizer::can_cut(std::string_view text, size_t at) const {
  if (is_bytes_) return true;
  const auto blank = [&](size_t index) { return static_cast<unsigned char>(text[index]) <= ' '; };
  if (at == 0 || at >= text.size() || blank(at - 1) == blank(at)) return false;
  if ((blank(at - 1) && text[at - 1] != '\n') || (patterns_.empty() && bpe_.has_merges())) return false;
  constexpr size_t reach = 256;
  const std::string left = repaired_utf8(text.substr(at - std::min(at, reach), std::min(at, reach)));
  const std::string right = repaired_utf8(text.substr(at, reach));
  PieceCache cache;
  Ids whole;
  Ids apart;
  encode(left + right, whole, cache);
  for (const std::string& side : {left, right}) encode(side, apart, cache);
  return whole == apart;
}

std::optional<int32_t> Tokenizer::id_of(std::string_view token) const {
  for (const AddedTokens* set : {&raw_added_, &normalized_added_}) {
    const auto found = set->tokens.find(token);
    if (found != set->tokens.end() && !found->second.strips_left && !found->second.strips_right)
      return found->second.id;
  }
  return std::nullopt;
}

int64_t Tokenizer::size() const {
  int64_t count = std::max<int64_t>(std::ssize(bpe_.tokens()), end_token_.value_or(0) + 1);
  for (const auto& [id, text] : added_texts_) count = std::max<int64_t>(count, id + 1);
  for (const int32_t id : start_tokens_) count = std::max<int64_t>(count, id + 1);
  return count;
}

}  // namespace shardwise
