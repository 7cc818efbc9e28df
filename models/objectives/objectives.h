// The built-in objectives. That of language models is added by add_language_head().
#pragma once

#include <functional>
#include <memory>

#include "models/unit_graph.h"
#include "runtime/objective.h"

namespace shardwise {

// Their names.
constexpr const char* causal_lm_task = "causal_lm";
constexpr const char* question_answering_task = "question_answering";
constexpr const char* dpo_task = "dpo";
constexpr const char* reward_task = "reward";
constexpr const char* classification_task = "classification";

class LogitsHead;

// DPO, with the parameters of a language model's head. `sft_weight` is that of the chosen rows' cross-entropy.
std::shared_ptr<const Objective> make_preference(const LogitsHead& head, const SampleLoss& loss, double sft_weight);

struct SequenceScoring {
  SampleLoss loss{};
  bool takes_first_token = false;  // of a row, and otherwise the last
  float deviation = 0;             // of fresh weights
  std::function<Value(UnitGraph& graph, Value state)> layers{};
};
// A reward model, a classifier or a regression.
std::shared_ptr<const Objective> make_sequence_scores(SequenceScoring scoring);

// Extractive question answering, as in BERT: the start and the end of a span of tokens. Its fresh weights are drawn
// with the `deviation`.
std::shared_ptr<const Objective> make_answer_spans(float deviation);

// A language head for states that the unit before it has normalised. `table` is the model's parameter for the logits.
std::unique_ptr<Unit> make_head_without_norm(int table, int64_t width, int64_t vocabulary, const LogitOptions& logits);

inline bool has_task(const Model& model, const char* name) {
  return model.objective && model.objective->name() == name;
}

}  // namespace shardwise
