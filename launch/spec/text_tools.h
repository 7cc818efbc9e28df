// A run's tokenizer and chat template. Each is loaded when the data first need it, so that ids work with any model.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "data/dataset.h"
#include "launch/config/config.h"
#include "models/description.h"

namespace shardwise {

class TextTools {
 public:
  TextTools(Config& config, const ModelDescription& model, Path output_dir);

  const Tokenizer& tokenizer();
  const ChatTemplate& chat();

  // Into a model's folder that has its config.json: the tokenizer, the template, and the token that ends an answer.
  void write(const Path& folder) const;

  // The first sample with a target, as text with the targets marked. Nothing if no text was read.
  std::string show_sample(const Samples& samples) const;

 private:
  Config& config_;
  const ModelDescription& model_;
  Path output_dir_;
  bool bytes_ = false;
  std::optional<Path> folder_;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::unique_ptr<ChatTemplate> chat_;
};

}  // namespace shardwise
