#include "launch/spec/text_tools.h"

#include <algorithm>

#include "data/tokenizer/byte_tokenizer.h"
#include "data/tokenizer/unicode.h"
#include "models/hf/folder.h"
#include "models/hf/hub.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

// Changes keys in a JSON file. One that is missing is made only with `create`.
void update(const Path& path, const Json& changes, bool create) {
  if (!create && !exists(path)) return;
  Json values = exists(path) ? read_json_object(path) : Json::object();
  values.update(changes);
  write_json(path, values);
}

// Puts text in one line, and leaves out its middle if it is long.
std::string excerpt(const std::string& bytes) {
  constexpr size_t end_length = 90;
  std::string text = repaired_utf8(bytes);
  if (text.size() > 2 * end_length + 20) {
    size_t tail = text.size() - end_length;
    while ((text[tail] & 0xc0) == 0x80) ++tail;
    text = text.substr(0, valid_utf8(text.substr(0, end_length))) + " … " + text.substr(tail);
  }
  std::string line;
  for (const char letter : text) line += letter == '\n' ? "\\n" : (letter == '\t' ? "\\t" : std::string(1, letter));
  return line;
}

}  // namespace

TextTools::TextTools(Config& config, const ModelDescription& model)
    : model_folder_(model.folder), end_token_(model.end_token), context_(model.context) {
  const std::optional<std::string> name = config.find<std::string>("data.tokenizer");
  bytes_ = name == "bytes";
  if (name && !bytes_) {
    folder_ = fetch_model_folder(*name, /*with_weights=*/false);
    if (!folder_) config.reject("data.tokenizer", missing_model_advice(*name));
    if (!has_tokenizer(*folder_)) config.reject("data.tokenizer", "that folder has no tokenizer.json.");
  } else if (!name && model.folder && has_tokenizer(*model.folder)) {
    folder_ = model.folder;
  }
}

const Tokenizer& TextTools::tokenizer(Config& config) {
  if (tokenizer_) return *tokenizer_;
  tokenizer_ = std::make_unique<Tokenizer>(folder_ ? Tokenizer::open(*folder_, end_token_) : Tokenizer(end_token_));
  if (!folder_) {
    bytes_ = true;
    config.resolve("data.tokenizer", "bytes");
  }
  return *tokenizer_;
}

const ChatTemplate& TextTools::chat(Config& config, const EarlierConfig& earlier) {
  if (chat_) return *chat_;
  const Tokenizer& loaded = tokenizer(config);
  // A run that resumes on another day keeps its date.
  const Json kept = earlier.values().value(Json::json_pointer("/data/chat_date"), Json());
  const std::string date =
      config.peek<std::string>("data.chat_date").value_or(kept.is_string() ? kept.get<std::string>() : todays_date());
  const std::string wanted = config.find<std::string>("data.chat_template").value_or("");
  try {
    chat_ = std::make_unique<ChatTemplate>(loaded, wanted, date);
  } catch (const InputError& error) {
    config.reject("data.chat_template", error.what());
  }
  config.resolve("data.chat_template", chat_->name());
  if (chat_->uses_today()) config.get("data.chat_date", date);
  return *chat_;
}

void TextTools::write(const Path& folder) const {
  if (bytes_) {
    write_byte_tokenizer(folder, end_token_, context_);
  } else if (folder_ || model_folder_) {
    copy_tokenizer(folder_ ? *folder_ : *model_folder_, folder);
  }
  const std::optional<int32_t> end = chat_ ? chat_->end_token() : (tokenizer_ ? tokenizer_->end_token() : std::nullopt);
  if (end && (chat_ || !tokenizer_->is_bytes())) declare_end_token(folder, *end);
  if (!chat_) return;
  const std::string end_text = repaired_utf8(tokenizer_->decode({&*end, 1}));
  update(folder / "tokenizer_config.json", {{"eos_token", end_text}, {"chat_template", chat_->source()}}, true);
  update(folder / "special_tokens_map.json", {{"eos_token", end_text}}, false);
  write_file(folder / "chat_template.jinja", chat_->source());
}

std::string TextTools::show_sample(const Samples& samples) const {
  constexpr int most_runs = 6;
  int64_t index = 0;
  while (tokenizer_ && index < samples.count() && samples.shape(index).targets == 0) ++index;
  if (!tokenizer_ || index == samples.count()) return "";
  const int64_t count = samples.shape(index).tokens;
  Ids ids(count + 1);
  Ids labels(count + 1, no_target);
  samples.read(index, {{{"input_ids", Tensor::dense(ids.data(), DType::int32, count, 1)},
                        {"targets", Tensor::dense(labels.data() + 1, DType::int32, count, 1)}}});
  ids.back() = labels.back();
  std::string text;
  int64_t first = 0;
  for (int run = 0; first <= count && run < most_runs; ++run) {
    const bool targets = labels[first] != no_target;
    const int64_t end = std::find_if(labels.begin() + first, labels.end(),
                                     [&](int32_t label) { return (label != no_target) != targets; }) -
                        labels.begin();
    const std::string part = excerpt(tokenizer_->decode(std::span(ids).subspan(first, end - first)));
    text += targets ? "⟦" + part + "⟧" : part;
    first = end;
  }
  return first <= count ? text + " …" : text;
}

}  // namespace shardwise
