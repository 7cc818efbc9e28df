// The square tiles in which attention multiplies: how large they are, how a head's operands get into them, and their
// three kinds of product in each arithmetic.
#if defined(SHARDWISE_KERNELS_ATTENTION_TILES_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_ATTENTION_TILES_TOGGLE
#undef SHARDWISE_KERNELS_ATTENTION_TILES_TOGGLE
#else
#define SHARDWISE_KERNELS_ATTENTION_TILES_TOGGLE
#endif

#include <optional>

#include "runtime/cpu/kernels/attention/attention_softmax-inl.h"
#include "runtime/cpu/kernels/pairs/pair_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// Tiles of a head's keys, values, queries or output gradients, in the forms that the products read.
struct TileOperand {
  // A square is made of dot products between the tokens of two operands. It then weights the tokens of a third.
  enum Uses : uint8_t { dotted = 1, weighted = 2, both = 3 };

  Side side;           // in a dot product: keys and values are on the left
  Tensor plain{};      // [tokens, width]. With pairs it is one tile, through which all pass
  Tensor turned{};     // in fp32, the transpose of a right operand
  Tensor by_token{};   // with pairs, a row for each tile: for dot products
  Tensor by_column{};  // the same, to be weighted
};

class AttentionTiles {
 public:
  AttentionTiles(Carver& its_memory, Arithmetic arithmetic, int64_t length, int64_t head_size)
      : type(arithmetic == Arithmetic::library ? DType::bf16 : DType::fp32),
        side(side_for(arithmetic, length)),
        count(divide_up(length, side)),
        width(round_up(head_size, 2 * lanes)),
        memory_(its_memory) {
    if (arithmetic == Arithmetic::library) {
      scratch_ = memory_.take(DType::byte, 1, Gemm::scratch_bytes);
    } else if (arithmetic != Arithmetic::fp32) {
      pairs_.emplace(arithmetic);
      scratch_ = memory_.take(DType::fp32, side, Pairs::floats_per_line(side));
    }
  }

  // Small tiles waste less on the diagonal, but a call of oneDNN needs a large one to pay. Few sizes, so that rows of
  // any length share its primitives.
  static int64_t side_for(Arithmetic arithmetic, int64_t length) {
    if (arithmetic == Arithmetic::fp32) return length > 256 ? 64 : 32;
    if (length > 256) return arithmetic == Arithmetic::library ? 128 : 64;
    return length > 32 ? 64 : 32;
  }

  // Into what a tile on a causal diagonal is cut.
  int64_t diagonal_band() const {
    if (pairs_) return Pairs::depth_multiple;
    return type == DType::fp32 ? 16 : side;
  }

  // Rows that lie a power of two apart would compete for the same few places in the cache.
  Tensor take(DType its_type, int64_t rows, int64_t columns) const {
    return memory_.take(its_type, rows, columns + 64 / size_of(its_type)).column_range(0, columns);
  }
  // Room for `sums` as a factor: their own, unless they must be rounded.
  Tensor take_rounded(const Tensor& sums) const {
    return type == DType::fp32 ? sums : take(type, sums.rows, sums.columns);
  }
  // Room for all tiles of keys or values, or for one of queries or their output's gradient.
  TileOperand take_operand(Side its_side, TileOperand::Uses uses) const {
    const int64_t tiles = its_side == Side::left ? count : 1;
    TileOperand operand{its_side, take(type, pairs_ ? side : tiles * side, width)};
    if (!pairs_ && type == DType::fp32 && its_side == Side::right) operand.turned = take(type, width, side);
    if (pairs_ && (uses & TileOperand::dotted) != 0)
      operand.by_token = memory_.take(DType::fp32, tiles, side * Pairs::floats_per_line(width));
    if (pairs_ && (uses & TileOperand::weighted) != 0)
      operand.by_column = memory_.take(DType::fp32, tiles, width * Pairs::floats_per_line(side));
    return operand;
  }

  // One of the `count` tiles of a tensor that spans the row.
  Tensor tile(const Tensor& whole, int64_t index) const { return whole.row_range(index * side, side); }
  // The rows of the tiles from `first` up to `end` that are tokens.
  Tensor tokens(const Tensor& whole, int64_t first, int64_t end) const {
    return whole.row_range(first * side, std::min(end * side, whole.rows) - first * side);
  }

  // Fills a tile, and pads it with zeros.
  void pack(const TileOperand& operand, int64_t index, const Tensor& source) const {
    const Tensor plain = tile(operand.plain, pairs_ ? 0 : index);
    const Tensor padding =
        source.columns < plain.columns ? plain : plain.row_range(source.rows, plain.rows - source.rows);
    for (int64_t row = 0; row < padding.rows; ++row) std::memset(padding.row(row), 0, plain.row_range(0, 1).bytes());
    fetch_block(plain.row_range(0, source.rows).column_range(0, source.columns), source);
    if (operand.turned) transpose_block(operand.turned, plain);
    if (!pairs_) return;
    if (operand.by_token) pairs_->pack(operand.by_token.row<float>(index), {plain}, operand.side, usual_stretch);
    if (operand.by_column) pairs_->pack_right(operand.by_column.row<float>(index), {plain});
  }

  // The three kinds of product, each a band at a time. `values` are those of the square, as [keys, queries], and `j`
  // is its tile of keys.
  void fill_square(Gemm& gemm, const Square& square, const Tensor& values, const TileOperand& by_key, int64_t j,
                   const TileOperand& by_query) const {
    for (int64_t first = 0; first < side; first += square.band) {
      const Tensor out = values.row_range(first, square.band).column_range(first, side - first);
      if (pairs_) {
        pairs_->multiply_in_cache(out, Pairs::at(by_key.by_token.row<float>(j), width).from_line(first),
                                  Pairs::at(by_query.by_token.row<float>(), width).from_line(first), false);
      } else {
        const Factor queries = by_query.turned ? Factor{by_query.turned} : Factor{by_query.plain, true};
        multiply(gemm, out, {tile(by_key.plain, j).row_range(first, square.band)},
                 queries.column_range(first, out.columns), false);
      }
    }
  }
  void sum_over_keys(Gemm& gemm, const Square& square, const Tensor& sums, const Tensor& values,
                     const TileOperand& by_key, int64_t j, bool accumulate) const {
    for (int64_t first = 0; first < side; first += square.band) {
      const Factor weights{values.row_range(0, square.keys_of(first)).column_range(first, square.band), true};
      sum_weighted(gemm, sums.row_range(first, square.band), weights, by_key, j, 0, accumulate);
    }
  }
  void sum_over_queries(Gemm& gemm, const Square& square, const Tensor& sums, const Tensor& values,
                        const TileOperand& by_query, bool accumulate) const {
    for (int64_t first = 0; first < side; first += square.band) {
      const Factor weights{values.row_range(first, square.band).column_range(first, side - first)};
      sum_weighted(gemm, sums.row_range(first, square.band), weights, by_query, 0, first, accumulate);
    }
  }

  const DType type;  // of plain tiles
  const int64_t side;
  const int64_t count;  // along a row
  const int64_t width;  // of a padded head

 private:
  // The weights are for the tokens of tile `index` from `first` on.
  void sum_weighted(Gemm& gemm, const Tensor& sums, const Factor& weights, const TileOperand& operand, int64_t index,
                    int64_t first, bool accumulate) const {
    const int64_t depth = weights.columns();
    if (!pairs_) return multiply(gemm, sums, weights, {tile(operand.plain, index).row_range(first, depth)}, accumulate);
    pairs_->multiply_in_cache(sums, pairs_->pack_left(scratch_.row<float>(), weights),
                              Pairs::at(operand.by_column.row<float>(index), side).depth_range(first, depth),
                              accumulate);
  }
  void multiply(Gemm& gemm, const Tensor& out, const Factor& a, const Factor& b, bool accumulate) const {
    if (type != DType::fp32) return gemm.multiply(out, a, b, accumulate, scratch_);
    (a.transposed ? multiply_in_cache<true> : multiply_in_cache<false>)(out, a.stored, b.stored, accumulate);
  }

  Carver& memory_;
  std::optional<PairKernels> pairs_;
  Tensor scratch_;  // oneDNN's, or for a square as pairs
};

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
