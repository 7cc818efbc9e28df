// The fixtures, and scratch folders that go away with a test.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/io/file.h"

namespace shardwise {

// A path of the build, unless the variable names another, as it does in a bundle.
std::string built_path(const char* variable, const char* in_build);
Path fixtures();

class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  const Path& path() const { return path_; }
  Path operator/(const Path& name) const { return path_ / name; }
  Path write(const Path& name, std::string_view content) const;
  // A copy of a folder, as `name`.
  Path copy(const Path& folder, const Path& name) const;

 private:
  Path path_;
};

std::string text_of(const Path& path);

template <class Value>
std::string bytes_of(const std::vector<Value>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)};
}

struct SavedTensor {
  std::vector<int64_t> shape;
  std::vector<float> values;
  bool operator==(const SavedTensor&) const = default;
};
using SavedTensors = std::map<std::string, SavedTensor>;

// A folder's model.safetensors, or else its adapter_model.safetensors.
SavedTensors load_tensors(const Path& folder);
void save_tensors(const Path& file, const SavedTensors& tensors, std::string_view type = "fp32");

}  // namespace shardwise
