// The built-in objectives. That of language models is added by add_language_head().
#pragma once

#include <memory>

#include "models/layers.h"
#include "runtime/objective.h"

namespace shardwise {

// Their names.
constexpr const char* causal_lm_task = "causal_lm";
constexpr const char* question_answering_task = "question_answering";

// Extractive question answering, as in BERT: the start and the end of a span of tokens. Its fresh weights are drawn
// with the `deviation`.
std::shared_ptr<const Objective> make_answer_spans(float deviation);

// A language head for states that the unit before it has normalised. `table` is the model's parameter for the logits.
std::unique_ptr<Unit> make_head_without_norm(int table, int64_t width, int64_t vocabulary, const LogitOptions& logits);

inline bool has_task(const Model& model, const char* name) {
  return model.objective && model.objective->name() == name;
}

}  // namespace shardwise
