#include "data/tokenizer/tokenizer.h"

#include <algorithm>

#include "data/tokenizer/bpe.h"
#include "data/tokenizer/byte_tokenizer.h"
#include "data/tokenizer/tokenizer_config.h"
#include "data/tokenizer/unicode.h"
#include "data/tokenizer/unigram.h"
#include "runtime/error.h"
#include "runtime/io/hash.h"

namespace shardwise {
namespace {

constexpr const char* way_round =
    "Tokenise the data with transformers instead, and give each sample as a JSON Lines row of input_ids.";

// Older files do not state their model's type, and the tokenizers library goes by its keys.
std::unique_ptr<Subwords> read_subwords(const Json& model) {
  const std::string type = option_in<std::string>(model, "type", "");
  if (type == "BPE" || (type.empty() && model.contains("merges"))) return read_bpe(model);
  if (type == "Unigram" || (type.empty() && model.at("vocab").is_array())) return read_unigram(model);
  if (type == "WordPiece" || (type.empty() && model.contains("max_input_chars_per_word")))
    return read_word_piece(model);
  if (type == "WordLevel" || type.empty()) return read_word_level(model);
  refuse("its model is {}", shown(type));
}

void check_utf8(std::string_view text) {
  if (valid_utf8(text) != text.size()) refuse("is not valid UTF-8. Save the file as UTF-8.");
}

TextPlace place_of(std::string_view part, std::string_view whole, TextPlace place) {
  return part.data() == whole.data() ? place : TextPlace::inside;
}

}  // namespace

Tokenizer::Tokenizer(std::optional<int32_t> end_token)
    : end_token_(end_token), fingerprint_(fmt::format("bytes {}", end_token.value_or(-1))) {
  if (end_token && *end_token >= 256) added_[*end_token] = {.text = byte_end_text, .id = *end_token};
}

Tokenizer::Tokenizer(const Json& description, Json config, std::optional<int32_t> end_token, const std::string& source)
    : end_token_(end_token), config_(std::move(config)) {
  try {
    const auto part = [&](const char* key) { return description.value(key, Json()); };
    normalizer_ = Normalizer(part("normalizer"));
    pre_tokenizer_ = PreTokenizer(part("pre_tokenizer"));
    subwords_ = read_subwords(description.at("model"));
    decoder_ = Decoder(part("decoder").is_null() && pre_tokenizer_.leaves_bytes() ? Json{{"type", "ByteLevel"}}
                                                                                  : part("decoder"));
    for_steps(part("post_processor"), "processors", [&](const Json& step) { read_post_processor(step); });
    read_added_tokens(part("added_tokens"));
    if (const AddedToken* named = added(special_tokens_in(config_)["eos_token"])) end_token_ = named->id;
  } catch (const InputError& error) {
    refuse("{}: shardwise cannot run this tokenizer, since {}.\n{}", source, error.what(), way_round);
  } catch (const Json::exception& error) {
    refuse("{}: it or its tokenizer_config.json is damaged: {}.\n{}", source, error.what(), way_round);
  }
  Hash hash;
  hash.add(json_text(description)).add(std::to_string(end_token_.value_or(-1)));
  for (const auto& [id, token] : added_)
    hash.add(fmt::format("{} {} {} {} {} {}", id, token.text, token.normalized, token.strips_left, token.strips_right,
                         token.single_word));
  fingerprint_ = hash.digest();
}

Tokenizer Tokenizer::open(const Path& folder, std::optional<int32_t> end_token) {
  const Path path = folder / "tokenizer.json";
  if (!exists(path)) {
    refuse(
        "{}: has no tokenizer.json. Load the tokenizer in transformers and call save_pretrained, which writes one.\n"
        "Or: {}",
        folder.string(), way_round);
  }
  const Json description = read_json_object(path);
  Tokenizer tokenizer(description, read_tokenizer_config(folder), end_token, path.string());
  const bool adds_only_end =
      std::ranges::all_of(tokenizer.added_, [&](const auto& entry) { return entry.first == tokenizer.end_token_; });
  if (!is_byte_tokenizer(description) || !adds_only_end || !tokenizer.start_tokens_.empty()) return tokenizer;
  Tokenizer bytes(tokenizer.end_token_);
  bytes.config_ = tokenizer.config_;
  return bytes;
}

Tokenizer::Template Tokenizer::read_template(const Json& step, const char* key) {
  Template items;
  for (const Json& item : step.at(key)) {
    const bool is_text = item.contains("Sequence");
    const Json& entry = item.at(is_text ? "Sequence" : "SpecialToken");
    const auto type = option_in<int32_t>(entry, "type_id", 0);
    if (is_text) {
      items.push_back({{}, entry.value("id", Json()) == "B" ? 1U : 0U, type});
      continue;
    }
    for (const Json& id : step.at("special_tokens").at(entry.at("id").get<std::string>()).at("ids"))
      items.push_back({read_token_id(id), 0, type});
  }
  return items;
}

TypedIds Tokenizer::with_special_tokens(std::span<const Ids> texts) const {
  TypedIds all;
  for (const auto& [id, text, type] : templates_.at(texts.size() - 1)) {
    if (id) all.ids.push_back(*id);
    if (!id && text < texts.size()) all.ids.insert(all.ids.end(), texts[text].begin(), texts[text].end());
    all.types.resize(all.ids.size(), type);
  }
  return all;
}

// Of what a post-processor puts behind a text, the last token becomes the end token.
void Tokenizer::read_post_processor(const Json& step) {
  const Json& type = step.at("type");
  if (type == "RobertaProcessing" || type == "BertProcessing") {
    start_tokens_.push_back(read_token_id(step.at("cls").at(1)));
    end_token_ = read_token_id(step.at("sep").at(1));
    const TemplateItem separator{end_token_, 0, 0};
    const int32_t second = type == "BertProcessing" ? 1 : 0;
    templates_[0] = templates_[1] = {{start_tokens_.back(), 0, 0}, {{}, 0, 0}, separator};
    if (second == 0) templates_[1].push_back(separator);
    templates_[1].insert(templates_[1].end(), {{{}, 1, second}, {end_token_, 0, second}});
  } else if (type == "TemplateProcessing") {
    templates_[0] = read_template(step, "single");
    if (step.contains("pair")) templates_[1] = read_template(step, "pair");
    bool behind = false;
    for (const Json& item : step.at("single")) {
      behind = behind || item.contains("Sequence");
      if (!item.contains("SpecialToken")) continue;
      for (const Json& id : step.at("special_tokens").at(item.at("SpecialToken").at("id").get<std::string>()).at("ids"))
        behind ? void(end_token_ = read_token_id(id)) : start_tokens_.push_back(read_token_id(id));
    }
  } else if (type != "ByteLevel") {
    refuse("it has the post-processor {}", shown(type));
  }
}

// As in the tokenizers library, a token that the vocabulary lacks gets the next free id, whatever id its entry states.
void Tokenizer::read_added_tokens(const Json& listed) {
  StringMap<int32_t> new_ids;
  for (AddedToken& token : added_tokens_in(listed, config_)) {
    if (token.text.empty()) continue;
    const auto next = static_cast<int32_t>(subwords_->token_count() + std::ssize(new_ids));
    const std::optional<int32_t> known = subwords_->id_of(token.text);
    token.id = known ? *known : new_ids.emplace(token.text, next).first->second;
    added_[token.id] = token;
  }
  index_added_tokens();
}

void Tokenizer::index_added_tokens() {
  std::vector<AddedToken> raw;
  std::vector<AddedToken> normalized;
  for (const auto& [id, token] : added_) {
    (token.normalized ? normalized : raw).push_back(token);
    if (token.normalized) normalized.back().text = normalizer_(token.text, TextPlace::start);
  }
  raw_added_ = AddedTokens(std::move(raw));
  normalized_added_ = AddedTokens(std::move(normalized));
}

void Tokenizer::encode(std::string_view text, Ids& ids, WordCache& cache, TextPlace place) const {
  if (!is_bytes()) check_utf8(text);
  for (const AddedTokens::Segment& segment : raw_added_.cut(text))
    encode_segment(segment, place_of(segment.text, text, place), ids, cache);
}

void Tokenizer::encode_segment(const AddedTokens::Segment& segment, TextPlace place, Ids& ids, WordCache& cache) const {
  if (segment.id >= 0) return ids.push_back(segment.id);
  if (is_bytes()) {
    for (const unsigned char byte : segment.text) ids.push_back(byte);
    return;
  }
  const std::string normalized = normalizer_.is_empty() ? "" : normalizer_(segment.text, place);
  const std::string_view text = normalizer_.is_empty() ? segment.text : normalized;
  for (const auto& [part, id] : normalized_added_.cut(text)) {
    if (id >= 0) {
      ids.push_back(id);
      continue;
    }
    const WordList words = pre_tokenizer_(part, place_of(part, text, place));
    for (const WordList::Word& word : words.list) encode_word(word.text, ids, cache);
  }
}

void Tokenizer::encode_word(std::string_view word, Ids& ids, WordCache& cache) const {
  constexpr size_t longest_cached = 64;
  constexpr size_t most_cached = 1 << 16;
  const bool is_raw = pre_tokenizer_.leaves_bytes();
  while (!word.empty()) {
    const std::string_view part = word.substr(0, is_raw ? word.size() : subwords_->first_part(word));
    word.remove_prefix(part.size());
    if (const auto known = part.size() <= longest_cached ? cache.find(part) : cache.end(); known != cache.end()) {
      ids.insert(ids.end(), known->second.begin(), known->second.end());
      continue;
    }
    const auto start = std::ssize(ids);
    is_raw ? subwords_->encode(spell_bytes(part), ids) : subwords_->encode(part, ids);
    if (cache.size() == most_cached) cache.clear();
    if (part.size() <= longest_cached) cache.emplace(part, Ids(ids.begin() + start, ids.end()));
  }
}

void Tokenizer::encode_start(std::string_view text, Ids& ids, WordCache& cache) const {
  const auto start = std::ssize(ids);
  encode(text, ids, cache);
  if (std::ranges::mismatch(start_tokens_, std::span(ids).subspan(start)).in1 != start_tokens_.end())
    ids.insert(ids.begin() + start, start_tokens_.begin(), start_tokens_.end());
}

// A normalizer loses track of offsets, so an offset between two added tokens is found by encoding the text up to it.
std::vector<TokenBoundary> Tokenizer::encode_and_locate(std::string_view text, std::span<const size_t> offsets,
                                                        Ids& ids, WordCache& cache) const {
  if (!is_bytes()) check_utf8(text);
  std::vector<TokenBoundary> boundaries;
  for (const AddedTokens::Segment& segment : raw_added_.cut(text)) {
    const size_t first = ids.size();
    const auto begin = static_cast<size_t>(segment.text.data() - text.data());
    const TextPlace place = place_of(segment.text, text, TextPlace::start);
    encode_segment(segment, place, ids, cache);
    for (; !offsets.empty() && offsets.front() < begin + segment.text.size(); offsets = offsets.subspan(1)) {
      const std::string_view before = segment.text.substr(0, offsets.front() - begin);
      TokenBoundary found{0, 0, without_leading_space(before).empty() ? 0U : 1U};
      if (segment.id < 0) {
        Ids start;
        if (!before.empty()) encode_segment({before, -1}, place, start, cache);
        found = boundary_of(start, std::span(ids).subspan(first));
      } else if (found.started == 1 && without_leading_space(segment.text.substr(before.size())).empty()) {
        found = {1, 1, 1};  // in the white space that the token strips
      }
      boundaries.push_back({first + found.unchanged, first + found.before, first + found.started});
    }
  }
  boundaries.insert(boundaries.end(), offsets.size(), {ids.size(), ids.size(), ids.size()});
  return boundaries;
}

// From where the two differ, it goes by the lengths of their tokens' texts.
TokenBoundary Tokenizer::boundary_of(std::span<const int32_t> start, std::span<const int32_t> whole) const {
  const auto shared = static_cast<size_t>(std::ranges::mismatch(start, whole).in1 - start.begin());
  TokenBoundary boundary{shared, shared, shared};
  for (auto left = std::ssize(decode(start.subspan(shared), TextPlace::inside));
       left > 0 && boundary.started < whole.size();) {
    left -= std::ssize(decode(whole.subspan(boundary.started++, 1), TextPlace::inside));
    if (left >= 0) ++boundary.before;
  }
  return boundary;
}

std::string Tokenizer::decode(std::span<const int32_t> ids, TextPlace place) const {
  std::string text;
  for (const int32_t id : ids) {
    const bool is_first = std::exchange(place, TextPlace::inside) == TextPlace::start;
    if (const AddedToken* token = added(id)) {
      text += is_bytes() || pre_tokenizer_.leaves_bytes() ? token->text : decoder_(token->text, is_first);
    } else if (is_bytes()) {
      text.append(id >= 0 && id < 256 ? 1 : 0, static_cast<char>(id));
    } else if (id >= 0 && id < std::ssize(subwords_->spellings())) {
      text += decoder_(subwords_->spellings()[id], is_first);
    }
  }
  return text;
}

// No known tokenizer looks far across the start of a word or of a line. Each such place is tried on the text around it.
bool Tokenizer::can_cut(std::string_view text, size_t at) const {
  if (is_bytes()) return true;
  const auto blank = [&](size_t index) { return static_cast<unsigned char>(text[index]) <= ' '; };
  if (at == 0 || at >= text.size() || blank(at - 1) == blank(at) || (blank(at - 1) && text[at - 1] != '\n'))
    return false;
  constexpr size_t reach = 256;
  const std::string left = repaired_utf8(text.substr(at - std::min(at, reach), std::min(at, reach)));
  const std::string right = repaired_utf8(text.substr(at, reach));
  WordCache cache;
  Ids whole;
  Ids apart;
  encode(left + right, whole, cache);
  encode(left, apart, cache);
  encode(right, apart, cache, TextPlace::continued);
  return whole == apart;
}

const AddedToken* Tokenizer::added(std::string_view text) const {
  const auto found = std::ranges::find_if(added_, [&](const auto& entry) { return entry.second.text == text; });
  return found == added_.end() ? nullptr : &found->second;
}

const AddedToken* Tokenizer::added(int32_t id) const { return added_.contains(id) ? &added_.at(id) : nullptr; }

std::string Tokenizer::text_of(int32_t id) const {
  return added(id) != nullptr ? added(id)->text : repaired_utf8(decode({&id, 1}));
}

Tokenizer Tokenizer::with_end_token_added() const {
  Tokenizer copy = *this;
  if (!end_token_ || (!is_bytes() && added(*end_token_) != nullptr)) return copy;
  copy.added_[*end_token_] = {.text = text_of(*end_token_), .id = *end_token_};
  copy.index_added_tokens();
  return copy;
}

void Tokenizer::add(const SpecialTokens& special) {
  if (special.texts.empty()) return;
  for (const std::string& text : special.texts) {
    if (added(text) != nullptr) continue;
    const int32_t id = subwords_->id_of(text).value_or(static_cast<int32_t>(size()));
    added_[id] = {.text = text, .id = id};
  }
  index_added_tokens();
  config_.update(special.roles);
  if (special.roles.contains("eos_token")) end_token_ = added(special.roles.at("eos_token"))->id;
  fingerprint_ = Hash().add(fingerprint_).add(json_text({special.texts, special.roles})).digest();
}

int64_t Tokenizer::size() const {
  int64_t count = std::max<int64_t>(is_bytes() ? 256 : std::ssize(subwords_->spellings()), end_token_.value_or(0) + 1);
  if (!added_.empty()) count = std::max<int64_t>(count, added_.rbegin()->first + 1);
  for (const int32_t id : start_tokens_) count = std::max<int64_t>(count, id + 1);
  return count;
}

}  // namespace shardwise
