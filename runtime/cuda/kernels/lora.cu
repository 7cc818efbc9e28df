// LoRA's three matrix multiplications that have a dropout, with the mask made on the way. Each passes once over a wide
// matrix with a row for each token, and is bound by that. So fragments are loaded straight from device memory, 128 bits
// at a time, and their columns are taken in whatever order that gives.
#include "runtime/cuda/kernels/flash/tiles.cuh"

namespace shardwise::cuda {
namespace {

constexpr int narrow_warps = 8;
constexpr int narrow_threads = narrow_warps * warp_size;
constexpr int widest_narrow = 64;

// A pack of a 16-bit matrix, as it lies there. Outside the matrix it is zeros.
struct RawPack {
  RawPack() = default;
  template <class Element>
  __device__ RawPack(const Matrix<Element>& matrix, int64_t row, int64_t column) {
    if (row >= matrix.rows || column >= matrix.columns) return;
    const uint4 all = *reinterpret_cast<const uint4*>(&matrix(row, column));
    words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
  }

  // It leaves the kept elements as they are, and the kernel scales its result instead.
  __device__ void drop(const Noise& noise, uint64_t key, int64_t column) {
    each([&](int i) { words[i / 2] &= noise.keeps(key, column + i) ? UINT32_MAX : 0xffff0000 >> 16 * (i % 2); });
  }

  uint32_t words[4] = {};
};

// Element `half` of each of two words, as a pair.
__device__ uint32_t zipped(uint32_t first, uint32_t second, int half) {
  return half == 0 ? (first & 0xffff) | second << 16 : first >> 16 | (second & 0xffff0000);
}

// 16 x 64 of a right factor that is stored [depth, columns]. A lane holds one pack of each of four rows, and element n
// of the pack is its column of mma tile n. Its sums are then those of two whole packs: see packed_column().
struct RightPacks {
  __device__ static int row(int index) { return lane_column() + index % 2 + 8 * (index / 2); }
  __device__ static int column() { return pack_size * (lane() / 8 + 4 * (lane() / 4 % 2)); }
  // Where the sum that a Fragments has at (n, e) belongs, less n.
  __device__ static int packed_column(int e) { return pack_size * (lane() % 4 + 4 * (e % 2)); }

  RightPacks() = default;
  template <class Element>
  __device__ RightPacks(const Matrix<Element>& matrix, int64_t first_row, int64_t first_column) {
    each<4>([&](int i) { rows[i] = {matrix, first_row + row(i), first_column + column()}; });
  }

  template <class Element>
  __device__ void multiply_into(float (&sums)[pack_size][4], const uint32_t (&left)[4]) const {
    each([&](int n) {
      multiply_fragments<Element>(sums[n], left, zipped(rows[0].words[n / 2], rows[1].words[n / 2], n % 2),
                                  zipped(rows[2].words[n / 2], rows[3].words[n / 2], n % 2));
    });
  }

  RawPack rows[4];
};

using WarpTiles = float[narrow_warps][16][warp_size];

// Adds up four mma tiles over the block's warps, in their order. tile(i) is one of this warp's, and some thread with
// the same lane gets each sum, as store(i, e, sum).
template <class Tile, class Store>
__device__ __forceinline__ void sum_over_warps(const Tile& tile, const Store& store) {
  WarpTiles& shared = shared_memory<WarpTiles>();
  each<16>([&](int i) { shared[warp()][i][lane()] = tile(i / 4)[i % 4]; });
  __syncthreads();
  for (int i = warp(); i < 16; i += narrow_warps) {
    float sum = 0;
    each<narrow_warps>([&](int other) { sum += shared[other][i][lane()]; });
    store(i / 4, i % 4, sum);
  }
  __syncthreads();
}

// narrow = scale x dropout(x) A'. A block takes 32 tokens, and its warps share the depth.
template <class Element>
__global__ void __launch_bounds__(narrow_threads, 1)
    lora_down_kernel(Matrix<Element> narrow, Matrix<Element> x, Matrix<Element> down, Noise noise, float scale) {
  if (!has_tensor_cores<Element>) __trap();
  constexpr int bands = 4;
  constexpr int step = 4 * pack_size;
  const int64_t first_token = int64_t{blockIdx.x} * 8 * bands;
  uint64_t keys[bands];
  each<bands>([&](int band) {
    const int64_t token = first_token + lane_row(band);
    keys[band] = token < x.rows ? noise.key(token) : 0;
  });
  RawPack next[bands];
  const auto fetch = [&](int64_t column) {
    each<bands>([&](int band) { next[band] = {x, first_token + lane_row(band), column}; });
  };

  Fragments<8 * bands, widest_narrow> sums;
  const int own = pack_size * (lane() % 4);
  fetch(warp() * step + own);
  for (int64_t first = warp() * step; first < x.columns; first += narrow_warps * step) {
    RawPack left[bands];
    each<bands>([&](int band) { left[band] = next[band]; });
    fetch(first + narrow_warps * step + own);
    each<bands>([&](int band) { left[band].drop(noise, keys[band], first + own); });
    each<widest_narrow / 8>([&](int n) {
      if (8 * n >= down.rows) return;
      const RawPack right(down, lane_row(n), first + own);
      each<bands>([&](int i) {
        const int m = i / 2;
        const int k = 2 * (i % 2);
        const uint32_t(&top)[4] = left[2 * m].words;
        const uint32_t(&bottom)[4] = left[2 * m + 1].words;
        multiply_fragments<Element>(sums.values[m][n], {top[k], bottom[k], top[k + 1], bottom[k + 1]}, right.words[k],
                                    right.words[k + 1]);
      });
    });
  }
  each<widest_narrow / 16>([&](int pair) {
    if (16 * pair >= down.rows) return;
    sum_over_warps([&](int i) { return sums.values[i / 2][2 * pair + i % 2]; },
                   [&](int i, int e, float sum) {
                     const int64_t token = first_token + lane_row(i / 2 * 2 + e / 2);
                     const int column = 8 * (2 * pair + i % 2) + lane_column() + e % 2;
                     if (token < x.rows && column < narrow.columns) assign(narrow(token, column), sum * scale);
                   });
  });
}

constexpr int gradient_ranks = 32;

// A's gradient, scale x dnarrow' dropout(x), over a `run` of tokens for each row of `partials`. A block takes 64 of x's
// columns and 32 of dnarrow's, and its warps share the run. An mma tile's rows g and g + 8 are two neighbouring columns
// of dnarrow, so that those load as one word.
template <class Element>
__global__ void __launch_bounds__(narrow_threads, 1)
    lora_down_gradient_kernel(Matrix<float> partials, Matrix<Element> narrow_gradient, Matrix<Element> x, Noise noise,
                              float scale, int64_t run) {
  if (!has_tensor_cores<Element>) __trap();
  const int64_t first_column = int64_t{blockIdx.x} * 8 * pack_size;
  const auto rank_of = [&](int m) { return static_cast<int>(blockIdx.z) * gradient_ranks + 16 * m + 2 * (lane() / 4); };
  const auto has_tile = [&](int m) { return blockIdx.z * gradient_ranks + 16 * m < narrow_gradient.columns; };
  x.rows = std::min(x.rows, (blockIdx.y + 1) * run);

  Fragments<gradient_ranks, 8 * pack_size> sums;
  RightPacks next(x, blockIdx.y * run + 16 * warp(), first_column);
  for (int64_t first = blockIdx.y * run + 16 * warp(); first < x.rows; first += 16 * narrow_warps) {
    RightPacks right = next;
    next = {x, first + 16 * narrow_warps, first_column};
    uint32_t pairs[gradient_ranks / 16][4] = {};
    each<4>([&](int i) {
      const int64_t token = first + RightPacks::row(i);
      if (token >= x.rows) return;
      each<gradient_ranks / 16>([&](int m) {
        if (rank_of(m) < narrow_gradient.columns)
          pairs[m][i] = *reinterpret_cast<const uint32_t*>(&narrow_gradient(token, rank_of(m)));
      });
      right.rows[i].drop(noise, noise.key(token), first_column + RightPacks::column());
    });
    each<gradient_ranks / 16>([&](int m) {
      if (!has_tile(m)) return;
      uint32_t left[4];
      each<4>([&](int e) { left[e] = zipped(pairs[m][e / 2 * 2], pairs[m][e / 2 * 2 + 1], e % 2); });
      right.multiply_into<Element>(sums.values[m], left);
    });
  }
  each<gradient_ranks / 8>([&](int part) {
    const int m = part / 2;
    if (!has_tile(m)) return;
    sum_over_warps([&](int i) { return sums.values[m][4 * (part % 2) + i]; },
                   [&](int i, int e, float sum) {
                     const int64_t rank = rank_of(m) + e / 2;
                     const int64_t column = first_column + RightPacks::packed_column(e) + 4 * (part % 2) + i;
                     if (rank < narrow_gradient.columns && column < x.columns)
                       partials(blockIdx.y, rank * x.columns + column) = sum * scale;
                   });
  });
}

// dx = residual + scale x dropout(dnarrow A). A warp takes 16 tokens and 64 columns.
template <class Element>
__global__ void __launch_bounds__(narrow_threads)
    lora_input_gradient_kernel(Matrix<Element> dx, Matrix<Element> narrow_gradient, Matrix<Element> down,
                               Matrix<Element> residual, Noise noise, float scale) {
  if (!has_tensor_cores<Element>) __trap();
  const int64_t first_token = (int64_t{blockIdx.x} * narrow_warps + warp()) * 16;
  const int64_t first_column = int64_t{blockIdx.y} * 8 * pack_size;
  if (first_token >= dx.rows) return;
  const Window<Element> tokens{&narrow_gradient(first_token), static_cast<int>(narrow_gradient.stride),
                               static_cast<int>(dx.rows - first_token), static_cast<int>(down.rows)};
  float sums[pack_size][4] = {};
  for (int rank = 0; rank < down.rows; rank += 16) {
    uint32_t left[4];
    each<4>([&](int e) { left[e] = tokens.load_pair(e % 2, rank / 8 + e / 2); });
    RightPacks(down, rank, first_column).multiply_into<Element>(sums, left);
  }
  each<4>([&](int e) {
    const int64_t token = first_token + lane_row(e / 2);
    const int64_t column = first_column + RightPacks::packed_column(e);
    if (token >= dx.rows || column >= dx.columns) return;
    const uint64_t key = noise.key(token);
    Pack result = residual ? residual.load(token, column) : Pack{};
    each([&](int n) { result[n] += noise.keeps(key, column + n) ? sums[n][e] * scale : 0; });
    dx.store(token, column, result);
  });
}

bool has_whole_packs(const Tensor& tensor) {
  return tensor.columns % pack_size == 0 && tensor.stride <= INT32_MAX && has_aligned_rows(tensor);
}

template <class Element>
bool try_down_gradient(const Queue& queue, const Tensor& out, const Tensor& narrow_gradient, const Tensor& x,
                       bool accumulate, const Noise& noise, float scale) {
  constexpr int64_t shortest_run = 512;
  const int64_t room = queue.scratch.bytes() / out.bytes();
  if (out.type != DType::fp32 || out.stride != out.columns || room == 0) return false;
  const int64_t run = std::max(shortest_run, round_up(divide_up(x.rows, std::min<int64_t>(room, 16)), 16));
  const Tensor partials = Tensor::dense(queue.scratch.data, DType::fp32, divide_up(x.rows, run), out.elements());
  launch(queue, "LoRA's gradient of A", lora_down_gradient_kernel<Element>,
         {{block_count(divide_up(x.columns, 8 * pack_size)), block_count(partials.rows),
           block_count(divide_up(out.rows, gradient_ranks))},
          narrow_threads,
          sizeof(WarpTiles)},
         partials, narrow_gradient, x, noise, scale, run);
  if (!accumulate) fill(queue, out, 0);
  add_partial_sums(queue, std::array{PartialSums{out.row<float>(), partials}});
  return true;
}

template <class Element>
bool try_product(const Queue& queue, const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product,
                 Dropped dropped, const Dropout& dropout) {
  const Noise noise(dropout);
  const float scale = product.scale * dropout.scale * noise.scale;
  if (dropped == Dropped::b) {
    return product.transpose_a && !product.transpose_b && !product.residual && out.rows <= widest_narrow &&
           try_down_gradient<Element>(queue, out, a, b, product.accumulate, noise, scale);
  }
  if (product.transpose_a || out.type != a.type) return false;
  if (dropped == Dropped::a) {
    if (!product.transpose_b || product.residual || out.columns > widest_narrow) return false;
    launch(queue, "LoRA's projection down", lora_down_kernel<Element>,
           {block_count(divide_up(out.rows, 32)), narrow_threads, sizeof(WarpTiles)}, out, a, b, noise, scale);
    return true;
  }
  const int64_t bands = divide_up(out.columns, 8 * pack_size);
  if (product.transpose_b || a.columns > widest_narrow || bands > UINT16_MAX) return false;
  launch(queue, "LoRA's input gradient", lora_input_gradient_kernel<Element>,
         {{block_count(divide_up(out.rows, 16 * narrow_warps)), block_count(bands)}, narrow_threads}, out, a, b,
         product.residual, noise, scale);
  return true;
}

}  // namespace

bool try_narrow_matmul(const Queue& queue, const Tensor& out, const Tensor& a, const Tensor& b,
                       const MatmulOptions& product, Dropped dropped, const Dropout& dropout) {
  if (dropout.probability == 0 || product.bias || out.elements() == 0 || !has_whole_packs(a) || !has_whole_packs(b))
    return false;
  if (a.type == DType::fp16) return try_product<Fp16>(queue, out, a, b, product, dropped, dropout);
  return a.type == DType::bf16 && queue.architecture >= 80 &&
         try_product<Bf16>(queue, out, a, b, product, dropped, dropout);
}

}  // namespace shardwise::cuda
