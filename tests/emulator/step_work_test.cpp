// What whole steps ask of a GPU, by counts that decide their speed there.
#include "emulator/emulator.h"
#include "models/families/llama.h"
#include "runtime/check/kernel_harness.h"
#include "runtime/tuning.h"
#include "sharding/trial.h"
#include "support/back_end.h"
#include "support/catch.h"

namespace shardwise {
namespace {

using emulator::Work;

// One step of one micro-batch, with every block recomputed.
Work work_of_step(Model model, std::shared_ptr<const Samples> samples, int64_t longest) {
  Trial trial(std::move(model));
  trial.on(1, 0, samples->count(), samples->count());
  trial.strategy.precision.type = trial.strategy.precision.communication_type = DType::fp16;
  trial.strategy.batch.sequence_length = longest;
  std::ranges::fill(trial.strategy.recompute, static_cast<Recompute>(4));
  trial.samples = std::move(samples);
  emulator::take_work();
  trial.run();
  return emulator::take_work();
}

DecoderConfig llama_of(int64_t query_heads, int64_t key_heads, int64_t head_size) {
  return {.vocabulary = 53,
          .width = 64,
          .inner_width = 64,
          .heads = query_heads,
          .key_heads = key_heads,
          .head_size = head_size,
          .windows = {0},
          .rotation = {std::vector(head_size / 2, 1.0F)}};
}

void give_every_token_a_target(TokenRows& rows) {
  for (std::vector<int32_t>& row : rows.targets) std::ranges::replace(row, no_target, 0);
}

// The last block skips no token, whatever the number of rows.
Work work_of_llama(int64_t query_heads, int64_t key_heads, int64_t head_size, int64_t rows) {
  constexpr int64_t longest = 12;
  const auto samples = std::make_shared<TokenRows>(rows, longest, 1);
  give_every_token_a_target(*samples);
  return work_of_step(make_llama(llama_of(query_heads, key_heads, head_size)), samples, longest);
}

std::vector<emulator::KernelUse> flash_kernels(const Work& work) {
  std::vector<emulator::KernelUse> uses;
  for (const auto& [name, use] : work.kernels) {
    if (name.starts_with("flash attention")) uses.push_back(use);
  }
  return uses;
}

}  // namespace

TEST_CASE("a T4 takes 32 short rows of SmolLM2's heads in four attention launches a layer", "[.sm_75]") {
  const Work many = work_of_llama(9, 3, 64, 32);
  int64_t launches = 0;
  for (const emulator::KernelUse& use : flash_kernels(many)) launches += use.launches;
  CHECK(launches == 4);
  // Nor does anything else grow with the rows, as it does for a head size that flash attention refuses.
  CHECK(many.launches == work_of_llama(9, 3, 64, 4).launches);
  CHECK(work_of_llama(9, 3, 6, 32).launches > work_of_llama(9, 3, 6, 4).launches + 28);
}

TEST_CASE("two blocks of each flash kernel fit the shared memory of an SM of sm_89", "[work]") {
  // An SM has 100 KiB, and the system takes 1 KiB of that for each block.
  const auto uses = flash_kernels(work_of_llama(2, 1, GENERATE(64, 80, 96, 128), 2));
  REQUIRE(uses.size() == 3);
  for (const emulator::KernelUse& use : uses) {
    CHECK(use.shared_bytes > 0);
    CHECK(2 * (use.shared_bytes + 1024) <= 100 << 10);
  }
}

TEST_CASE("warps skip the scores that the mask hides, and blocks share the keys that most queries see", "[work]") {
  const auto work_of = [](const Attention& attention) {
    constexpr int64_t size = 64;
    const int64_t count = attention.row_offsets.back();
    const std::unique_ptr<Device> device = make_test_device(1);
    KernelHarness harness(*device, test_workspace_bytes({count, size, attention.heads, count, DType::fp16}, 1));
    const Tensor qkv = harness.random(DType::fp16, count, (attention.heads + 2 * attention.key_heads()) * size);
    const Tensor qkv_gradient = harness.empty(DType::fp16, count, qkv.columns);
    const Tensor out = harness.empty(DType::fp16, count, attention.heads * size);
    const Tensor logsumexp = harness.empty(DType::fp32, count, attention.heads);
    emulator::take_work();
    harness.run([&](Kernels& kernels) {
      kernels.attend(out, logsumexp, qkv, attention);
      kernels.attend_backward(qkv_gradient, out, out, logsumexp, qkv, attention);
    });
    return emulator::take_work();
  };
  // A warp's 32 rows meet the diagonal in a square, so 36 of the 64 squares of this row are left.
  const std::array<int32_t, 2> row{0, 256};
  const Work causal = work_of({.row_offsets = row});
  CHECK(64 * causal.tensor_core_products == 36 * work_of({.row_offsets = row, .causal = false}).tensor_core_products);

  const std::string sum_of_parts = "sum of the key gradient's parts";
  CHECK_FALSE(causal.kernels.contains(sum_of_parts));
  CHECK(work_of({.row_offsets = row, .heads = 8, .group = 8}).kernels.contains(sum_of_parts));
}

TEST_CASE("LoRA's dropout takes no pass of its own", "[work]") {
  const auto work_with = [](double dropout) {
    const Model plain = make_llama(llama_of(2, 1, 32));
    Tuning tuning{.lora = {.rank = 16, .dropout = dropout}};
    for (const Parameter& tensor : tensors_of(plain.parameters)) tuning.frozen.insert(tensor.name);
    for (const Projection& projection : projections_of(plain)) tuning.adapted.insert(projection.name);
    return work_of_step(tuned(plain, tuning), std::make_shared<TokenRows>(32, 12, 1), 12);
  };
  const Work dropping = work_with(0.1);
  CHECK_FALSE(dropping.kernels.contains("dropout"));
  CHECK(dropping.kernels.at("LoRA's projection down").launches == 4);
  CHECK(dropping.bytes < 1.05 * static_cast<double>(work_with(0).bytes));
}

TEST_CASE("the head multiplies only the targets' rows, in dimensions that are multiples of 8", "[work]") {
  constexpr int64_t vocabulary = 1001;
  constexpr int64_t longest = 35;
  auto rows = std::make_shared<TokenRows>(5, longest, GENERATE(1, 2, 3));
  if (GENERATE(false, true)) give_every_token_a_target(*rows);
  int64_t targets = 0;
  for (int64_t row = 0; row < rows->count(); ++row) targets += rows->shape(row).targets;

  const Work work = work_of_step(
      make_gpt2(
          {.vocabulary = vocabulary, .context = longest, .width = 16, .inner_width = 16, .blocks = 1, .heads = 2}),
      rows, longest);
  std::vector<std::array<int64_t, 3>> of_head;
  for (std::array<int64_t, 3> dimensions : work.products) {
    std::ranges::sort(dimensions);
    if (dimensions.back() >= vocabulary) of_head.push_back(dimensions);
  }
  // The logits, the table's gradient and the states' gradient.
  CHECK(of_head == std::vector(3, std::array<int64_t, 3>{16, round_up(targets, 8), 1024}));
}

}  // namespace shardwise
