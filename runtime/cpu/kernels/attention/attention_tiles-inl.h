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
  // `factor_type` is from type_for().
  AttentionTiles(Carver& its_memory, DType factor_type, int64_t length, int64_t head_size)
      : type(factor_type),
        side(side_for(factor_type, length)),
        count(divide_up(length, side)),
        width(round_up(head_size, 2 * lanes)),
        memory_(its_memory),
        gemm_scratch_(type == DType::fp32 ? Tensor{} : memory_.take(DType::byte, 1, Gemm::scratch_bytes)) {}

  // Tiles are in bf16 for oneDNN, and in fp32 for our own kernel.
  static DType type_for(DType stored) { return Gemm::takes(stored) ? stored : DType::fp32; }

  // Small tiles waste less on the diagonal, but a call of oneDNN needs a large one to pay. Few sizes, so that rows of
  // any length share its primitives.
  static int64_t side_for(DType type, int64_t length) {
    if (type == DType::fp32) return length > 256 ? 64 : 32;
    if (length > 256) return 128;
    return length > 32 ? 64 : 32;
  }

  // Into what a tile on a causal diagonal is cut.
  int64_t diagonal_band() const { return type == DType::fp32 ? 16 : side; }

  // Rows that lie a power of two apart would compete for the same few places in the cache.
  Tensor take(DType its_type, int64_t rows, int64_t columns) const {
    return memory_.take(its_type, rows, columns + 64 / size_of(its_type)).column_range(0, columns);
  }
  // Room for `sums` as a factor: their own, unless they must be rounded.
  Tensor take_rounded(const Tensor& sums) const {
    return type == DType::fp32 ? sums : take(type, sums.rows, sums.columns);
  }
  // Room for turned(plain), which only our own kernel needs as a copy.
  Tensor take_turned(const Tensor& plain) const {
    return type == DType::fp32 ? take(type, plain.columns, plain.rows) : Tensor{};
  }

  // One of the `count` tiles of an operand that spans the row.
  Tensor tile(const Tensor& operand, int64_t index) const { return operand.row_range(index * side, side); }
  // The rows of the tiles from `first` up to `end` that are tokens.
  Tensor tokens(const Tensor& operand, int64_t first, int64_t end) const {
    return operand.row_range(first * side, std::min(end * side, operand.rows) - first * side);
  }

  // Pads with zeros.
  static void pack(const Tensor& plain, const Tensor& source) {
    const Tensor padding =
        source.columns < plain.columns ? plain : plain.row_range(source.rows, plain.rows - source.rows);
    for (int64_t row = 0; row < padding.rows; ++row) std::memset(padding.row(row), 0, plain.row_range(0, 1).bytes());
    fetch_block(plain.row_range(0, source.rows).column_range(0, source.columns), source);
  }
  // Prepares the transpose of `plain` as a right factor.
  Factor turned(const Tensor& room, const Tensor& plain) const {
    if (type != DType::fp32) return {plain, true};
    transpose_block(room, plain);
    return {room};
  }

  // `b` is plain, or from turned().
  void multiply(Gemm& gemm, const Tensor& out, const Factor& a, const Factor& b, bool accumulate) const {
    if (type != DType::fp32) return gemm.multiply(out, a, b, accumulate, gemm_scratch_);
    (a.transposed ? multiply_in_cache<true> : multiply_in_cache<false>)(out, a.stored, b.stored, accumulate);
  }

  const DType type;
  const int64_t side;
  const int64_t count;  // along a row
  const int64_t width;  // of a padded head

 private:
  Carver& memory_;
  Tensor gemm_scratch_;
};

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
