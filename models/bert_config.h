// BERT's keys in a config.json.
#pragma once

#include "models/bert.h"
#include "models/config_file.h"

namespace shardwise {

BertConfig read_bert_config(ConfigFile& file);

}  // namespace shardwise
