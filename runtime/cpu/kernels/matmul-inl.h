// Matrix multiplications, cut into tiles for one thread each. Bias and residual are added while the sums are in the
// cache. The activation is a pass of its own: on a CPU it is too small a part of a step to gain from fusing.
//
// bf16 goes through oneDNN where the CPU has bf16 instructions, on tiles that depend on the shape alone, since oneDNN's
// bits depend on the tile. The bits of our own fp32 kernel do not, so its tiles follow the number of threads.
#if defined(SHARDWISE_KERNELS_MATMUL_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_MATMUL_TOGGLE
#undef SHARDWISE_KERNELS_MATMUL_TOGGLE
#else
#define SHARDWISE_KERNELS_MATMUL_TOGGLE
#endif

#include "runtime/cpu/kernels/packed_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

struct Tiling {
  int64_t tiles(const Tensor& out) const { return divide_up(out.rows, rows) * divide_up(out.columns, columns); }

  int64_t rows;
  int64_t columns;
};

constexpr Tiling largest_packed_tile{1024, 768};
constexpr Tiling largest_library_tile{512, 768};

// Each tile packs its right factor anew, so they are as few as keep all threads busy. Their borders change no bit.
inline Tiling packed_tiling(const Tensor& out, int64_t depth, int64_t threads) {
  constexpr int64_t least_multiply_adds = 1 << 18;  // that are worth waking a thread
  int64_t down = divide_up(out.rows, largest_packed_tile.rows);
  int64_t across = divide_up(out.columns, largest_packed_tile.columns);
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

inline void multiply_packed(Worker& worker, const Output& tile, const Factor& a, const Factor& b, bool accumulate) {
  const PackedScratch scratch(worker.memory);
  const Tensor sums = tile.sums_in(scratch.sums);
  // Sums that are finished at once can all use the same place, which stays in the L1 cache.
  const bool passing = sums.data != tile.out.data && PackedProduct::part_of(b.rows()) >= b.rows();
  const auto sums_at = [&](int64_t row, int64_t rows, int64_t column, int64_t columns) {
    return passing ? sums.reshaped(rows, columns) : sums.row_range(row, rows).column_range(column, columns);
  };
  scratch.product.multiply(a, b, accumulate, sums_at,
                           [&](auto... part) { tile.part(part...).finish(sums_at(part...)); });
}

inline void multiply_in_library(Worker& worker, const Output& tile, const Factor& a, const Factor& b, bool accumulate) {
  const LibraryScratch scratch(worker.memory);
  const Tensor sums = tile.sums_in(scratch.sums);
  worker.gemm.multiply(sums, a, b, accumulate, scratch.gemm);
  tile.finish(sums);
}

inline void matmul(Workers& workers, const Tensor& out, const Factor& a, const Factor& b,
                   const MatmulOptions& product) {
  check_matmul(out, a.stored, b.stored, product);
  if (out.elements() == 0) return;
  const bool accumulate = starts_from_output(out, product);
  const Output output = output_of(out, product);
  const bool in_library = Gemm::takes(a.stored.type);
  const auto multiply_tile = in_library ? multiply_in_library : multiply_packed;
  const Tiling tiling = in_library ? library_tiling(out) : packed_tiling(out, b.rows(), workers.threads());
  const int64_t down = divide_up(out.rows, tiling.rows);
  workers.for_each_with_workspace(workers.workspace(), tiling.tiles(out), [&](int64_t tile, Worker& worker) {
    const int64_t row = tile % down * tiling.rows;
    const int64_t column = tile / down * tiling.columns;
    const int64_t rows = std::min(tiling.rows, out.rows - row);
    const int64_t columns = std::min(tiling.columns, out.columns - column);
    multiply_tile(worker, output.part(row, rows, column, columns), a.row_range(row, rows),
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
