// Matrix products, cut into tiles that oneDNN multiplies on one thread each.
#if defined(SHARDWISE_KERNELS_MATMUL_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_MATMUL_TOGGLE
#undef SHARDWISE_KERNELS_MATMUL_TOGGLE
#else
#define SHARDWISE_KERNELS_MATMUL_TOGGLE
#endif

#include "runtime/cpu/kernels/copy-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// The largest tile, and the depth of the panels in which 16-bit factors are widened.
constexpr int64_t tile_rows = 512;
constexpr int64_t tile_columns = 768;
constexpr int64_t panel_depth = 512;

struct MatmulScratch {
  explicit MatmulScratch(Carver& memory)
      : sums(memory.take(DType::fp32, tile_rows, tile_columns)),
        a(memory.take(DType::fp32, tile_rows, panel_depth)),
        b(memory.take(DType::fp32, panel_depth, tile_columns)) {}

  Tensor sums;
  Tensor a;
  Tensor b;
};

struct Tiling {
  int64_t rows;
  int64_t columns;
};

// Large tiles repack their factors less often; they are halved only to give several threads work.
inline Tiling tiling_of(const Tensor& out) {
  constexpr int64_t wanted_tiles = 8;
  const auto tiles = [&](Tiling tiling) {
    return divide_up(out.rows, tiling.rows) * divide_up(out.columns, tiling.columns);
  };
  Tiling tiling{tile_rows, tile_columns};
  if (tiles(tiling) < wanted_tiles) tiling.rows /= 2;
  if (tiles(tiling) < wanted_tiles) tiling.columns /= 2;
  return tiling;
}

inline Factor widened(const Factor& factor, const Tensor& memory) {
  const Tensor wide = memory.reshaped(factor.stored.rows, factor.stored.columns);
  convert_block(wide, factor.stored);
  return {wide, factor.transposed};
}

// out = sums + bias, in out's type.
inline void finish_tile(const Tensor& out, const Tensor& sums, const Tensor& bias) {
  if (!bias) {
    if (out.data != sums.data) convert_block(out, sums);
    return;
  }
  with_type(out.type, [&]<class Out>(Out) {
    with_type(bias.type, [&]<class Bias>(Bias) {
      const Bias* offsets = bias.row<Bias>();
      for (int64_t row = 0; row < out.rows; ++row) {
        Out* to = out.row<Out>(row);
        const float* from = sums.row<float>(row);
        for_vectors(out.columns,
                    [=](int64_t i, int64_t n) { store(load(from + i, n) + load(offsets + i, n), to + i, n); });
      }
    });
  });
}

inline void multiply_tile(Worker& worker, const Tensor& out, const Factor& a, const Factor& b, bool accumulate,
                          const Tensor& bias) {
  const MatmulScratch scratch(worker.memory);
  const Tensor sums = out.type == DType::fp32 ? out : scratch.sums.reshaped(out.rows, out.columns);
  if (Gemm::factor_type(a.stored.type) == a.stored.type) {
    worker.multiply(sums, a, b, accumulate);
  } else {
    for (int64_t first = 0; first < a.columns(); first += panel_depth) {
      const int64_t depth = std::min(panel_depth, a.columns() - first);
      worker.multiply(sums, widened(a.column_range(first, depth), scratch.a),
                      widened(b.row_range(first, depth), scratch.b), accumulate || first > 0);
    }
  }
  finish_tile(out, sums, bias);
}

inline void matmul(Workers& workers, const Tensor& out, const Factor& a, const Factor& b, const Product& product) {
  expect(a.rows() == out.rows && b.columns() == out.columns && a.columns() == b.rows(), "a product's shapes differ");
  expect(a.stored.type == b.stored.type && (!product.accumulate || out.type == DType::fp32),
         "a product's types differ");
  const Tiling tiling = tiling_of(out);
  const int64_t down = divide_up(out.rows, tiling.rows);
  workers.for_each_with_workspace(down * divide_up(out.columns, tiling.columns), [&](int64_t tile, Worker& worker) {
    const int64_t row = tile % down * tiling.rows;
    const int64_t column = tile / down * tiling.columns;
    const int64_t rows = std::min(tiling.rows, out.rows - row);
    const int64_t columns = std::min(tiling.columns, out.columns - column);
    multiply_tile(worker, out.row_range(row, rows).column_range(column, columns), a.row_range(row, rows),
                  b.column_range(column, columns), product.accumulate,
                  product.bias ? product.bias.column_range(column, columns) : Tensor{});
  });
}

inline void add_column_sums(Workers& workers, const Tensor& sums, const Tensor& matrix) {
  with_type(matrix.type, [&]<class Element>(Element) {
    workers.for_column_bands(matrix, [&](int64_t first, int64_t count) {
      std::array<float, Workers::band> band{};
      for (int64_t row = 0; row < matrix.rows; ++row) add_row(band.data(), matrix.row<Element>(row) + first, count);
      add_row(sums.row<float>() + first, band.data(), count);
    });
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
