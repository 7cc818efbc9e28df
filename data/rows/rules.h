// The settings that decide what a row's fields and turns mean.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/io/json.h"

namespace shardwise {

struct RowRules {
  std::string fingerprint() const {
    return json_text(Json::array(
        {passed_over, roles, joins_text, assistant_only_loss, completion_only_loss, fields, prompt_tokens}));
  }

  std::vector<std::string> passed_over{};      // data.ignore_fields
  std::map<std::string, std::string> roles{};  // data.roles
  bool joins_text = true;                      // data.join_text
  bool assistant_only_loss = true;
  bool completion_only_loss = true;
  std::vector<std::string> fields{};  // If there are any, a row keeps only these.
  int64_t prompt_tokens = INT64_MAX;  // max_prompt_length
};

}  // namespace shardwise
