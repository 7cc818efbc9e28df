// A set of files as samples: for a language model with the inputs "input_ids" and "targets", or as answer_set.h says.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/files/row_formats.h"
#include "runtime/io/file.h"
#include "runtime/samples.h"

namespace shardwise {

struct DataOptions {
  int64_t vocabulary = 0;
  int64_t sequence_length = 0;         // a stream's T, and where rows are cut
  std::optional<int32_t> end_token{};  // of the byte tokenizer that serves where none is given
  std::optional<RowFormat> format{};   // of JSON rows; else each file's first row decides
  // Asked for only by files that need them.
  std::function<const Tokenizer&()> tokenizer{};
  std::function<const ChatTemplate&()> chat{};
  Path cache{};
  int threads = 1;
  std::function<void(const Path&, int64_t bytes_done, int64_t bytes)> on_progress{};
  int64_t token_types = 0;  // these two are for RowFormat::answer
  bool for_training = true;
};

class Dataset : public Samples {
 public:
  virtual int64_t longest_sample() const = 0;
  virtual bool has_text() const = 0;
  // For people.
  virtual std::string summary() const = 0;
  // Of its ids, whatever files they came from.
  virtual std::string fingerprint() const = 0;
  // Refuses an id outside the vocabulary before a run would stumble on it. Each rank checks a share.
  // `run` is what will be read of this set; a corpus far larger than that is not read whole.
  virtual void check(const Samples& run, int rank, int ranks) const = 0;
};

// Each entry is a file or, if no file has that name, a glob, whose matches are sorted.
// A Megatron set may be named by its .bin, its .idx or neither ending, and is returned as its .bin.
// Refuses an entry that finds nothing, in words that follow "..., but ".
std::vector<Path> find_files(const std::vector<std::string>& entries);

// Samples of their own, as against a stream. For a file that does not exist, its name decides.
bool holds_rows(const Path& path, const DataOptions& options = {});

// Of all of `bytes` up to 64 MiB. Of more, it takes the size and 64 stretches of 16 KiB.
std::string sampled_hash(const MappedFile& file, std::string_view bytes);

// Refuses a set with no sample or no target.
std::unique_ptr<Dataset> open_dataset(const std::vector<Path>& files, const DataOptions& options);

}  // namespace shardwise
