#include "runtime/cpu/cpu_kernels.h"
#include "runtime/cuda/workspace.h"
#include "runtime/kernels/bench.h"
#include "runtime/numerics/random.h"

namespace shardwise {
namespace {

struct PlainAttention {
  // One query of one head, forward and backward, with its whole row of weights.
  void query(int64_t row_start, int64_t row_end, int64_t token, int64_t head) {
    const int64_t width = heads * size;
    const std::array columns{head * size, width + head / group * size, width + width / group + head / group * size};
    const auto at = [&](int64_t t, int section, int64_t c) {
      return t * (width + 2 * width / group) + columns.at(section) + c;
    };
    const int64_t first = window > 0 ? std::max(row_start, token - window + 1) : row_start;
    const int64_t seen = (causal ? token + 1 : row_end) - first;
    Values weights(seen);
    Values keeps(seen);
    Values weight_gradients(seen);
    double sum = 0;
    for (int64_t key = 0; key < seen; ++key) {
      double score = 0;
      for (int64_t c = 0; c < size; ++c) score += qkv[at(token, 0, c)] * qkv[at(first + key, 1, c)];
      sum += weights[key] = std::exp(score * scale);
      const bool kept = dropout_keeps(child_key(child_key(keys[token], 2), head), first + key - row_start, probability);
      keeps[key] = kept ? 1 / (1 - probability) : 0;
    }
    logsumexp[token * heads + head] = std::log(sum);
    double mean_gradient = 0;
    for (int64_t key = 0; key < seen; ++key) {
      weights[key] /= sum;
      for (int64_t c = 0, o = token * width + head * size; c < size; ++c, ++o) {
        out[o] += weights[key] * keeps[key] * qkv[at(first + key, 2, c)];
        qkv_gradient[at(first + key, 2, c)] += weights[key] * keeps[key] * out_gradient[o];
        weight_gradients[key] += keeps[key] * out_gradient[o] * qkv[at(first + key, 2, c)];
      }
      mean_gradient += weights[key] * weight_gradients[key];
    }
    for (int64_t key = 0; key < seen; ++key) {
      const double score_gradient = weights[key] * (weight_gradients[key] - mean_gradient) * scale;
      for (int64_t c = 0; c < size; ++c) {
        qkv_gradient[at(token, 0, c)] += score_gradient * qkv[at(first + key, 1, c)];
        qkv_gradient[at(first + key, 1, c)] += score_gradient * qkv[at(token, 0, c)];
      }
    }
  }

  int64_t heads;
  int64_t group;
  int64_t window;
  bool causal;
  int64_t size;
  float scale;
  float probability;
  std::vector<uint64_t> keys;
  Values qkv;
  Values out_gradient;
  Values out = Values(out_gradient.size());
  Values logsumexp = Values(keys.size() * heads);
  Values qkv_gradient = Values(qkv.size());
};

// With `cudnn_bytes` of workspace, cuDNN computes it. With a `cpu`, that computes it with `tf32`.
void check_attention(DType type, const std::vector<int32_t>& offsets, int64_t size, float probability,
                     int64_t heads = 2, int64_t group = 1, int64_t window = 0, bool causal = true,
                     int64_t cudnn_bytes = 0, const InstructionSet* cpu = nullptr) {
  CAPTURE(name_of(type), size, probability, heads, group, window, causal);
  const int64_t tokens = offsets.back();
  Bench bench = cpu != nullptr ? Bench(*cpu) : Bench();
  const Tensor qkv = bench.random(type, tokens, (heads + 2 * heads / group) * size);
  const Tensor out_gradient = bench.random(type, tokens, heads * size);
  const Tensor out = bench.empty(type, tokens, heads * size);
  const Tensor logsumexp = bench.empty(DType::fp32, tokens, heads);
  const Tensor qkv_gradient = bench.empty(type, tokens, qkv.columns);
  const float scale = 2 / std::sqrt(static_cast<float>(size));
  PlainAttention plain{heads,
                       group,
                       window,
                       causal,
                       size,
                       scale,
                       probability,
                       noise_keys(tokens),
                       bench.values(qkv),
                       bench.values(out_gradient)};
  for (size_t row = 0; row + 1 < offsets.size(); ++row) {
    for (int64_t task = heads * offsets[row]; task < heads * offsets[row + 1]; ++task)
      plain.query(offsets[row], offsets[row + 1], task / heads, task % heads);
  }

  const Attention attention{offsets, heads,  scale, {probability, 2, bench.raw(DType::uint64, plain.keys)},
                            group,   window, causal};
  const Tensor of_cudnn = cudnn_bytes > 0 ? bench.empty(DType::byte, 1, cuda::scratch_bytes + cudnn_bytes) : Tensor{};
  bench.run([&](Kernels& kernels) {
    kernels.choose({.tf32 = cpu != nullptr});
    if (of_cudnn) {
      kernels.use_workspace(of_cudnn);
      kernels.choose({.attention = AttentionKernel::cudnn});
    }
    kernels.attend(out, logsumexp, qkv, attention);
    kernels.attend_backward(qkv_gradient, out_gradient, out, logsumexp, qkv, attention);
  });
  const double of_tf32 = cpu != nullptr ? tolerance(DType::fp16) : 0;
  bench.check(logsumexp, plain.logsumexp, tolerance(DType::fp32) + of_tf32);
  // The weights, and in backward the output and the scores' gradient, are rounded on the way too.
  bench.check(out, plain.out, 2 * tolerance(type) + of_tf32);
  bench.check(qkv_gradient, plain.qkv_gradient, 4 * tolerance(type) + 2 * of_tf32);
}

}  // namespace

TEST_CASE("attention over rows of unequal length") {
  // Lengths 1, 0, 32, 33, 130 and 300: every tile size, whole and broken.
  const DType type = any_float_type();
  const int64_t size = GENERATE(1, 7, 64);
  check_attention(type, {0, 1, 1, 33, 66, 196, 496}, size, GENERATE(0.0F, 0.25F));
}

TEST_CASE("attention with shared key heads and a window") {
  const DType type = any_float_type();
  check_attention(type, {0, 5, 300}, 10, 0.25F, 4, 2, 1);
  check_attention(type, {0, 5, 300}, 10, 0, 4, 2, 130);
  check_attention(type, {0, 200}, 64, 0.25F, 4, 2, 20);
  check_attention(type, {0, 3, 140}, 128, 0, 3, 3, 65);
}

TEST_CASE("attention in both directions") {
  const DType type = any_float_type();
  check_attention(type, {0, 1, 1, 33, 66, 366}, 7, 0.25F, 2, 1, 0, /*causal=*/false);
  check_attention(type, {0, 3, 67, 197}, 64, 0.25F, 2, 2, 0, /*causal=*/false);
}

TEST_CASE("attention in each of a CPU's arithmetics", "[cpu only]") {
  const InstructionSet cpu = GENERATE(from_range(lesser_cpus()));
  const DType type = GENERATE(DType::fp32, DType::bf16);
  CAPTURE(cpu.name(), cpu.vnni);
  check_attention(type, {0, 1, 1, 33, 66, 366}, 64, 0.25F, 2, 2, 0, /*causal=*/true, 0, &cpu);
  check_attention(type, {0, 5, 140}, 160, 0, 1, 1, 70, /*causal=*/true, 0, &cpu);
  check_attention(type, {0, 20, 100}, 7, 0, 2, 1, 0, /*causal=*/false, 0, &cpu);
}

TEST_CASE("attention gives the same bits on any number of threads") {
  // With many threads, heads are cut into parts. Query heads add up their key head's gradient in one order.
  const DType type = any_float_type();
  const auto [group, window, causal] =
      GENERATE(std::tuple(4, 0, true), std::tuple(2, 40, true), std::tuple(1, 0, false));
  const bool tf32 = GENERATE(false, true) && !tests_gpu();
  const std::vector<int32_t> offsets{0, 270, 270, 275};
  const Attention attention{
      .row_offsets = offsets, .heads = 4, .scale = 0.3F, .group = group, .window = window, .causal = causal};
  const auto on = [&](int threads) {
    Bench bench(threads);
    const Tensor qkv = bench.random(type, 275, (4 + 2 * attention.key_heads()) * 8);
    const Tensor out_gradient = bench.random(type, 275, 4 * 8);
    const Tensor out = bench.empty(type, 275, 4 * 8);
    const Tensor logsumexp = bench.empty(DType::fp32, 275, 4);
    const Tensor qkv_gradient = bench.empty(type, 275, qkv.columns);
    bench.run([&](Kernels& kernels) {
      kernels.choose({.tf32 = tf32});
      kernels.attend(out, logsumexp, qkv, attention);
      kernels.attend_backward(qkv_gradient, out_gradient, out, logsumexp, qkv, attention);
    });
    return std::pair(bench.values(out), bench.values(qkv_gradient));
  };
  const auto alone = on(1);
  // A GPU does not use the host's threads, so there a second run only shows that the bits repeat.
  for (const int threads : tests_gpu() ? std::vector{2} : std::vector{2, 5, 32}) CHECK((on(threads) == alone));
}

TEST_CASE("attention at head sizes up to 256") {
  // Some are sizes that a GPU's kernels are compiled for, and some are padded to the next.
  const DType type = any_float_type();
  const int64_t size = GENERATE(32, 80, 96, 112, 160, 256);
  check_attention(type, {0, 3, 136}, size, size % 64 == 32 ? 0.25F : 0, 2, 2);
}

TEST_CASE("attention at heads of 96 to 256 with dropout, a window, and in both directions") {
  // On a GPU, pairs of warps share the backward pass at these sizes.
  const DType type = has_bf16() ? DType::bf16 : DType::fp16;
  const int64_t size = GENERATE(96, 128, 256);
  check_attention(type, {0, 17, 167}, size, 0.25F, 2, 2, 40);
  check_attention(type, {0, 70, 103}, size, 0.25F, 1, 1, 0, /*causal=*/false);
}

TEST_CASE("attention where many queries see few keys") {
  // On a GPU, several blocks then share each tile of keys. A short row leaves some of them nothing to do.
  check_attention(DType::fp16, {0, 400, 403}, GENERATE(16, 72), 0.25F, 8, 8);
}

TEST_CASE("attention over more rows than a kernel's arguments hold") {
  std::vector<int32_t> offsets(GENERATE(256, 257, 1000));
  for (size_t row = 1; row < offsets.size(); ++row)
    offsets[row] = offsets[row - 1] + (row % 64 < 2 || row + 1 == offsets.size() ? 3 : 0);
  check_attention(DType::fp16, offsets, 64, 0, 1);
}

TEST_CASE("attention whose scores keep growing along a row") {
  // A running softmax must then rescale again and again. Each query sees mostly its own key, whose value is its
  // position.
  constexpr int64_t size = 64;
  constexpr int32_t tokens = 200;
  const DType type = any_float_type();
  const float growth = GENERATE(0.125F, 2.0F);
  std::vector<float> values(3 * size * tokens);
  Values expected(size * tokens);
  for (int32_t token = 0; token < tokens; ++token) {
    float* row = &values[3 * size * token];
    row[0] = 1;
    row[size] = row[2 * size] = static_cast<float>(token);
    double total = 0;
    for (int32_t key = 0; key <= token; ++key) {
      const double weight = std::exp(growth * static_cast<double>(key - token));
      total += weight;
      expected[size * token] += weight * key;
    }
    expected[size * token] /= total;
  }
  Bench bench;
  const Tensor qkv = bench.filled(type, tokens, values);
  const Tensor out = bench.empty(type, tokens, size);
  const Tensor logsumexp = bench.empty(DType::fp32, tokens, 1);
  const std::array offsets{0, tokens};
  bench.run([&](Kernels& kernels) {
    kernels.attend(out, logsumexp, qkv, {.row_offsets = offsets, .heads = 1, .scale = growth});
  });
  bench.check(out, expected, 2 * tolerance(type));
}

TEST_CASE("cuDNN's attention, in one call, a few rows at a time, and a key head at a time", "[.cudnn]") {
  const DType type = GENERATE(DType::bf16, DType::fp16);
  const cuda::CudnnShape one_head{.length = 256, .group = 2, .head_size = 64};
  const int64_t bytes = one_head.bytes() * GENERATE(1, 5, 100);
  const std::vector<int32_t> offsets{0, 0, 1, 34, 34, 234, 300, 307};
  check_attention(type, offsets, 64, 0, 4, 2, 0, /*causal=*/true, bytes);
  check_attention(type, offsets, 64, 0, 6, 2, 20, /*causal=*/true, bytes);
  check_attention(type, offsets, 32, 0, 2, 1, 0, /*causal=*/false, bytes);
}

TEST_CASE("the calls of cuDNN take every token once, within the workspace that is planned") {
  std::mt19937 random(2);
  for (int trial = 0; trial < 2000; ++trial) {
    const int64_t longest = 1 + static_cast<int64_t>(random() % (2 << random() % 15));
    const cuda::CudnnShape whole{.key_heads = 1 + static_cast<int64_t>(random() % 32),
                                 .group = 1 + static_cast<int64_t>(random() % 8),
                                 .head_size = 64,
                                 .backward = trial % 2 == 0};
    std::vector<int32_t> offsets{0};
    while (random() % 20 != 0)
      offsets.push_back(offsets.back() + static_cast<int32_t>(random() % (longest + 1) >> random() % 8));
    const int64_t bytes =
        cuda::cudnn_workspace_bytes({longest, 64, whole.heads(), offsets.back(), DType::bf16, whole.group});
    int32_t taken = 0;
    for (const auto& [shape, rows] : cuda::divide_into_calls(whole, offsets, bytes)) {
      REQUIRE(rows.front() == std::exchange(taken, rows.back()));
      REQUIRE((shape.bytes() <= bytes && whole.key_heads % shape.key_heads == 0 && std::ssize(rows) <= shape.rows + 1));
      for (size_t row = 1; row < rows.size(); ++row) REQUIRE(rows[row] - rows[row - 1] <= shape.length);
    }
    REQUIRE(taken == offsets.back());
  }
}

TEST_CASE("attention's workspace is linear in the length of a row") {
  const auto bytes = [](int64_t length) { return cpu_workspace_bytes({length, 64}, 1); };
  CHECK(bytes(65536) - bytes(32768) == 2 * (bytes(32768) - bytes(16384)));
  CHECK(bytes(8192) < 8192 * 8192 / 4);
  const auto on_gpu = [](int64_t length) { return cuda::workspace_bytes({length, 64, 12, length, DType::bf16}); };
  CHECK(on_gpu(1 << 18) - on_gpu(1 << 17) == 2 * (on_gpu(1 << 17) - on_gpu(1 << 16)));
}

TEST_CASE("no row carves more of a GPU's workspace than the longest was given") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 20'000; ++trial) {
    const int64_t longest = 1 + static_cast<int64_t>(random() % (2 << random() % 17));
    const int64_t heads = 1 + static_cast<int64_t>(random() % 96);
    Carver sizes;
    const cuda::AttentionBlocks blocks(sizes, DType::fp16, 1 + static_cast<int64_t>(random() % longest), heads, 80);
    REQUIRE(sizes.used() <= cuda::AttentionBlocks::most_bytes(DType::fp16, longest, heads, 80));
  }
}

}  // namespace shardwise
