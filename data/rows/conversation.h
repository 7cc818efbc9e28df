// Rows of messages, of ShareGPT and of Alpaca, as the conversation that a chat template takes.
#pragma once

#include "data/chat/jinja.h"
#include "data/rows/formats.h"
#include "data/rows/rules.h"

namespace shardwise {

Conversation read_conversation(Fields& row, RowFormat format, const RowRules& rules);

// A `prompt`, and after it the turns of the field `name`, of which there may be none. Only those can be targets. `row`
// gives the system prompt, the tools and the template's variables.
Conversation join_turns(Fields& row, const OrderedJson& prompt, const char* name, const OrderedJson& turns,
                        const RowRules& rules);

}  // namespace shardwise
