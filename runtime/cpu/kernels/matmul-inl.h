// Matrix multiplications, cut into tiles for one thread each. Bias and residual are added while the sums are in the
// cache. The activation is a pass of its own: on a CPU it is too small a part of a step to gain from fusing.
//
// On Intel's CPUs bf16 goes through oneDNN, on tiles that depend on the shape alone, since oneDNN's bits depend
// on the tile. The bits of our own kernels do not, so their tiles follow the number of threads.
#if defined(SHARDWISE_KERNELS_MATMUL_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_MATMUL_TOGGLE
#undef SHARDWISE_KERNELS_MATMUL_TOGGLE
#else
#define SHARDWISE_KERNELS_MATMUL_TOGGLE
#endif

#include "runtime/cpu/kernels/pairs/pair_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

struct Tiling {
  int64_t tiles(const Tensor& out) const { return divide_up(out.rows, rows) * divide_up(out.columns, columns); }

  int64_t rows;
  int64_t columns;
};

constexpr Tiling largest_packed_tile{1024, 768};
constexpr Tiling largest_pair_tile{1024, 576};  // whose sums need room of their own
constexpr Tiling largest_library_tile{512, 768};

// Each tile packs its right factor anew, so they are as few as keep all threads busy. Their borders change no bit.
inline Tiling packed_tiling(const Tensor& out, int64_t depth, int64_t threads, const Tiling& largest) {
  constexpr int64_t least_multiply_adds = 1 << 18;  // that are worth waking a thread
  int64_t down = divide_up(out.rows, largest.rows);
  int64_t across = divide_up(out.columns, largest.columns);
  while (true) {
    const Tiling tiling{round_up(divide_up(out.rows, down), patch_rows),
                        round_up(divide_up(out.columns, across), patch_columns)};
    const int64_t tiles = tiling.tiles(out);
    const bool balanced = tiles >= threads && round_up(tiles, threads) * 15 <= tiles * 16;
    const bool can_narrow = tiling.columns > patch_columns;
    const bool small = tiling.rows * std::min(tiling.columns, out.columns) * depth <= least_multiply_adds;
    if (balanced || small || tiles >= 4 * threads || (!can_narrow && tiling.rows == patch_rows)) return tiling;
    ++(can_narrow && tiling.columns >= tiling.rows ? across : down);
  }
}

// oneDNN's order of summation may follow a tile's shape, so these do not depend on the threads.
inline Tiling library_tiling(const Tensor& out) {
  constexpr int64_t wanted_tiles = 8;
  Tiling tiling = largest_library_tile;
  if (tiling.tiles(out) < wanted_tiles) tiling.rows /= 2;
  if (tiling.tiles(out) < wanted_tiles) tiling.columns /= 2;
  return tiling;
}

struct PackedScratch {
  explicit PackedScratch(Carver& memory)
      : product(memory, largest_packed_tile.rows),
        sums(memory.take(DType::fp32, largest_packed_tile.rows, largest_packed_tile.columns)) {}

  PackedProduct product;
  Tensor sums;  // of a 16-bit output
};

struct PairScratch {
  PairScratch(Carver& memory, Arithmetic arithmetic)
      : product(memory, largest_pair_tile.rows, arithmetic),
        sums(memory.take(DType::fp32, largest_pair_tile.rows, largest_pair_tile.columns)) {}

  PairProduct product;
  Tensor sums;
};

struct LibraryScratch {
  explicit LibraryScratch(Carver& memory)
      : gemm(memory.take(DType::byte, 1, Gemm::scratch_bytes)),
        sums(memory.take(DType::fp32, largest_library_tile.rows, largest_library_tile.columns)) {}

  Tensor gemm, sums;
};

// A product's output, with what is added to it.
struct Output {
  Output part(int64_t row, int64_t rows, int64_t column, int64_t columns) const {
    const auto cut = [&](const Tensor& whole) {
      return whole ? whole.row_range(row, rows).column_range(column, columns) : whole;
    };
    return {cut(out), bias ? bias.column_range(column, columns) : bias, cut(residual), scale};
  }
  Tensor sums_in(const Tensor& scratch) const {
    return out.type == DType::fp32 ? out : scratch.reshaped(out.rows, out.columns);
  }

  // out = scale x sums + bias + residual, rounded once.
  void finish(const Tensor& sums) const {
    if (!bias && !residual && scale == 1 && out.data == sums.data) return;
    with_type(out.type, [&]<class Out>(Out) {
      with_type(bias.type, [&]<class Bias>(Bias) {
        const Bias* offsets = bias.row<Bias>();
        for (int64_t row = 0; row < out.rows; ++row) {
          const float* from = sums.row<float>(row);
          const Out* added = residual ? residual.row<Out>(row) : nullptr;
          Out* to = out.row<Out>(row);
          for_vectors(out.columns, [=, factor = scale](int64_t i, int64_t n) {
            Vector sum = load(from + i, n) * splat(factor);
            if (offsets != nullptr) sum += load(offsets + i, n);
            store(added != nullptr ? sum + load(added + i, n) : sum, to + i, n);
          });
        }
      });
    });
  }

  Tensor out, bias, residual;
  float scale;
};

// An fp32 output holds the sums themselves, so they start from a residual that lies there.
inline bool starts_from_output(const Tensor& out, const MatmulOptions& product) {
  return product.accumulate || (out.type == DType::fp32 && product.residual.data == out.data);
}

inline Output output_of(const Tensor& out, const MatmulOptions& product) {
  return {out, product.bias, starts_from_output(out, product) ? Tensor{} : product.residual, product.scale};
}

inline Factor right_factor(const Tensor& b, const MatmulOptions& product) {
  return {b, product.transpose_b, product.b_in_nf4 ? b.data : nullptr};
}

// Pairs do not repay their packing where a matrix is as narrow as LoRA's. The rows of activations have no say, so that
// a token's result does not depend on how many others there are.
inline Arithmetic arithmetic_of_shape(Arithmetic arithmetic, const Factor& a, const Factor& b) {
  constexpr int64_t widest_narrow = 32;
  if (b.nf4 != nullptr) {
    expect(arithmetic != Arithmetic::fp32 && arithmetic != Arithmetic::library, "only pairs are packed from NF4");
    return arithmetic;
  }
  const int64_t least = std::min(b.columns(), a.transposed ? a.rows() : a.columns());
  return least <= widest_narrow && arithmetic != Arithmetic::library ? Arithmetic::fp32 : arithmetic;
}

// For our own kernels. Pairs are worth packing only once, so their tiles are as wide as the room for their sums allows.
inline Tiling largest_tile(Arithmetic arithmetic, const Tensor& out, int64_t depth) {
  if (arithmetic == Arithmetic::fp32) return largest_packed_tile;
  const bool keeps_sums = out.type != DType::fp32 && depth > PairProduct::most_depth;
  return keeps_sums ? largest_pair_tile : Tiling{largest_pair_tile.rows, round_up(out.columns, patch_columns)};
}

template <class Scratch>
void multiply_packed(const Scratch& scratch, const Output& tile, const Factor& a, const Factor& b, bool accumulate) {
  const Tensor sums = tile.sums_in(scratch.sums);
  // Sums that are finished at once can all use the same place, which stays in the L1 cache.
  const bool passing = sums.data != tile.out.data && scratch.product.part_of(b.rows()) >= b.rows();
  const auto sums_at = [&](int64_t row, int64_t rows, int64_t column, int64_t columns) {
    return passing ? sums.reshaped(rows, columns) : sums.row_range(row, rows).column_range(column, columns);
  };
  scratch.product.multiply(a, b, accumulate, sums_at,
                           [&](auto... part) { tile.part(part...).finish(sums_at(part...)); });
}

inline void multiply_tile(Worker worker, Arithmetic arithmetic, const Output& tile, const Factor& a, const Factor& b,
                          bool accumulate) {
  if (arithmetic == Arithmetic::fp32) return multiply_packed(PackedScratch(worker.memory), tile, a, b, accumulate);
  if (arithmetic != Arithmetic::library)
    return multiply_packed(PairScratch(worker.memory, arithmetic), tile, a, b, accumulate);
  const LibraryScratch scratch(worker.memory);
  const Tensor sums = tile.sums_in(scratch.sums);
  worker.gemm.multiply(sums, a, b, accumulate, scratch.gemm);
  tile.finish(sums);
}

inline void matmul(Workers& workers, Arithmetic usual, const Tensor& out, const Factor& a, const Factor& b,
                   const MatmulOptions& product) {
  check_matmul(out, a.stored, b.stored, product);
  if (out.elements() == 0) return;
  const bool accumulate = starts_from_output(out, product);
  const Output output = output_of(out, product);
  const Arithmetic arithmetic = arithmetic_of_shape(usual, a, b);
  const Tiling tiling = arithmetic == Arithmetic::library
                            ? library_tiling(out)
                            : packed_tiling(out, b.rows(), workers.threads(), largest_tile(arithmetic, out, b.rows()));
  const int64_t down = divide_up(out.rows, tiling.rows);
  workers.for_each_with_workspace(workers.workspace(), tiling.tiles(out), [&](int64_t tile, Worker& worker) {
    const int64_t row = tile % down * tiling.rows;
    const int64_t column = tile / down * tiling.columns;
    const int64_t rows = std::min(tiling.rows, out.rows - row);
    const int64_t columns = std::min(tiling.columns, out.columns - column);
    multiply_tile(worker, arithmetic, output.part(row, rows, column, columns), a.row_range(row, rows),
                  b.column_range(column, columns), accumulate);
  });
}

inline void add_column_sums(Workers& workers, const Tensor& sums, const Tensor& matrix) {
  with_type(matrix.type, [&]<class Element>(Element) {
    workers.for_column_bands(matrix, [&](int64_t first, int64_t count) {
      std::array<float, Workers::widest_band> band{};
      for (int64_t row = 0; row < matrix.rows; ++row) add_row(band.data(), matrix.row<Element>(row) + first, count);
      add_row(sums.row<float>() + first, band.data(), count);
    });
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
