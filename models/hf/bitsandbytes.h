// Weights that bitsandbytes has stored in NF4, with or without double quantisation of their scales.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "models/hf/config_file.h"
#include "runtime/io/safetensors.h"
#include "runtime/numerics/nf4.h"

namespace shardwise {

// The modules that a config.json's quantization_config leaves unquantised, or none if it has no such key. It refuses
// any other kind of quantisation, and takes the key out, since no folder that we write is quantised.
std::optional<std::vector<std::string>> read_quantization_config(ConfigFile& file);

class StoredNf4 {
 public:
  // Takes the tensor `name` and those that describe it out of `stored`. None if it is not quantised.
  static std::optional<StoredNf4> take(std::map<std::string, StoredTensor>& stored, const std::string& name);

  const std::vector<int64_t>& shape() const { return shape_; }
  const Path& path() const { return codes_.file.path(); }
  // `first` is the element that the first block starts with.
  void read_blocks(int64_t first, std::span<Nf4Block> blocks) const;
  void read(int64_t first, std::span<float> values) const;

 private:
  // Each scale is then map[its byte] x the scale of its group + offset.
  struct Nested {
    StoredTensor scales;
    std::vector<float> map;
    int64_t group = 0;
    float offset = 0;
  };

  StoredNf4(StoredTensor codes, StoredTensor scales) : codes_(std::move(codes)), scales_(std::move(scales)) {}
  std::vector<float> read_scales(int64_t first, int64_t count) const;

  StoredTensor codes_;
  StoredTensor scales_;
  std::optional<Nested> nested_;
  std::vector<int64_t> shape_;
  int64_t block_elements_ = 0;  // a multiple of ours
};

}  // namespace shardwise
