// A run's tokenizer and chat template. Each is loaded only when the data needs it, so rows of ids work with any model.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "data/chat/template.h"
#include "launch/config/settings.h"
#include "launch/inputs/earlier_run.h"
#include "models/description.h"

namespace shardwise {

class TextTools {
 public:
  TextTools(const Settings& settings, const ModelDescription& model, Hub& hub);

  // The first call of each loads it.
  const Tokenizer& tokenizer(const DataSettings& data);
  const ChatTemplate& chat(const DataSettings& data, const EarlierRun& earlier, Hub& hub, const Path& cache);
  // For data that came as ids. The tokenizer only serves to show them and to name the end token, so it may be missing,
  // or be of a kind that shardwise cannot run.
  void load_tokenizer_if_possible();
  // Reads the files that write() needs, since their folder may be gone by then. It also ends the template's processes.
  void finish_reading(bool will_write);

  // Adds the tokenizer, the template and the generation config to a folder that has its config.json, and makes the
  // start and end tokens agree among them.
  void write(const Path& folder) const;
  // Null unless it has been loaded.
  const Tokenizer* loaded_tokenizer() const { return tokenizer_.get(); }
  const ChatTemplate* loaded_chat() const { return chat_.get(); }
  const std::string& chat_date() const { return chat_date_; }
  bool reads_bytes() const { return bytes_; }
  // The tokens that the run's tokenizer has, and the model's own lacks. It may load both.
  int64_t count_new_tokens();

 private:
  void load_tokenizer();
  void write_templates(const Path& folder) const;
  void declare_tokens(const Path& folder) const;

  std::optional<Path> model_folder_;
  std::optional<int32_t> end_token_;
  int64_t context_;
  int64_t vocabulary_;
  bool bytes_ = false;
  std::optional<Path> folder_;  // of the tokenizer
  SpecialTokens special_;
  int64_t added_tokens_ = 0;
  std::string chat_date_;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::unique_ptr<ChatTemplate> chat_;
  std::map<std::string, std::string> files_;      // by name
  std::map<std::string, std::string> templates_;  // These replace the templates in the tokenizer's files.
};

}  // namespace shardwise
