// How a micro-batch's attention is divided into calls of cuDNN, and the workspace that those take. It needs no CUDA, so
// a run can be planned anywhere.
//
// cuDNN's deterministic backward pass keeps a T x T matrix for each row and head of a call. So a call takes only as
// many rows as the workspace holds, and a long row goes a few key heads at a time. cuDNN also compiles a kernel for
// each shape, in about a second, so the rows and the lengths of a call are padded to one of a few sizes.
#pragma once

#include <algorithm>
#include <bit>
#include <compare>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "runtime/kernels.h"

namespace shardwise::cuda {

// All that a compiled graph depends on.
struct CudnnShape {
  auto operator<=>(const CudnnShape&) const = default;

  int64_t heads() const { return key_heads * group; }
  // The most that cuDNN itself asks for: the matrix in 16 bits, and the sums of each query head's gradients.
  int64_t library_bytes() const {
    const int64_t of_query = backward ? 2 * length + 8 * round_up(head_size, 64) + 16 : 0;
    return rows * (heads() * length * of_query + 1024) + (64 << 10);
  }
  // With the statistics, and the rows' offsets and lengths.
  int64_t bytes() const {
    return library_bytes() + rows * (heads() * length * size_of(DType::fp32) + 24) + 8 * alignment_bytes;
  }

  int64_t rows = 1;    // padded with empty ones
  int64_t length = 1;  // that no row exceeds
  int64_t key_heads = 1;
  int64_t group = 1;
  int64_t head_size = 0;
  bool backward = true;
  DType type = DType::bf16;
  int64_t qkv_stride = 0;  // from token to token, as in the gradient
  int64_t out_stride = 0;
  int64_t window = 0;
  bool causal = true;
};

// 128, 256, 384, 512, 768, 1024, 1536, and so on.
inline int64_t padded_length(int64_t length) {
  return round_up(length,
                  std::max<int64_t>(128, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(length)) / 2)));
}
inline int64_t padded_rows(int64_t rows) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows))); }

// Enough for a whole micro-batch in one call, if that is under 1 GiB, and in any case for one key head of one row.
inline int64_t cudnn_workspace_bytes(const KernelNeeds& needs) {
  const int64_t longest = std::max<int64_t>(1, needs.longest_row);
  const CudnnShape least{.length = padded_length(longest), .group = needs.group, .head_size = needs.head_size};
  CudnnShape whole = least;
  whole.rows = padded_rows(divide_up(needs.tokens, longest));
  whole.key_heads = divide_up(needs.heads, needs.group);
  return std::max(least.bytes(), std::min<int64_t>(whole.bytes(), 1 << 30));
}

// Consecutive rows. With fewer key heads in its shape than the attention has, it is made for one share of them after
// another.
struct CudnnCall {
  CudnnShape shape;
  std::span<const int32_t> row_offsets;
};

// `whole` is the shape of all key heads, without rows and a length.
inline std::vector<CudnnCall> divide_into_calls(const CudnnShape& whole, std::span<const int32_t> offsets,
                                                int64_t workspace_bytes) {
  std::vector<CudnnCall> calls;
  for (size_t row = 0; row + 1 < offsets.size(); ++row) {
    if (offsets[row + 1] == offsets[row] && calls.empty()) continue;
    const int64_t length = padded_length(offsets[row + 1] - offsets[row]);
    if (!calls.empty()) {
      CudnnCall joined{calls.back().shape, {calls.back().row_offsets.data(), &offsets[row + 1] + 1}};
      joined.shape.rows = padded_rows(std::ssize(joined.row_offsets) - 1);
      joined.shape.length = std::max(joined.shape.length, length);
      const bool fits = joined.shape.key_heads == whole.key_heads && joined.shape.bytes() <= workspace_bytes;
      if (fits) calls.back() = joined;
      if (fits || length == 0) continue;
    }
    CudnnShape alone = whole;
    alone.rows = 1;
    alone.length = length;
    while (alone.bytes() > workspace_bytes || whole.key_heads % alone.key_heads != 0) {
      if (--alone.key_heads == 0) throw std::length_error("a row is longer than cuDNN's workspace was planned for");
    }
    calls.push_back({alone, offsets.subspan(row, 2)});
  }
  return calls;
}

}  // namespace shardwise::cuda
