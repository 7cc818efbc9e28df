#include "runtime/cpu/gemm.h"

#include <array>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>

#include "runtime/numerics/elements.h"

namespace shardwise {
namespace {

// Rows of unequal length bring new shapes for ever, and each primitive holds generated code.
constexpr size_t most_primitives = 256;

dnnl::memory::desc describe(const Factor& factor) {
  using Type = dnnl::memory::data_type;
  const int64_t stride = factor.stored.stride;
  return {{factor.rows(), factor.columns()},
          factor.stored.type == DType::bf16 ? Type::bf16 : Type::f32,
          factor.transposed ? dnnl::memory::dims{1, stride} : dnnl::memory::dims{stride, 1}};
}

dnnl::matmul::primitive_desc choose(const dnnl::engine& engine, const Tensor& out, const Factor& a, const Factor& b,
                                    bool accumulate, dnnl::scratchpad_mode mode) {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(mode);
  if (accumulate) {
    dnnl::post_ops sum;
    sum.append_sum(1);
    attributes.set_post_ops(sum);
  }
#if DNNL_VERSION_MAJOR >= 3
  return {engine, describe(a), describe(b), describe({out}), attributes};
#else
  return {dnnl::matmul::desc(describe(a), describe(b), describe({out})), attributes, engine};
#endif
}

// A primitive with its arguments, of which only the addresses change.
struct Prepared {
  dnnl::matmul primitive;
  std::unordered_map<int, dnnl::memory> arguments;
};

Prepared prepare(const dnnl::engine& engine, const Tensor& out, const Factor& a, const Factor& b, bool accumulate) {
  auto choice = choose(engine, out, a, b, accumulate, dnnl::scratchpad_mode::user);
  if (choice.scratchpad_desc().get_size() > Gemm::scratch_bytes) {
    choice = choose(engine, out, a, b, accumulate, dnnl::scratchpad_mode::library);
  }
  const auto unbound = [&](const dnnl::memory::desc& layout) { return dnnl::memory(layout, engine, DNNL_MEMORY_NONE); };
  Prepared prepared{dnnl::matmul(choice),
                    {{DNNL_ARG_SRC, unbound(choice.src_desc())},
                     {DNNL_ARG_WEIGHTS, unbound(choice.weights_desc())},
                     {DNNL_ARG_DST, unbound(choice.dst_desc())}}};
  if (choice.scratchpad_desc().get_size() > 0) {
    prepared.arguments.emplace(DNNL_ARG_SCRATCHPAD, unbound(choice.scratchpad_desc()));
  }
  return prepared;
}

// A contiguous vector is described in one way, however it is stored: oneDNN guesses layouts from strides.
Factor canonical(const Factor& factor) {
  if (factor.stored.rows > 1 && factor.stored.stride > 1) return factor;
  return {factor.stored.reshaped(factor.rows(), factor.columns()), false};
}

// One column of a wider matrix. oneDNN 3.7 ignores its stride, and silently returns a wrong result.
bool is_strided_vector(const Tensor& tensor) { return tensor.columns == 1 && tensor.rows > 1 && tensor.stride > 1; }

float element(const Factor& factor, int64_t row, int64_t column) {
  if (factor.transposed) std::swap(row, column);
  float value = 0;
  widen(std::span(&value, 1), factor.stored.column_range(column, 1).row(row), factor.stored.type);
  return value;
}

// Only for multiplications with such a vector, which are a thin edge of a larger one.
void multiply_plainly(const Tensor& out, const Factor& a, const Factor& b, bool accumulate) {
  for (int64_t row = 0; row < out.rows; ++row) {
    for (int64_t column = 0; column < out.columns; ++column) {
      double sum = accumulate ? out.row<float>(row)[column] : 0;
      for (int64_t k = 0; k < a.columns(); ++k) sum += element(a, row, k) * element(b, k, column);
      out.row<float>(row)[column] = static_cast<float>(sum);
    }
  }
}

}  // namespace

struct Gemm::Cache {
  using Shape = std::array<int64_t, 10>;

  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  std::map<Shape, Prepared> primitives;
};

Gemm::Gemm() : cache_(std::make_unique<Cache>()) { dnnl::set_primitive_cache_capacity(most_primitives); }

Gemm::~Gemm() = default;

void Gemm::multiply(const Tensor& out, const Factor& a, const Factor& b, bool accumulate, const Tensor& scratch) {
  if (is_strided_vector(out) || is_strided_vector(a.stored) || is_strided_vector(b.stored)) {
    return multiply_plainly(out, a, b, accumulate);
  }
  // With AMX, oneDNN 2.6 can die of an illegal instruction where the depth is one short of a whole number of its tiles.
  constexpr int64_t amx_depth = 32;
  if (const int64_t rest = a.columns() % amx_depth, whole = a.columns() - rest; rest == amx_depth - 1 && whole > 0) {
    multiply_at_once(out, a.column_range(0, whole), b.row_range(0, whole), accumulate, scratch);
    return multiply_at_once(out, a.column_range(whole, rest), b.row_range(whole, rest), /*accumulate=*/true, scratch);
  }
  multiply_at_once(out, a, b, accumulate, scratch);
}

void Gemm::multiply_at_once(const Tensor& out, const Factor& a, const Factor& b, bool accumulate,
                            const Tensor& scratch) {
  const Cache::Shape shape{out.rows,        out.columns,           a.columns(),       out.stride,
                           a.stored.stride, b.stored.stride,       int{a.transposed}, int{b.transposed},
                           int{accumulate}, size_of(a.stored.type)};
  auto found = cache_->primitives.find(shape);
  if (found == cache_->primitives.end()) {
    if (cache_->primitives.size() >= most_primitives) cache_->primitives.clear();
    Prepared prepared = prepare(cache_->engine, canonical({out}).stored, canonical(a), canonical(b), accumulate);
    found = cache_->primitives.emplace(shape, std::move(prepared)).first;
  }
  auto& [primitive, arguments] = found->second;
  arguments.at(DNNL_ARG_SRC).set_data_handle(a.stored.data);
  arguments.at(DNNL_ARG_WEIGHTS).set_data_handle(b.stored.data);
  arguments.at(DNNL_ARG_DST).set_data_handle(out.data);
  if (arguments.contains(DNNL_ARG_SCRATCHPAD)) arguments.at(DNNL_ARG_SCRATCHPAD).set_data_handle(scratch.data);
  primitive.execute(cache_->stream, arguments);
}

}  // namespace shardwise
