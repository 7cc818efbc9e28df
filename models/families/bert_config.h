// BERT's keys in a config.json.
#pragma once

#include "models/families/bert.h"
#include "models/hf/config_file.h"

namespace shardwise {

BertConfig read_bert_config(ConfigFile& file);

}  // namespace shardwise
