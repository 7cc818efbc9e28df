#include "runtime/check/kernel_harness.h"

#include <algorithm>
#include <cmath>

namespace shardwise {
namespace {

constexpr int64_t guard_bytes = 256;
constexpr uint8_t nan_byte = 0xff;

Tensor bytes_of(const Arena& arena) { return Tensor::dense(arena.memory.get(), DType::byte, 1, arena.bytes); }

struct Differences {
  void add(std::span<const double> values, std::span<const double> expected) {
    is_broken |= values.size() != expected.size();
    for (size_t i = 0; i < values.size() && !is_broken; ++i) {
      is_broken = std::isnan(values[i] - expected[i]);
      largest = std::max(largest, std::abs(values[i] - expected[i]));
      scale = std::max(scale, std::abs(expected[i]));
    }
  }
  double scaled() const {
    if (is_broken) return INFINITY;
    return largest == 0 ? 0 : largest / scale;
  }

  double largest = 0;
  double scale = 0;
  bool is_broken = false;
};

}  // namespace

double scaled_error(std::span<const double> values, std::span<const double> expected) {
  Differences differences;
  differences.add(values, expected);
  return differences.scaled();
}

KernelHarness::KernelHarness(Device& device, int64_t workspace_bytes)
    : device_(device), workspace_(device.allocate(Space::device, workspace_bytes)) {
  // A kernel that read its workspace before writing it would find NaN in a run.
  if (workspace_bytes > 0) upload(bytes_of(workspace_), nullptr);
}

void KernelHarness::run(const std::function<void(Kernels&)>& work, Stream stream) {
  try {
    device_.launch(stream, [&](Kernels& kernels) {
      if (stream == Stream::compute) kernels.use_workspace(bytes_of(workspace_));
      kernels.choose({});
      work(kernels);
    });
  } catch (const std::exception&) {
    // The kernels before the one that failed still use the harness's memory.
    try {
      device_.synchronize();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first failure is the cause
    }
    throw;
  }
  device_.synchronize();
}

Tensor KernelHarness::empty(DType type, int64_t rows, int64_t columns) {
  const int64_t bytes = rows * columns * size_of(type);
  const Arena& arena = arenas_.emplace_back(device_.allocate(Space::device, bytes + guard_bytes));
  upload(bytes_of(arena), nullptr);
  return Tensor::dense(arena.memory.get(), type, rows, columns);
}

Tensor KernelHarness::filled(DType type, int64_t rows, const std::vector<float>& values) {
  std::vector<std::byte> bytes(values.size() * size_of(type));
  narrow(bytes.data(), type, values);
  return raw(type, bytes).reshaped(rows, std::ssize(values) / rows);
}

Tensor KernelHarness::random(DType type, int64_t rows, int64_t columns, float deviation, float mean) {
  std::vector<float> values(rows * columns);
  std::normal_distribution<float> normal(mean, deviation);
  for (float& value : values) value = normal(random_);
  return filled(type, rows, values);
}

Tensor KernelHarness::positions(std::span<const int32_t> row_offsets) {
  std::vector<int32_t> places;
  for (size_t row = 1; row < row_offsets.size(); ++row) {
    for (int32_t place = 0; place < row_offsets[row] - row_offsets[row - 1]; ++place) places.push_back(place);
  }
  return raw(DType::int32, places);
}

Tensor KernelHarness::repeating(DType type, int64_t rows, int64_t columns) {
  const int64_t distinct = std::clamp<int64_t>((1 << 20) / columns, 7, 251);
  if (rows <= distinct) return random(type, rows, columns);
  std::vector<int32_t> ids(rows);
  for (int32_t& id : ids) id = static_cast<int32_t>(random_() % distinct);
  const Tensor table = random(type, distinct, columns);
  const Tensor on_device = raw(DType::int32, ids);
  const Tensor whole = empty(type, rows, columns);
  run([&](Kernels& kernels) { kernels.embed(whole, table, on_device, /*accumulate=*/false); });
  return whole;
}

double KernelHarness::error_between(const Tensor& found, const Tensor& expected) {
  const int64_t piece = std::max<int64_t>(1, (1 << 20) / found.columns);
  Differences differences;
  for (int64_t first = 0; first < found.rows; first += piece) {
    const int64_t count = std::min(piece, found.rows - first);
    differences.add(values(found.row_range(first, count)), values(expected.row_range(first, count)));
  }
  return differences.scaled();
}

std::vector<double> KernelHarness::values(const Tensor& dense) {
  std::vector<float> wide(dense.elements());
  widen(wide, download<std::byte>(dense).data(), dense.type);
  return {wide.begin(), wide.end()};
}

bool KernelHarness::guards_are_intact() {
  return std::ranges::all_of(arenas_, [&](const Arena& arena) {
    const Tensor guard = bytes_of(arena).column_range(arena.bytes - guard_bytes, guard_bytes);
    return std::ranges::count(download<uint8_t>(guard), nan_byte) == guard_bytes;
  });
}

// Without elements, it writes NaN.
void KernelHarness::upload(const Tensor& dense, const void* elements) {
  constexpr int64_t piece = 1 << 20;
  const Tensor bytes = Tensor::dense(dense.data, DType::byte, 1, dense.bytes());
  for (int64_t first = 0; first < bytes.columns; first += piece) {
    const Tensor to = bytes.column_range(first, std::min(piece, bytes.columns - first));
    const Tensor from = staging(to);
    if (elements == nullptr) {
      std::memset(from.data, nan_byte, from.bytes());
    } else {
      std::memcpy(from.data, static_cast<const std::byte*>(elements) + first, from.bytes());
    }
    run([&](Kernels& kernels) { kernels.copy(to, from); }, Stream::to_device);
  }
}

void KernelHarness::download(void* elements, const Tensor& dense) {
  if (dense.bytes() == 0) return;
  const Tensor to = staging(dense);
  run([&](Kernels& kernels) { kernels.copy(to, dense); }, Stream::to_host);
  std::memcpy(elements, to.data, to.bytes());
}

Tensor KernelHarness::staging(const Tensor& like) {
  if (staging_.bytes < like.bytes()) staging_ = device_.allocate(Space::host, like.bytes());
  return Tensor::dense(staging_.memory.get(), like.type, like.rows, like.columns);
}

std::vector<uint64_t> noise_keys(int64_t count) {
  std::vector<uint64_t> keys(count);
  std::ranges::generate(keys, std::mt19937_64(3));
  return keys;
}

}  // namespace shardwise
