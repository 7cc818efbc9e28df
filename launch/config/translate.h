// The second stage from configs to Settings: one source's keys are checked, and translated from DeepSpeed's, the
// Trainer's and TRL's names into ours.
#pragma once

#include <cstdint>
#include <vector>

#include "launch/config/entry.h"
#include "launch/config/sources.h"

namespace shardwise {

// What a source does to a key.
struct Change {
  enum class Kind : uint8_t {
    remove,     // the key, or the whole section
    take_back,  // only a value that was given under the same spelling
    rule_out,   // only the entry's value
    keep,       // "auto"
    suggest,    // a default that a saved TrainingArguments spells out, and that yields to any stated value
    set,
  };

  Kind kind;
  Entry entry;
};

// Adam's betas are merged one by one, under these keys, since the Trainer has a name for each.
constexpr const char* first_beta_key = "optimizer.params.betas.0";
constexpr const char* second_beta_key = "optimizer.params.betas.1";

// The changes come in the order of their kinds. It refuses two spellings of one key that disagree.
std::vector<Change> translate(const Source& source, int place);

// The Trainer's values of `optim`, each with its optimizer.type.
const std::map<std::string, std::string>& trainer_optimizers();

// Another name that takes the same values as one of our keys.
struct Spelling {
  const char* theirs;
  const char* ours;
  bool null_is_unset = false;  // the Trainer writes null for an argument that was never given
};
const std::vector<Spelling>& plain_spellings();

}  // namespace shardwise
