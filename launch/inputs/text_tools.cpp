#include "launch/inputs/text_tools.h"

#include "data/tokenizer/byte_tokenizer.h"
#include "data/tokenizer/tokenizer_config.h"
#include "launch/inputs/special_tokens.h"
#include "models/hf/hub.h"
#include "models/hf/text_files.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// The 256 bytes and a few special tokens, padded to a multiple of 64.
constexpr int64_t largest_byte_vocabulary = 320;

// Changes keys in a JSON file. One that is missing is made only with `create`.
void update(const Path& path, const Json& changes, bool create) {
  if (!create && !exists(path)) return;
  Json values = read_optional_json_object(path);
  values.update(changes);
  write_json(path, values);
}

// A hub name stands for the folder of its tokenizer.
std::string locate_template(const std::string& name, Hub& hub) {
  std::error_code ignored;
  if (name.find('/') == std::string::npos || exists(Path(name), ignored) || name.ends_with(".jinja")) return name;
  return hub.fetch(name, Needs::tokenizer).value_or(name);
}

std::optional<int32_t> start_token_of(const Tokenizer& tokenizer) {
  if (!tokenizer.start_tokens().empty()) return tokenizer.start_tokens().front();
  const AddedToken* named = tokenizer.added(special_tokens_in(tokenizer.config())["bos_token"]);
  return named != nullptr ? std::optional(named->id) : std::nullopt;
}

}  // namespace

TextTools::TextTools(const Settings& settings, const ModelDescription& model, Hub& hub)
    : model_folder_(model.folder),
      end_token_(model.end_token),
      context_(model.context),
      vocabulary_(model.vocabulary),
      special_(read_special_tokens(settings.data)) {
  const DataSettings& data = settings.data;
  const std::optional<std::string> name = data.tokenizer.find();
  bytes_ = name == "bytes";
  if (name && !bytes_) {
    folder_ = hub.fetch(*name, Needs::tokenizer);
    if (!folder_) data.tokenizer.reject(missing_model_advice(*name));
    if (!has_tokenizer(*folder_)) data.tokenizer.reject("that folder has no tokenizer.json.");
  } else if (!name && model.folder && has_tokenizer(*model.folder)) {
    folder_ = model.folder;
  }
  if (special_.texts.empty()) return;
  if (folder_) load_tokenizer();
  if (!tokenizer_ || tokenizer_->is_bytes()) {
    (data.add_special_tokens.has_value() ? data.add_special_tokens.entry() : data.eos_token.entry())
        .reject("this run has no tokenizer.json to add them to. Name one in data.tokenizer.");
  }
  const int64_t size_before = tokenizer_->size();
  tokenizer_->add(special_);
  added_tokens_ = tokenizer_->size() - size_before;
}

int64_t TextTools::count_new_tokens() {
  if (!folder_ || !model_folder_ || folder_ == model_folder_ || !exists(*model_folder_ / "tokenizer.json"))
    return added_tokens_;
  const Path of_model = *model_folder_;
  load_tokenizer_if_possible();
  return tokenizer_ ? std::max<int64_t>(0, tokenizer_->size() - Tokenizer::open(of_model, end_token_).size()) : 0;
}

void TextTools::load_tokenizer() {
  tokenizer_ = std::make_unique<Tokenizer>(folder_ ? Tokenizer::open(*folder_, end_token_) : Tokenizer(end_token_));
}

const Tokenizer& TextTools::tokenizer(const DataSettings& data) {
  if (tokenizer_) return *tokenizer_;
  if (!folder_ && !bytes_ && model_folder_ && vocabulary_ > largest_byte_vocabulary) {
    data.tokenizer.reject(
        fmt::format("text needs a tokenizer, and {} has none for its {} tokens.\nSet it to "
                    "the folder or hub name of the model's tokenizer, or to "
                    "bytes if the model really reads those.",
                    model_folder_->string(), format_count(vocabulary_)));
  }
  load_tokenizer();
  bytes_ = !folder_;
  return *tokenizer_;
}

void TextTools::load_tokenizer_if_possible() {
  try {
    if (!tokenizer_ && (folder_ || bytes_)) load_tokenizer();
  } catch (const InputError&) {
    tokenizer_.reset();
  }
}

const ChatTemplate& TextTools::chat(const DataSettings& data, const EarlierRun& earlier, Hub& hub, const Path& cache) {
  if (chat_) return *chat_;
  const Tokenizer& loaded = tokenizer(data);
  // A run that resumes keeps its date on another day, and its built-in template in another release.
  const Json kept = (earlier.exists ? earlier.notes.config : earlier.resolved_config).value("data", Json::object());
  const auto kept_text = [&](const char* key) {
    return kept.contains(key) && kept[key].is_string() ? kept[key].get<std::string>() : "";
  };
  const std::string name = data.chat_template.value_or("");
  chat_date_ = data.chat_date.value_or(kept_text("chat_date").empty() ? todays_date() : kept_text("chat_date"));
  try {
    chat_ = std::make_unique<ChatTemplate>(
        loaded, ChatChoice{.name = locate_template(name, hub),
                           .today = chat_date_,
                           .cache = cache,
                           .earlier_source = kept_text("chat_template") == name ? earlier.chat_template : ""});
  } catch (const InputError& error) {
    data.chat_template.reject(error.what());
  }
  if (!chat_->end_token() && *data.require_end_token) {
    data.chat_template.reject(
        "the chat template closes no answer with a token of its own, so the model could not learn to stop.\n"
        "Set it to chatml, or to train with this template set data.require_end_token to false.");
  }
  return *chat_;
}

void TextTools::finish_reading(bool will_write) {
  if (chat_) chat_->rest();
  if (!will_write) return;
  if (folder_) files_ = read_tokenizer_files(*folder_);
  if (!special_.texts.empty()) add_to_tokenizer_files(files_, special_, *tokenizer_);
  // How to sample is a matter of the model, so the model's file comes last.
  for (const std::optional<Path>& folder : {folder_, model_folder_}) {
    if (!folder || !exists(*folder / generation_config_name)) continue;
    end_tokens_in(*folder / generation_config_name);  // refuses now what could not be written later
    files_[generation_config_name] = read_text(*folder / generation_config_name);
  }
  if (chat_) {
    templates_ = chat_->sources();
  } else if (folder_ && exists(*folder_ / "additional_chat_templates")) {
    templates_ = chat_templates_in(read_tokenizer_config(*folder_));
  }
}

void TextTools::write(const Path& folder) const {
  for (const auto& [name, content] : files_) write_file(folder / name, content);
  if (bytes_) write_byte_tokenizer(folder, end_token_, context_);
  if (!templates_.empty()) write_templates(folder);
  if (tokenizer_ && (chat_ || !tokenizer_->is_bytes())) declare_tokens(folder);
}

// A checkpoint has no folders in it, so several templates go into tokenizer_config.json.
void TextTools::write_templates(const Path& folder) const {
  Json listed = Json::array();
  for (const auto& [name, source] : templates_) listed.push_back({{"name", name}, {"template", source}});
  const bool is_single = templates_.size() == 1 && templates_.contains("default");
  update(folder / "tokenizer_config.json", {{"chat_template", is_single ? Json(templates_.at("default")) : listed}},
         true);
  is_single ? write_file(folder / "chat_template.jinja", templates_.at("default"))
            : void(remove(folder / "chat_template.jinja"));
}

// The ids in a fresh model's config are its family's defaults, and mean nothing to this tokenizer.
void TextTools::declare_tokens(const Path& folder) const {
  const bool keeps_others = model_folder_.has_value();
  const std::optional<int32_t> start = start_token_of(*tokenizer_);
  if (start ? *start < vocabulary_ : !keeps_others) declare_start_token(folder, start);
  const std::optional<int32_t> end = tokenizer_->end_token();
  if (end && *end < vocabulary_) declare_end_token(folder, *end, keeps_others);
  const std::optional<int32_t> turn_end = chat_ ? chat_->end_token() : std::nullopt;
  if (!turn_end) return;
  declare_end_token(folder, *turn_end, /*keeps_others=*/true);
  // A template that writes eos_token would change with it.
  if (turn_end != end && chat_->uses_end_token()) return;
  update(folder / "tokenizer_config.json", {{"eos_token", tokenizer_->text_of(*turn_end)}}, true);
  update(folder / "special_tokens_map.json", {{"eos_token", tokenizer_->text_of(*turn_end)}}, false);
}

}  // namespace shardwise
