#include "models/objectives/tasks.h"

#include <algorithm>
#include <map>

#include "models/objectives/logits_head.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// The start of the name of transformers' class for sequence classification, by model_type.
const std::map<std::string, std::string>& classifier_families() {
  static const std::map<std::string, std::string> all{{"bert", "Bert"},
                                                      {"gemma3", "Gemma3"},
                                                      {"gemma3_text", "Gemma3Text"},
                                                      {"gpt2", "GPT2"},
                                                      {"gpt_neox", "GPTNeoX"},
                                                      {"llama", "Llama"},
                                                      {"mistral", "Mistral"},
                                                      {"olmo2", "Olmo2"},
                                                      {"phi3", "Phi3"},
                                                      {"qwen2", "Qwen2"},
                                                      {"qwen3", "Qwen3"},
                                                      {"qwen3_5", "Qwen3_5"},
                                                      {"qwen3_5_text", "Qwen3_5Text"},
                                                      {"qwen3_moe", "Qwen3Moe"},
                                                      {"smollm3", "SmolLM3"}};
  return all;
}

void remove_objective(Model& model) {
  model.units.pop_back();
  model.objective = nullptr;
  std::erase_if(model.inputs, [](const Input& input) { return input.name == targets_name || input.name == "answer"; });
}

// A head's own parameters are the model's last.
void remove_unused_parameters(Model& model) {
  int last = 0;
  for (const auto& unit : model.units) {
    for (const int index : unit->traits().parameters) last = std::max(last, index);
  }
  model.parameters.resize(last + 1);
}

// The family's final norm, and transformers' `score`.
SequenceScoring decoder_scoring(const Model& model, const LogitsHead& head, int64_t classes) {
  const std::optional<LayerNorm> norm = head.shape().norm;
  const std::string& weight = model.parameters[head.traits().parameters.front()].name;
  const auto layers = [=, norm_name = weight.substr(0, weight.rfind('.'))](UnitGraph& g, Value x) {
    if (norm) x = g.norm(x, norm_name, {norm->epsilon, norm->rms, norm->offset});
    return g.linear(x, {{"score", classes}}, {.bias = false, .is_linear_module = false});
  };
  return {.deviation = model.parameters[token_table].deviation, .layers = layers};
}

SequenceScoring bert_scoring(const ModelDescription& description, int64_t classes) {
  const Json& config = description.config;
  const Json stated = config.value("classifier_dropout", Json());
  const DropoutSite dropout{stated.is_number() ? stated.get<float>() : config.at("hidden_dropout_prob").get<float>(),
                            static_cast<uint32_t>(3 * description.model.block_count() + 1)};
  if (dropout.probability < 0 || dropout.probability >= 1)
    refuse("the model's classifier_dropout is not from 0 to below 1.");
  const auto layers = [=, width = config.at("hidden_size").get<int64_t>()](UnitGraph& g, Value x) {
    const Value pooled = g.activation(g.linear(x, {{"bert.pooler.dense", width}}), Activation::tanh);
    return g.linear(g.dropout(pooled, dropout), {{"classifier", classes}}, {.is_linear_module = false});
  };
  return {
      .takes_first_token = true, .deviation = description.model.parameters[token_table].deviation, .layers = layers};
}

void describe_labels(ModelDescription& description, const TaskOptions& task) {
  Json& config = description.config;
  if (!description.bridged) {
    const auto family = classifier_families().find(config.at("model_type"));
    if (family == classifier_families().end())
      refuse("transformers has no such head for the model_type {}, and so could not load the result.",
             shown(config["model_type"]));
    config["architectures"] = {family->second + "ForSequenceClassification"};
  }
  for (const char* key : {"num_labels", "_num_labels", "id2label", "label2id", "problem_type"}) config.erase(key);
  for (size_t label = 0; label < task.labels.size(); ++label) {
    config["id2label"][std::to_string(label)] = task.labels[label];
    config["label2id"][task.labels[label]] = label;
  }
  if (task.name == classification_task)
    config["problem_type"] = task.labels.size() == 1 ? "regression" : "single_label_classification";
  description.labels = task.labels;
}

void replace_in(std::string& text, const std::string& part, const std::string& replacement) {
  if (const size_t at = text.find(part); at != std::string::npos) text.replace(at, part.size(), replacement);
}

void give_scores(ModelDescription& description, const TaskOptions& task, const LogitsHead* head) {
  Model& model = description.model;
  const int64_t parameters_before = model.parameter_count();
  const int64_t classes = std::ssize(task.labels);
  SequenceScoring scoring =
      head != nullptr ? decoder_scoring(model, *head, classes) : bert_scoring(description, classes);
  scoring.loss = task.loss;
  remove_objective(model);
  remove_unused_parameters(model);
  model.set_objective(make_sequence_scores(std::move(scoring)));

  const std::vector<int>& own = model.units.back()->traits().parameters;
  const auto split = own.end() - (head != nullptr ? 1 : 2);
  description.task_head.assign(split, own.end());
  if (head == nullptr) description.pooler.assign(own.begin(), split);
  description.tied_head.reset();
  describe_labels(description, task);
  replace_in(description.summary, " for question answering", "");
  replace_in(description.summary, format_count(parameters_before), format_count(model.parameter_count()));
}

}  // namespace

ModelDescription for_task(ModelDescription description, const TaskOptions& task) {
  Model& model = description.model;
  model.drops = task.drops;
  if (has_task(model, task.name.c_str())) return description;
  const std::shared_ptr<const Unit> last = model.units.back();
  const auto* head = dynamic_cast<const LogitsHead*>(last.get());
  if (task.name == question_answering_task) refuse("only the built-in BERT has a head for that.");
  if (description.finds_answers() && !task.has_scores())
    refuse("BERT predicts no next token. It takes question_answering, classification and reward.");
  if (description.bridged && head == nullptr)
    refuse("this model's output layer is more than a product, a scale and a cap, which is all that DPO's head can do.");
  if (task.has_scores()) {
    give_scores(description, task, head);
  } else {
    remove_objective(model);
    model.set_objective(make_preference(*head, task.loss, task.sft_weight));
  }
  return description;
}

}  // namespace shardwise
