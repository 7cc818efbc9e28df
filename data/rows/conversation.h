// Rows of messages, of ShareGPT and of Alpaca, as the conversation that a chat template takes.
#pragma once

#include "data/chat/jinja.h"
#include "data/rows/formats.h"
#include "data/rows/rules.h"

namespace shardwise {

Conversation read_conversation(Fields& row, RowFormat format, const RowRules& rules);

}  // namespace shardwise
