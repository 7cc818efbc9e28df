// Rows that come as ids already.
#pragma once

#include <vector>

#include "data/chat/template.h"
#include "data/rows/fields.h"

namespace shardwise {

// A row of input_ids with its labels and masks. One that packs several sequences gives each as a sample of its own.
std::vector<LabelledIds> read_id_row(Fields& row, int64_t vocabulary);

Ids take_ids(Fields& row, const char* name, int64_t vocabulary);
// input_ids and token_type_ids, without their padding. A model without token types takes any.
TypedIds read_typed_ids(Fields& row, int64_t vocabulary, int64_t token_types);

// A question with its passage. The labels are those of AnswerLabel.
LabelledIds read_answer_row(Fields& row, int64_t vocabulary, int64_t token_types);

}  // namespace shardwise
