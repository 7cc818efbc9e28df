// The square tiles in which attention multiplies: how large they are, and how a head's operands get into them.
#if defined(SHARDWISE_KERNELS_ATTENTION_TILES_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_ATTENTION_TILES_TOGGLE
#undef SHARDWISE_KERNELS_ATTENTION_TILES_TOGGLE
#else
#define SHARDWISE_KERNELS_ATTENTION_TILES_TOGGLE
#endif

#include "runtime/cpu/kernels/patch-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

class AttentionTiles {
 public:
  // `factor_type` is bf16 for oneDNN, and fp32 for our own kernel.
  AttentionTiles(Carver& its_memory, DType factor_type, int64_t length, int64_t head_size)
      : type(factor_type),
        side(side_for(factor_type, length)),
        count(divide_up(length, side)),
        width(round_up(head_size, patch_columns)),
        memory_(its_memory),
        gemm_scratch_(type == DType::fp32 ? Tensor{} : memory_.take(DType::byte, 1, Gemm::scratch_bytes)) {}

  // Rows that lie a power of two apart would compete for the same few places in the cache.
  Tensor take(DType its_type, int64_t rows, int64_t columns) const {
    return memory_.take(its_type, rows, columns + 64 / size_of(its_type)).column_range(0, columns);
  }
  // Room for `sums` as a factor: their own, unless they must be rounded.
  Tensor take_rounded(const Tensor& sums) const {
    return type == DType::fp32 ? sums : take(type, sums.rows, sums.columns);
  }
  // Room for so many tiles of an operand that is multiplied transposed. Our kernel needs them turned over.
  Tensor take_across(int64_t tiles) const {
    return type == DType::fp32 ? take(type, tiles * width, side) : take(type, tiles * side, width);
  }

  Tensor tile(const Tensor& operand, int64_t index) const { return operand.row_range(index * side, side); }
  // The part of a tile that has tokens.
  Tensor tokens(const Tensor& operand, int64_t index) const {
    return operand.row_range(index * side, std::min(side, operand.rows - index * side));
  }
  Factor across(const Tensor& operand, int64_t index) const {
    return type == DType::fp32 ? Factor{operand.row_range(index * width, width)} : Factor{tile(operand, index), true};
  }

  // Pads with zeros.
  static void pack(const Tensor& packed, const Tensor& source) {
    clear(source.columns < packed.columns ? packed : packed.row_range(source.rows, packed.rows - source.rows));
    fetch_block(packed.row_range(0, source.rows).column_range(0, source.columns), source);
  }
  static void pack(const Factor& across, const Tensor& source) {
    if (across.transposed) return pack(across.stored, source);
    if (source.elements() < across.stored.elements()) clear(across.stored);
    transpose_block(across.stored, source);
  }

  void multiply(Gemm& gemm, const Tensor& out, const Factor& a, const Factor& b, bool accumulate) const {
    if (type == DType::fp32) return multiply_in_cache(out, a, b.stored, accumulate);
    gemm.multiply(out, a, b, accumulate, gemm_scratch_);
  }

  const DType type;
  const int64_t side;
  const int64_t count;  // along a row
  const int64_t width;  // of a padded head

 private:
  // Small tiles waste less on the diagonal, but a call of oneDNN needs a large one to pay. Few sizes, so that rows of
  // any length share its primitives.
  static int64_t side_for(DType type, int64_t length) {
    if (length > 256) return type == DType::fp32 ? 64 : 128;
    return length > 32 ? 64 : 32;
  }
  static void clear(const Tensor& rows) {
    for (int64_t row = 0; row < rows.rows; ++row) std::memset(rows.row(row), 0, rows.columns * size_of(rows.type));
  }

  Carver& memory_;
  Tensor gemm_scratch_;
};

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
