// How files are turned into samples.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "data/files/text_file.h"
#include "data/rows/encoder.h"

namespace shardwise {

using TokenizingProgress = std::function<void(const Path&, int64_t bytes_done, int64_t bytes)>;

struct ClassNumbers {
  std::map<uint64_t, int32_t> by_name{};  // by the name's hash
  bool is_regression = false;
};

struct DataOptions {
  int64_t vocabulary = 0;
  int64_t sequence_length = 0;         // a stream's T, and without a `row_length` where rows are cut
  std::optional<int32_t> end_token{};  // for the byte tokenizer, which is used if no tokenizer is given
  std::optional<RowFormat> format{};   // of JSON rows; else each file's first row decides
  RowRules rules{};
  // Asked for only by files that need them.
  std::function<const Tokenizer&()> tokenizer{};
  std::function<const ChatTemplate&()> chat{};
  Path cache{};
  int threads = 1;
  TokenizingProgress on_progress{};
  int64_t token_types = 0;  // of BERT
  bool for_training = true;
  DataNotes* notes = nullptr;  // Optional. It collects the notes of every file.
  Columns columns{};
  bool keeps_notes = true;     // `cache` is a cache, and not only a place for temporary files
  bool keeps_tail = true;      // as data.keep_tail
  bool is_plain_text = false;  // although it starts as JSON does
  std::optional<int64_t> row_length{};
  bool may_cut_rows = true;   // false where no config has set the length
  int64_t short_context = 0;  // as in Model
  RowTask task = RowTask::tokens;
  // For a score head: RowEncoder::padding, given whether the rows are ids.
  std::function<std::optional<int32_t>(bool are_ids)> padding{};
  std::shared_ptr<const ClassNumbers> classes{};  // It is filled in once all files have been read.
};

}  // namespace shardwise
