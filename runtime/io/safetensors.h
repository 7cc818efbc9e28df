// Reads and writes safetensors files a run of elements at a time, so that no tensor is ever held whole.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/io/file.h"
#include "runtime/io/hash.h"
#include "runtime/model.h"
#include "runtime/numerics/elements.h"

namespace shardwise {

struct StoredTensor {
  SteadyFile file;
  std::string type_name{};      // as the file spells it
  std::optional<DType> type{};  // none unless it is fp32, bf16 or fp16
  std::vector<int64_t> shape{};
  int64_t offset = 0;  // in the file
  int64_t bytes = 0;

  void read(int64_t first, std::span<float> values) const;
};

// Checks the header against the file's size.
std::map<std::string, StoredTensor> open_safetensors(const Path& path);

// A tensor of any type, which goes into a file byte for byte.
struct RawTensor {
  static RawTensor of(const std::string& name, const StoredTensor& stored);

  std::string name{};
  std::string type_name{};
  std::vector<int64_t> shape{};
  int64_t bytes = 0;
  std::function<void(int64_t offset, std::span<std::byte> bytes)> read{};
};

class SafetensorsWriter {
 public:
  // The file is open only from the first element that comes to the last, so a model may have any number of shards.
  SafetensorsWriter(const Path& path, const std::vector<Parameter>& parameters, DType type,
                    std::vector<RawTensor> raw = {});
  // With a type for each tensor. A `hashed` file must be written from its first element to its last.
  SafetensorsWriter(const Path& path, const std::vector<Parameter>& parameters, std::vector<DType> types, bool hashed,
                    std::vector<RawTensor> raw = {});

  void write(int parameter, int64_t first, std::span<const float> values);
  // For values that have the file's type already.
  void write(int parameter, int64_t first, const Tensor& values);
  // Checks that every element came, and copies the raw tensors. The file has then been synced.
  void finish();
  // Of a hashed file: its size and what hash_of() would give, without reading it back.
  int64_t bytes() const { return hashed_bytes_; }
  std::string digest() const { return hash_.value().digest(); }  // NOLINT(bugprone-unchecked-optional-access)

 private:
  const File& file();
  void write_bytes(const File& file, int64_t offset, std::span<const std::byte> bytes);

  Path path_;
  std::string header_;
  std::optional<File> file_;
  std::vector<DType> types_;
  std::vector<RawTensor> raw_;
  std::vector<int64_t> offsets_;  // of the parameters, and then of the raw tensors
  int64_t missing_elements_ = 0;
  std::optional<Hash> hash_;
  int64_t hashed_bytes_ = 0;
};

}  // namespace shardwise
