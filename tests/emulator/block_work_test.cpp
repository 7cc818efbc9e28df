// What one block asks of a GPU, against the least that its maths needs.
// The least is one launch for each matrix multiplication and for attention, with all else fused into them at no cost.
// cuBLASLt has no epilogue for a gate, an activation's gradient or a norm, so those remain passes of their own.
#include <fmt/format.h>

#include "emulator/emulator.h"
#include "models/families/gpt2.h"
#include "models/families/llama.h"
#include "runtime/check/kernel_harness.h"
#include "support/back_end.h"
#include "support/catch.h"

namespace shardwise {
namespace {

using emulator::Work;

constexpr DType run_type = DType::bf16;
constexpr int64_t width = 192;
constexpr int64_t heads = 3;
constexpr int64_t tokens = 256;
constexpr std::array<int32_t, 5> row_offsets{0, 64, 128, 192, tokens};

// Forward and backward, at the default level of recompute.
std::array<Work, 2> work_of_block(const Model& model) {
  const std::unique_ptr<Device> device = make_test_device(1);
  const AttentionKind attention = model.largest_attention();
  KernelHarness harness(*device,
                        test_workspace_bytes({64, attention.head_size, heads, tokens, run_type, attention.group}, 1));
  const Unit& block = *model.units.at(1);
  Storage sizes{Phase::backward, Recompute::activation, run_type, tokens};
  block.lay_out(sizes);
  const Tensor saved = harness.empty(DType::byte, 1, sizes.saved.used());
  const Tensor scratch = harness.empty(DType::byte, 1, sizes.scratch.used());
  std::vector<Tensor> weights;
  std::vector<Tensor> gradients;
  for (const int index : block.traits().parameters) {
    const Parameter& parameter = model.parameters[index];
    const int64_t columns = parameter.shape.back();
    weights.push_back(harness.random(run_type, parameter.elements() / columns, columns, 0.02F));
    gradients.push_back(harness.random(DType::fp32, parameter.elements() / columns, columns));
  }
  const MicroBatch batch{.positions = harness.raw(DType::int32, std::vector<int32_t>(tokens)),
                         .row_offsets = row_offsets};
  std::array<Tensor, 4> states;
  for (Tensor& state : states) state = harness.random(run_type, tokens, width);

  const auto count = [&](Phase phase) {
    emulator::take_work();
    harness.run([&](Kernels& kernels) {
      const Storage storage{phase, Recompute::activation, run_type, tokens, Carver(saved), Carver(scratch)};
      Pass pass{kernels, batch, storage, weights, gradients, states[0], states[1], states[2], states[3]};
      phase == Phase::forward ? block.forward(pass) : block.backward(pass);
    });
    return emulator::take_work();
  };
  return {count(Phase::forward), count(Phase::backward)};
}

// One launch for each product and for attention, with all else fused into them at no cost. Each reads its operands and
// writes its results once. The residual is one more operand, and in backward so is a norm's input.
std::array<Work, 2> least_work(int64_t qkv, int64_t expanded, int64_t activated) {
  int64_t states = 0;  // elements a token, into and out of the four products
  int64_t weights = 0;
  for (const auto& [in, out] : {std::pair{width, qkv}, {width, width}, {width, expanded}, {activated, width}}) {
    states += in + out;
    weights += in * out;
  }
  const int64_t forward = states + (qkv + width) + 2 * width;
  const int64_t backward = 2 * states + 2 * (qkv + width) + 4 * width;
  return {Work{5, size_of(run_type) * (tokens * forward + weights)},
          Work{9, size_of(run_type) * (tokens * backward + weights) + 2 * size_of(DType::fp32) * weights}};
}

void check_block(const char* name, const Model& model, const std::array<Work, 2>& least,
                 std::array<int64_t, 2> launches) {
  const std::array<Work, 2> counted = work_of_block(model);
  for (size_t pass = 0; pass < counted.size(); ++pass) {
    const double ratio = static_cast<double>(counted.at(pass).bytes) / static_cast<double>(least.at(pass).bytes);
    fmt::print("| {}, {} | {} | {} | {} | {} | {:.2f}x |\n", name, pass == 0 ? "forward" : "backward",
               counted.at(pass).launches, least.at(pass).launches, counted.at(pass).bytes / 1024,
               least.at(pass).bytes / 1024, ratio);
    CHECK(counted.at(pass).launches == launches.at(pass));
    CHECK(ratio >= 1);
    CHECK(ratio < (pass == 0 ? 1.6 : 1.34));
  }
}

}  // namespace

TEST_CASE("a block's launches and bytes", "[work]") {
  // Two norms and the activation join the least. In backward those are the activation, one more for attention, and two
  // for each norm. The biases' partial sums are added up with the norms', and after the activation and attention's two.
  check_block(
      "GPT-2",
      make_gpt2(
          {.vocabulary = 8, .context = 64, .width = width, .inner_width = 4 * width, .blocks = 1, .heads = heads}),
      least_work(3 * width, 4 * width, 4 * width), {5 + 3, 9 + 1 + 1 + 2 * 2 + 3});
  // It has rope, and no biases.
  const DecoderConfig llama{.vocabulary = 8,
                            .width = width,
                            .inner_width = 512,
                            .heads = heads,
                            .key_heads = 1,
                            .head_size = 64,
                            .windows = {0},
                            .rotation = {std::vector(32, 1.0F)}};
  check_block("Llama", make_llama(llama), least_work(width + 128, 1024, 512), {5 + 4, 9 + 2 + 1 + 2 * 2});
}

}  // namespace shardwise
