// Copies between types, and the lookups of embeddings.
#include "runtime/cuda/kernels/column_sums.cuh"

namespace shardwise::cuda {
namespace {

// A `from` with a stride of 0 repeats its one row.
template <class To, class From>
__global__ void convert_kernel(Matrix<To> to, Matrix<From> from, bool accumulate) {
  const Place place(to);
  if (!place.inside) return;
  Pack pack = from.load(place);
  if (accumulate) pack += to.load(place);
  to.store(place, pack);
}

void launch_convert(const Queue& queue, const Tensor& to, const Tensor& from, bool accumulate) {
  with_type(to.type, [&]<class To>(To) {
    with_type(from.type, [&]<class From>(From) {
      launch(queue, "convert", convert_kernel<To, From>, pack_grid(to), to, from, accumulate);
    });
  });
}

using TurnedSquare = float[warp_size][warp_size + 1];

template <class Element>
__global__ void transpose_kernel(Matrix<Element> to, Matrix<Element> from, bool accumulate) {
  TurnedSquare& square = shared_memory<TurnedSquare>();
  const int64_t across = (from.columns - 1) / warp_size + 1;
  const int64_t row = blockIdx.x / across * warp_size;
  const int64_t column = blockIdx.x % across * warp_size;
  for (unsigned r = threadIdx.y; r < warp_size; r += blockDim.y) {
    if (row + r < from.rows && column + threadIdx.x < from.columns)
      square[r][threadIdx.x] = widened(from(row + r, column + threadIdx.x));
  }
  __syncthreads();
  for (unsigned c = threadIdx.y; c < warp_size; c += blockDim.y) {
    if (column + c >= to.rows || row + threadIdx.x >= to.columns) continue;
    Element& place = to(column + c, row + threadIdx.x);
    assign(place, accumulate ? widened(place) + square[threadIdx.x][c] : square[threadIdx.x][c]);
  }
}

struct Numbers {
  static constexpr int most = 960;  // kernel arguments are limited to 4 KiB
  int32_t values[most];
};

__global__ void write_numbers_kernel(int32_t* to, const __grid_constant__ Numbers numbers) {
  to[threadIdx.x] = numbers.values[threadIdx.x];
}

// The data were checked on the host, so a wrong id means that memory is damaged.
__device__ int32_t table_row(const Matrix<int32_t>& ids, int64_t token, int64_t rows) {
  const int32_t id = ids(token);
  if (id < 0 || id >= rows) __trap();
  return id;
}

template <class Element>
__global__ void embed_kernel(Matrix<Element> out, Matrix<Element> table, Matrix<int32_t> ids, bool accumulate) {
  const Place place(out);
  if (!place.inside) return;
  Pack entry = table.load(table_row(ids, place.row, table.rows), place.column);
  if (accumulate) entry += out.load(place);
  out.store(place, entry);
}

// A warp takes one token and a band of columns. If the token is the first with its id, it adds all that have the id,
// in their order; otherwise it leaves.
template <class Element>
__global__ void embed_backward_kernel(Matrix<float> table_gradient, Matrix<int32_t> ids, Matrix<Element> out_gradient,
                                      int32_t skipped) {
  const int64_t token = warp_row();
  if (token >= ids.rows) return;
  const int32_t id = table_row(ids, token, table_gradient.rows);
  if (id == skipped) return;
  const int64_t column = (static_cast<int64_t>(blockIdx.y) * warp_size + threadIdx.x) * pack_size;
  const bool has_columns = column < out_gradient.columns;
  Pack sum{};
  for (int64_t first = 0; first < ids.rows; first += warp_size) {
    const int64_t other = first + threadIdx.x;
    for (unsigned same = __ballot_sync(whole_warp, other < ids.rows && ids(other) == id); same != 0; same &= same - 1) {
      const int64_t match = first + __ffs(static_cast<int>(same)) - 1;
      if (match < token) return;
      if (!has_columns) continue;
      if (match == token) sum = table_gradient.load(id, column);
      sum += out_gradient.load(match, column);
    }
  }
  if (has_columns) table_gradient.store(id, column, sum);
}

// That warp would add thousands of tokens one after the other where a table has only a few rows, as BERT's token types
// have. Those go two rows at a time, as sums down the columns.
constexpr int64_t tiny_table_rows = 4;

template <class Element>
struct TinyTableTerms {
  __device__ void operator()(int64_t token, int64_t column, Pack (&results)[2]) const {
    const int32_t id = table_row(ids, token, table_rows);
    const Pack term = out_gradient.load(token, column);
    each<2>([&](int s) { each([&](int i) { results[s][i] = id == first_id + s ? term[i] : 0; }); });
  }

  Matrix<int32_t> ids;
  Matrix<Element> out_gradient;
  int64_t table_rows, first_id;
};

void embed_backward_to_tiny_table(const Queue& queue, const Tensor& table_gradient, const Tensor& ids,
                                  const Tensor& out_gradient, int32_t skipped) {
  const auto row = [&](int64_t id) {
    return id < table_gradient.rows && id != skipped ? table_gradient.row<float>(id) : nullptr;
  };
  with_type(out_gradient.type, [&]<class Element>(Element) {
    for (int64_t id = 0; id < table_gradient.rows; id += 2) {
      add_down_columns<2>(queue, "embed backward", {row(id), row(id + 1)}, out_gradient,
                          TinyTableTerms<Element>{ids, out_gradient, table_gradient.rows, id});
    }
  });
}

}  // namespace

void fill(const Queue& queue, const Tensor& tensor, uint8_t byte) {
  if (tensor.elements() == 0) return;
  const int64_t size = size_of(tensor.type);
  check(tensor.stride == tensor.columns ? cudaMemsetAsync(tensor.data, byte, tensor.bytes(), queue.stream)
                                        : cudaMemset2DAsync(tensor.data, tensor.stride * size, byte,
                                                            tensor.columns * size, tensor.rows, queue.stream),
        "filling memory");
}

void convert(const Queue& queue, const Tensor& to, const Tensor& from) {
  launch_convert(queue, to, from, /*accumulate=*/false);
}

void transpose(const Queue& queue, const Tensor& to, const Tensor& from, bool accumulate) {
  const Grid grid{block_count(divide_up(from.rows, warp_size) * divide_up(from.columns, warp_size)),
                  {warp_size, rows_per_block},
                  sizeof(TurnedSquare)};
  with_type(from.type, [&]<class Element>(Element) {
    launch(queue, "transpose", transpose_kernel<Element>, grid, to, from, accumulate);
  });
}

void spread_bias(const Queue& queue, const Tensor& out, const Tensor& bias, bool accumulate) {
  launch_convert(queue, out, {bias.data, bias.type, out.rows, out.columns, /*stride=*/0}, accumulate);
}

void write_numbers(const Queue& queue, int32_t* to, std::span<const int32_t> numbers) {
  for (size_t first = 0; first < numbers.size(); first += Numbers::most) {
    const size_t count = std::min<size_t>(Numbers::most, numbers.size() - first);
    Numbers part{};
    std::ranges::copy(numbers.subspan(first, count), part.values);
    launch(queue, "write numbers", write_numbers_kernel, {1, static_cast<unsigned>(count)}, to + first, part);
  }
}

const int32_t* take_numbers(Queue& queue, std::span<const int32_t> numbers) {
  auto* place = queue.take(DType::int32, 1, std::ssize(numbers)).row<int32_t>();
  write_numbers(queue, place, numbers);
  return place;
}

void embed(const Queue& queue, const Tensor& out, const Tensor& table, const Tensor& ids, bool accumulate) {
  with_type(out.type, [&]<class Element>(Element) {
    launch(queue, "embed", embed_kernel<Element>, pack_grid(out), out, table, ids, accumulate);
  });
}

void embed_backward(const Queue& queue, const Tensor& table_gradient, const Tensor& ids, const Tensor& out_gradient,
                    int32_t skipped) {
  if (table_gradient.rows <= tiny_table_rows)
    return embed_backward_to_tiny_table(queue, table_gradient, ids, out_gradient, skipped);
  // Each token looks at all others of its launch, so long micro-batches go in runs.
  constexpr int64_t run = 4096;
  for (int64_t first = 0; first < out_gradient.rows; first += run) {
    const int64_t count = std::min(run, out_gradient.rows - first);
    Grid grid = warp_grid(count);
    grid.blocks.y = block_count(divide_up(out_gradient.columns, warp_size * pack_size));
    with_type(out_gradient.type, [&]<class Element>(Element) {
      launch(queue, "embed backward", embed_backward_kernel<Element>, grid, table_gradient, ids.row_range(first, count),
             out_gradient.row_range(first, count), skipped);
    });
  }
}

}  // namespace shardwise::cuda
