// A set of files as samples for a language model, with the inputs "input_ids" and "targets".
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/file.h"
#include "runtime/samples.h"

namespace shardwise {

struct DataOptions {
  int64_t vocabulary = 0;
  int64_t sequence_length = 0;         // a stream's T, and where rows are cut
  std::optional<int32_t> end_token{};  // follows each text file
};

class Dataset : public Samples {
 public:
  virtual int64_t longest_sample() const = 0;
  virtual bool has_text() const = 0;
  // For people.
  virtual std::string summary() const = 0;
  // Refuses an id outside the vocabulary before a run would stumble on it. Each rank checks a share.
  // `run` is what will be read of this set; a corpus far larger than that is not read whole.
  virtual void check(const Samples& run, int rank, int ranks) const = 0;
};

// Each entry is a file or, if no file has that name, a glob, whose matches are sorted.
// Refuses an entry that finds nothing, in words that follow "..., but ".
std::vector<Path> find_files(const std::vector<std::string>& entries);

// By its name: JSON Lines, as against the tokens or text of a stream.
bool holds_rows(const Path& path);

// Refuses a set with no sample or no target.
std::unique_ptr<Dataset> open_dataset(const std::vector<Path>& files, const DataOptions& options);

}  // namespace shardwise
