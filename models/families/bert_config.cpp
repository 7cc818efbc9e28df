#include "models/families/bert_config.h"

namespace shardwise {

BertConfig read_bert_config(ConfigFile& file) {
  BertConfig config;
  config.vocabulary = file.integer("vocab_size", config.vocabulary, 1, 1 << 24);
  config.context = file.integer("max_position_embeddings", config.context, 1, 1 << 24);
  config.token_types = file.integer("type_vocab_size", config.token_types, 1, 1 << 16);
  config.width = file.integer("hidden_size", config.width, 1, 1 << 17);
  config.inner_width = file.integer("intermediate_size", config.inner_width, 1, 1 << 20);
  config.blocks = file.integer("num_hidden_layers", config.blocks, 1, 10'000);
  config.heads = file.integer("num_attention_heads", config.heads, 1, 1 << 17);
  file.check_divides("num_attention_heads", "hidden_size");
  config.activation = read_activation(file, "hidden_act", "gelu");
  config.norm_epsilon = static_cast<float>(file.number("layer_norm_eps", 1e-12, 0, 1e3));
  config.initial_deviation = static_cast<float>(file.number("initializer_range", 0.02, 0, 1e3));
  const bool no_padding = file.values().contains("pad_token_id") && !file.given("pad_token_id");
  config.padding_id = no_padding ? -1 : static_cast<int32_t>(file.integer("pad_token_id", 0, 0, config.vocabulary - 1));
  config.attention_dropout = read_dropout(file, "attention_probs_dropout_prob");
  config.hidden_dropout = read_dropout(file, "hidden_dropout_prob");

  file.choice("position_embedding_type", "absolute", {"absolute"});
  if (file.flag("is_decoder", false)) file.reject("is_decoder", "shardwise has BERT as an encoder only.");
  refuse_changed_attention(file);
  // Those of another task would give transformers' answer head as many outputs.
  for (const char* key : {"num_labels", "_num_labels", "id2label", "label2id"}) file.remove(key);
  file.set("architectures", {"BertForQuestionAnswering"});
  return config;
}

}  // namespace shardwise
