#include "models/families/bert.h"

#include <fmt/format.h>

#include "models/objectives/objectives.h"
#include "models/unit_graph.h"

namespace shardwise {
namespace {

// BERT is post-norm: each norm follows a sum with the residual stream.
void add_bert_block(Model& model, const BertConfig& c, uint32_t index) {
  UnitGraph g(model, block_traits(index), fmt::format("bert.encoder.layer.{}.", index), c.initial_deviation);
  const NormOptions norm{c.norm_epsilon};

  const Value x = g.input();
  Value h = g.linear(
      x, {{"attention.self.query", c.width}, {"attention.self.key", c.width}, {"attention.self.value", c.width}});
  h = g.attention(h, {.heads = c.heads, .causal = false, .dropout = {c.attention_dropout, 3 * index + 1}});
  h = g.linear(h, {{"attention.output.dense", c.width}}, {.add = x, .dropout = {c.hidden_dropout, 3 * index + 2}});
  const Value residual = g.norm(h, "attention.output.LayerNorm", norm);
  h = g.activation(g.linear(residual, {{"intermediate.dense", c.inner_width}}), c.activation);
  h = g.linear(h, {{"output.dense", c.width}}, {.add = residual, .dropout = {c.hidden_dropout, 3 * index + 3}});
  g.finish(g.norm(h, "output.LayerNorm", norm));
}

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
  if (file.flag("is_decoder", false))
    file.reject("is_decoder", "the built-in BERT is an encoder. For a decoder, set model.backend to pytorch.");
  refuse_changed_attention(file);
  file.allow({"classifier_dropout"});
  // transformers would size the answer head by another task's labels.
  for (const char* key : {"num_labels", "_num_labels", "id2label", "label2id"}) file.remove(key);
  file.set("architectures", {"BertForQuestionAnswering"});
  return config;
}

}  // namespace

Model make_bert(const BertConfig& config) {
  Model model{.inputs = {{"input_ids"}, {"token_type_ids"}}};
  UnitGraph g(model, {.name = "embedding"}, "bert.embeddings.", config.initial_deviation);
  const Value sum = g.embedding({{"word_embeddings", config.vocabulary, "input_ids", config.padding_id},
                                 {"token_type_embeddings", config.token_types, "token_type_ids"},
                                 {"position_embeddings", config.context}},
                                config.width);
  g.finish(g.dropout(g.norm(sum, "LayerNorm", {config.norm_epsilon}), {config.hidden_dropout, /*site=*/0}));
  for (uint32_t index = 0; index < config.blocks; ++index) add_bert_block(model, config, index);
  model.set_objective(make_answer_spans(config.initial_deviation));
  return model;
}

ModelDescription describe_bert(ConfigFile& file) {
  const BertConfig config = read_bert_config(file);
  const Model model = make_bert(config);
  return {.model = model,
          .summary = summary_of("BERT for question answering", model, config.vocabulary),
          .vocabulary = config.vocabulary,
          .context = config.context,
          .token_types = config.token_types,
          .optional_prefix = "bert.",
          .ignored_suffixes = {"position_ids"},
          .task_head = model.units.back()->traits().parameters};
}

}  // namespace shardwise
