// Reads runs of tensors from a checkpoint's shard files. A file is opened when it is first needed, so a rank opens only
// those that hold its own share.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <utility>

#include "runtime/io/safetensors.h"

namespace shardwise {

// Element e of a tensor lies in the shard file with the number (offset + e) / per_file.
struct TensorSplit {
  int64_t offset = 0;
  int64_t per_file = 1;
};

class CheckpointPieces {
 public:
  // `splits` is by tensor. For a tensor without one, all `files` are opened.
  CheckpointPieces(Path folder, std::set<std::string> files, std::map<std::string, TensorSplit> splits)
      : folder_(std::move(folder)), unopened_(std::move(files)), splits_(std::move(splits)) {}

  // The state has one value for each `block` elements, and `first` counts those values. Any thread may call this.
  void read(std::string_view state, int64_t block, const std::string& tensor, int64_t first, std::span<float> values);

 private:
  using Pieces = std::map<int64_t, StoredTensor>;  // by their first element

  const Pieces::value_type& piece_with(std::string_view state, int64_t block, const std::string& tensor,
                                       int64_t element);
  void open(const std::string& file);

  Path folder_;
  std::set<std::string> unopened_;
  std::map<std::string, TensorSplit> splits_;
  std::map<std::string, Pieces> pieces_;  // by "STATE/TENSOR"
  std::mutex mutex_;
};

}  // namespace shardwise
