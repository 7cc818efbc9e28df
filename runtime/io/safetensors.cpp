#include "runtime/io/safetensors.h"

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/error.h"
#include "runtime/io/json.h"

namespace shardwise {
namespace {

constexpr uint64_t largest_header = 100'000'000;  // the format's own limit
constexpr size_t elements_per_call = 1 << 18;
constexpr std::array<std::pair<DType, std::string_view>, 3> type_names{
    {{DType::fp32, "F32"}, {DType::bf16, "BF16"}, {DType::fp16, "F16"}}};

std::optional<std::vector<int64_t>> sizes_at(const Json& entry, const char* key) {
  if (!entry.contains(key) || !entry[key].is_array()) return std::nullopt;
  std::vector<int64_t> sizes;
  for (const Json& value : entry[key]) {
    sizes.push_back(as_integer(value).value_or(-1));
    if (sizes.back() < 0) return std::nullopt;
  }
  return sizes;
}

StoredTensor stored_tensor(const SteadyFile& file, int64_t data_start, const std::string& name, const Json& entry) {
  const std::string path = file.path().string();
  const auto shape = sizes_at(entry, "shape");
  const auto range = sizes_at(entry, "data_offsets");
  if (!shape || !range || range->size() != 2 || !entry.contains("dtype") || !entry["dtype"].is_string()) {
    refuse("{}: the header's entry for {} is damaged: {}.", path, name, shown(entry));
  }
  const int64_t begin = range->front();
  const int64_t end = range->back();
  if (begin > end || end > file.size() - data_start) {
    refuse("{}: {} lies beyond the end of the file. Was it copied or downloaded in full?", path, name);
  }
  StoredTensor tensor{
      .file = file, .type_name = entry["dtype"], .shape = *shape, .offset = data_start + begin, .bytes = end - begin};
  for (const auto& [type, type_name] : type_names) {
    if (type_name != tensor.type_name) continue;
    tensor.type = type;
    int64_t bytes = size_of(type);
    bool overflow = false;
    for (const int64_t size : *shape) overflow = __builtin_mul_overflow(bytes, size, &bytes) || overflow;
    if (overflow || bytes != end - begin) {
      refuse("{}: {} has {} bytes, which does not fit its shape {}.", path, name, end - begin, shown(entry["shape"]));
    }
  }
  return tensor;
}

}  // namespace

void StoredTensor::read(int64_t first, std::span<float> values) const {
  if (!type) refuse("{}: tensors of type {} cannot be read.", file.path().string(), type_name);
  std::vector<std::byte> stored;
  for (size_t done = 0; done < values.size(); done += elements_per_call) {
    const std::span<float> part = values.subspan(done, std::min(elements_per_call, values.size() - done));
    stored.resize(part.size() * size_of(*type));
    file.read_at(offset + (first + static_cast<int64_t>(done)) * size_of(*type), stored);
    widen(part, stored.data(), *type);
  }
}

std::map<std::string, StoredTensor> open_safetensors(const Path& path) {
  const SteadyFile file(path);
  uint64_t header_bytes = largest_header + 1;
  if (file.size() >= 8) file.read_at(0, std::as_writable_bytes(std::span(&header_bytes, 1)));
  if (header_bytes > largest_header || static_cast<int64_t>(header_bytes) > file.size() - 8) {
    refuse("{}: is not a safetensors file, or is cut short. If it came through git, run `git lfs pull`.",
           path.string());
  }
  const std::string text = file.read(8, static_cast<int64_t>(header_bytes));
  const Json header = parse_json(text, path.string() + ": the header");
  if (!header.is_object()) refuse("{}: the header is {}, not an object.", path.string(), shown(header));

  std::map<std::string, StoredTensor> tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") tensors.emplace(name, stored_tensor(file, 8 + std::ssize(text), name, entry));
  }
  return tensors;
}

RawTensor RawTensor::of(const std::string& name, const StoredTensor& stored) {
  return {name, stored.type_name, stored.shape, stored.bytes,
          [stored](int64_t offset, std::span<std::byte> part) { stored.file.read_at(stored.offset + offset, part); }};
}

SafetensorsWriter::SafetensorsWriter(const Path& path, const std::vector<Parameter>& parameters, DType type,
                                     std::vector<RawTensor> raw)
    : SafetensorsWriter(path, parameters, std::vector(parameters.size(), type), /*hashed=*/false, std::move(raw)) {}

SafetensorsWriter::SafetensorsWriter(const Path& path, const std::vector<Parameter>& parameters,
                                     std::vector<DType> types, bool hashed, std::vector<RawTensor> raw)
    : path_(path), types_(std::move(types)), raw_(std::move(raw)) {
  if (hashed) hash_.emplace();
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t end = 0;
  for (const Parameter& parameter : parameters) {
    const DType type = types_.at(offsets_.size());
    offsets_.push_back(end);
    end += parameter.elements() * size_of(type);
    missing_elements_ += parameter.elements();
    header[parameter.name] = {
        {"dtype", type == DType::byte
                      ? "U8"
                      : std::ranges::find(type_names, type, [](auto entry) { return entry.first; })->second},
        {"shape", parameter.shape},
        {"data_offsets", {offsets_.back(), end}}};
  }
  for (const RawTensor& tensor : raw_) {
    offsets_.push_back(std::exchange(end, end + tensor.bytes));
    header[tensor.name] = {
        {"dtype", tensor.type_name}, {"shape", tensor.shape}, {"data_offsets", {offsets_.back(), end}}};
  }
  header_ = json_text(header);
  header_.resize(round_up(std::ssize(header_), 8), ' ');
  for (int64_t& offset : offsets_) offset += 8 + std::ssize(header_);
}

const File& SafetensorsWriter::file() {
  if (file_) return *file_;
  const File& created = file_.emplace(File::create(path_));
  const int64_t header_bytes = std::ssize(header_);
  write_bytes(created, 0, std::as_bytes(std::span(&header_bytes, 1)));
  write_bytes(created, 8, std::as_bytes(std::span(header_)));
  return created;
}

void SafetensorsWriter::write(int parameter, int64_t first, std::span<const float> values) {
  const DType type = types_.at(parameter);
  std::vector<std::byte> bytes;
  for (size_t done = 0; done < values.size(); done += elements_per_call) {
    const std::span<const float> part = values.subspan(done, std::min(elements_per_call, values.size() - done));
    bytes.resize(part.size() * size_of(type));
    narrow(bytes.data(), type, part);
    write(parameter, first + static_cast<int64_t>(done), Tensor::dense(bytes.data(), type, 1, std::ssize(part)));
  }
}

void SafetensorsWriter::write(int parameter, int64_t first, const Tensor& values) {
  expect(values.type == types_.at(parameter), "a safetensors file is given values of another type");
  write_bytes(file(), offsets_[parameter] + first * size_of(values.type),
              {values.data, static_cast<size_t>(values.bytes())});
  missing_elements_ -= values.elements();
  if (missing_elements_ == 0 && raw_.empty()) file().finish();
}

void SafetensorsWriter::write_bytes(const File& file, int64_t offset, std::span<const std::byte> bytes) {
  file.write_at(offset, bytes);
  if (!hash_) return;
  expect(std::exchange(hashed_bytes_, offset + std::ssize(bytes)) == offset, "a hashed file is written out of order");
  hash_->add({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

void SafetensorsWriter::finish() {
  expect(missing_elements_ == 0, "a safetensors file did not get each element once");
  std::vector<std::byte> part;
  for (size_t index = 0; index < raw_.size(); ++index) {
    for (int64_t done = 0; done < raw_[index].bytes; done += std::ssize(part)) {
      part.resize(std::min<int64_t>(raw_[index].bytes - done, 1 << 20));
      raw_[index].read(done, part);
      write_bytes(file(), offsets_[types_.size() + index] + done, part);
    }
  }
  if (!file_ || !raw_.empty()) file().finish();
}

}  // namespace shardwise
