// A run's tokenizer and chat template. Each is loaded only when the data needs it, so rows of ids work with any model.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "data/tokenizer/chat.h"
#include "launch/config/config.h"
#include "launch/spec/earlier_config.h"
#include "models/description.h"

namespace shardwise {

class TextTools {
 public:
  TextTools(Config& config, const ModelDescription& model);

  // The first call of each loads it, and notes in `config` what was chosen.
  const Tokenizer& tokenizer(Config& config);
  const ChatTemplate& chat(Config& config, const EarlierConfig& earlier);

  // Adds the tokenizer, the template and the token that ends an answer to a folder that has its config.json.
  void write(const Path& folder) const;
  // The first sample that has a target, as text with its targets marked. Empty if no text was read.
  std::string show_sample(const Samples& samples) const;

 private:
  std::optional<Path> model_folder_;
  std::optional<int32_t> end_token_;
  int64_t context_;
  bool bytes_ = false;
  std::optional<Path> folder_;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::unique_ptr<ChatTemplate> chat_;
};

}  // namespace shardwise
