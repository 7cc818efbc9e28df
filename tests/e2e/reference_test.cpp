// Eight steps under mpirun against PyTorch in float64; tests/fixtures/make_fixtures.py made the expected files.
// The fixtures' weights are random and asymmetric, their heads tied and untied, and they differ in
// activation, attention scale and epsilon.
#include <fmt/format.h>

#include "e2e/program.h"
#include "support/back_end.h"
#include "support/catch.h"

namespace shardwise {
namespace {

void check_against_pytorch(const std::string& name, int ranks, int stage, int micro_batch, const std::string& type,
                           const Words& more = {}, const std::string& hosts = "") {
  CAPTURE(name, ranks, stage, micro_batch, type, more, hosts);
  Words settings{fmt::format("zero_optimization.stage={}", stage),
                 fmt::format("train_micro_batch_size_per_gpu={}", micro_batch)};
  if (type != "fp32") settings.push_back(type + ".enabled=true");
  if (tests_gpu()) settings.emplace_back("device=cuda");
  const ProgramRun run(hosts.empty() ? launcher(ranks) : launcher_on_hosts(hosts), {"train", name + "/config.json"},
                       settings + more);
  const std::vector<Json> metrics = run.metrics();
  const std::vector<Json> expected = lines_of(fixtures() / name / "expected/metrics.jsonl");
  REQUIRE(metrics.size() == expected.size());
  for (size_t line = 0; line < expected.size(); ++line) {
    const Json& ours = metrics[line];
    const Json& theirs = expected[line];
    const char* key = theirs.contains("loss") ? "loss" : "eval_loss";
    const double loss = theirs.at(key);
    CHECK(ours.at("step") == theirs.at("step"));
    CHECK(std::abs(ours.at(key).get<double>() - loss) < (type == "fp32" ? 2e-5 : 0.02 * loss));
    if (!theirs.contains("loss")) continue;
    CHECK(relative_error(ours.at("grad_norm"), theirs.at("grad_norm")) < (type == "fp32" ? 1e-4 : 0.05));
    CHECK(std::abs(ours.at("lr").get<double>() - theirs.at("lr").get<double>()) < 1e-15);
    CHECK_FALSE(ours.contains("skipped"));
  }

  const Json summary = run.json("summary.json");
  const bool packs = summary["plan"]["config"].contains("micro_batch_tokens");  // the plan is then of the worst step
  for (const char* key :
       {"collectives_per_step", hosts.empty() ? "bytes_sent_per_step" : "bytes_leaving_host_per_step"})
    CHECK((packs ? summary["measured"].at(key) <= summary["plan"].at(key)
                 : summary["measured"].at(key) == summary["plan"].at(key)));
  if (type != "fp32") return;
  const SavedTensors weights = run.weights();
  const SavedTensors expected_weights = load_tensors(fixtures() / name / "expected/final");
  REQUIRE(weights.size() == expected_weights.size());
  for (const auto& [tensor_name, tensor] : expected_weights) {
    INFO(tensor_name);
    CHECK(weights.at(tensor_name).shape == tensor.shape);
    CHECK(largest_difference(weights.at(tensor_name).values, tensor.values) < 1e-4);
  }
}

// A pairwise grid: any two values of ranks, stage, model and micro-batch meet in some run. With `every` at 2, only
// every other run is made, which still has each value of each.
void check_layouts(const std::string& type, int every, int first) {
  const std::array names{"tied", "rows", "relu"};
  // Two orthogonal Latin squares over ranks and stage. Their fourth value stands for the first.
  constexpr std::array doubled{0, 2, 3, 1};
  for (int row = 0; row < 4; ++row) {
    const int ranks = row + 1;
    const std::array micro_batches{12 / ranks, 1, ranks == 3 ? 2 : 3};
    for (int stage = (row + first) % every; stage <= 3; stage += every)
      check_against_pytorch(names.at((row ^ stage) % 3), ranks, stage, micro_batches.at((doubled.at(row) ^ stage) % 3),
                            type);
  }
}

Words all_savings() {
  return {"zero_optimization.offload_optimizer.device=cpu",
          "zero_optimization.offload_param.device=cpu",
          "offload_activations=true",
          "accumulation_wave=4",
          "recompute.level=block",
          "recompute.no_recompute_layers=[1]",
          "threads=2"};
}

// For cases that check the same on any number of ranks. Ranks that share a GPU are slow.
int gpu_ranks(int wanted) { return std::min(wanted, test_gpus()); }

std::string gpu_type(const std::string& wanted) {
  return wanted == "bf16" && environment("TEST_BF16") == "no" ? "fp16" : wanted;
}

}  // namespace

TEST_CASE("fp32 agrees with PyTorch at every stage on 1 to 4 ranks") { check_layouts("fp32", 1, 0); }

TEST_CASE("bf16 agrees with PyTorch at every stage and on 1 to 4 ranks") { check_layouts("bf16", 2, 0); }

TEST_CASE("fp16 agrees with PyTorch at every stage and on 1 to 4 ranks") { check_layouts("fp16", 2, 1); }

TEST_CASE("all ways to save memory at once agree with PyTorch", "[any processor]") {
  check_against_pytorch(GENERATE("tied", "rows"), 2, 3, 1, GENERATE("fp32", "bf16", "fp16"), all_savings());
}

TEST_CASE("the Llama family agrees with PyTorch", "[any processor][gpu]") {
  int turn = 0;
  for (const char* name : {"llama", "mistral", "qwen2", "qwen3"}) {
    for (int stage = tests_gpu() ? 3 : 0; stage <= 3; ++stage, ++turn) {
      check_against_pytorch(name, gpu_ranks(2 + turn % 2), stage, 2, "fp32",
                            {fmt::format("recompute.level={}", turn % 5)});
    }
    if (tests_gpu() && name != std::string("qwen3")) continue;
    for (const char* type : {"bf16", "fp16"})
      check_against_pytorch(name, gpu_ranks(2), 3, 1, gpu_type(type), all_savings());
  }
}

TEST_CASE("Gemma 3, Phi-3, OLMo 2, SmolLM3, Granite and GPT-NeoX agree with PyTorch", "[gpu]") {
  int turn = 0;
  for (const char* name : {"gemma3_text", "phi3", "olmo2", "smollm3", "granite", "gpt_neox", "gpt_neox_serial"}) {
    for (int run = tests_gpu() ? 1 : 0; run < 2; ++run, ++turn) {
      const Words level{fmt::format("recompute.level={}", turn % 5)};
      check_against_pytorch(name, gpu_ranks(1 + turn % 3), turn % 4, 2, "fp32",
                            run == 0 ? level + Words{"tile_mlp=7"} : level);
    }
    if (!tests_gpu()) check_against_pytorch(name, 2, 3, 1, turn % 4 == 0 ? "bf16" : "fp16", all_savings());
  }
  for (const char* name : {"tuning/lora_gpt_neox", "tuning/qlora_granite"})
    check_against_pytorch(name, gpu_ranks(2), 3, 2, "fp32");
}

TEST_CASE("experts and DeltaNet agree with PyTorch, packed or not", "[any processor][gpu]") {
  int turn = 0;
  for (const char* name : {"qwen3_moe", "qwen3_moe_balanced", "qwen3_5", "qwen3_5_moe", "tuning/lora_experts",
                           "tuning/lora_qwen3_5", "tuning/qlora_experts"}) {
    for (int run = 0; run < 2; ++run, ++turn) {
      if (tests_gpu() && run != turn / 2 % 2) continue;
      const Words level{fmt::format("recompute.level={}", turn % 5)};
      check_against_pytorch(name, gpu_ranks(1 + turn % 3), turn % 4, 1 + run, "fp32",
                            level + Words{run == 0 ? "micro_batch_tokens=150" : "tile_mlp=23"});
    }
  }
  check_against_pytorch("qwen3_5_moe_text", gpu_ranks(2), 3, 1, "fp16",
                        all_savings() + Words{"fp16.initial_scale_power=10"});
  check_against_pytorch("qwen3_5_moe_text", 1, 0, 3, gpu_type("bf16"));
}

TEST_CASE("the text models of Gemma 3 and Mistral 3 agree with PyTorch in folders that also read images") {
  check_against_pytorch(GENERATE("gemma3", "mistral3"), 2, 3, 2, "fp32");
}

TEST_CASE("packed micro-batches agree with PyTorch on 1 to 4 ranks", "[gpu]") {
  for (int ranks = tests_gpu() ? 2 : 1; ranks <= (tests_gpu() ? 2 : 4); ++ranks) {
    check_against_pytorch("rows", gpu_ranks(ranks), 4 - ranks, 1, "fp32", {"micro_batch_tokens=90"});
    check_against_pytorch(ranks % 2 == 0 ? "phi3" : "bert", gpu_ranks(ranks), 3, 1, "fp32",
                          {"micro_batch_tokens=71", "accumulation_wave=2"});
  }
}

TEST_CASE("BERT agrees with transformers on rows of unequal length", "[any processor][gpu]") {
  for (int level = tests_gpu() ? 4 : 0; level <= 4; ++level) {
    check_against_pytorch("bert", gpu_ranks(1 + level % 3), std::min(level, 3), 2, "fp32",
                          {fmt::format("recompute.level={}", level)});
  }
  check_against_pytorch("bert", gpu_ranks(2), 3, 1, "fp16", all_savings() + Words{"fp16.initial_scale_power=10"});
  if (!tests_gpu()) check_against_pytorch("bert", 2, 2, 3, "bf16");
}

TEST_CASE("LoRA, QLoRA and frozen sets agree with PyTorch", "[any processor][gpu]") {
  int turn = 0;
  for (const std::string name : {"lora_gpt2", "lora_qwen3", "lora_untied", "lora_bert", "qlora", "frozen_bias",
                                 "frozen_block", "frozen_tied", "frozen_parts"}) {
    const bool is_plain_set = name.starts_with("frozen") && name != "frozen_parts";
    if (tests_gpu() && is_plain_set) continue;
    // On the CPU each case meets two stages, which alternate from case to case.
    for (int stage = tests_gpu() ? 3 : 0; stage <= 3; ++stage, ++turn) {
      if (!tests_gpu() && (stage + turn / 4) % 2 == 0) continue;
      check_against_pytorch("tuning/" + name, gpu_ranks(1 + turn % 3), stage, 2, "fp32",
                            {fmt::format("recompute.level={}", turn % 5)});
    }
  }
  check_against_pytorch("tuning/qlora", gpu_ranks(2), 3, 1, "fp32",
                        all_savings() + Words{"model.from=tuning/nf4_llama"});
  check_against_pytorch("tuning/qlora", gpu_ranks(2), 3, 1, gpu_type("bf16"), all_savings());
  check_against_pytorch("tuning/lora_gpt2", gpu_ranks(2), 3, 1, "fp16", all_savings());
}

TEST_CASE("a tiled MLP and state on a disk agree with PyTorch", "[gpu]") {
  const Scratch disk;
  const Words on_disk{"zero_optimization.offload_optimizer.device=nvme", "zero_optimization.offload_param.device=nvme",
                      "zero_optimization.offload_param.nvme_path=" + disk.path().string()};
  int turn = 0;
  for (const char* name : {"tied", "tuning/qlora", "qwen3", "bert", "tuning/lora_gpt2"}) {
    const Words tiles{"tile_mlp=5", fmt::format("recompute.level={}", 4 - turn)};
    check_against_pytorch(name, gpu_ranks(1 + turn % 3), 3, 2, "fp32", turn < 3 ? tiles + on_disk : tiles);
    if (++turn == 2 && tests_gpu()) return;
  }
  check_against_pytorch("llama", 2, 3, 2, "bf16", on_disk + Words{"tile_mlp=7"});
}

TEST_CASE("hosts of 2 + 2, 3 + 3 and 3 + 1 ranks, and groups, agree with PyTorch", "[gpu][several ranks]") {
  const auto check = [](const char* name, const std::string& hosts, int stage, const char* type, const Words& more) {
    check_against_pytorch(name, static_cast<int>(hosts.size()), stage, 1, gpu_type(type), more, hosts);
  };
  const Words pairs{"zero_optimization.shard_ranks=2"};
  check("rows", "aaab", 3, "bf16", {});
  check("tied", "aabb", 3, "fp32", pairs + Words{"zero_optimization.offload_param.device=cpu"});
  check("tied", "aabb", 3, "fp32", {});
  check("relu", "aaabbb", 2, "fp32", pairs);
  if (tests_gpu()) return;
  check("llama", "aaab", 0, "fp32", {});
  check("tied", "aaabbb", 3, "fp16", {"zero_optimization.mics_shard_size=3"});
  check("tuning/qlora", "abab", 3, "fp32", pairs);
}

TEST_CASE("state in bf16 agrees with PyTorch as closely as bf16 does") {
  const Words small{"bf16.bf16_master_weights_and_grads=true", "bf16.bf16_optimizer_states=true"};
  check_against_pytorch("tied", 2, 1, 2, "bf16", small);
  check_against_pytorch("llama", 2, 3, 1, "fp16", small + all_savings());
}

TEST_CASE("every stage agrees with PyTorch on GPUs", "[.gpu]") {
  const std::array names{"tied", "rows", "relu", "wide"};
  int turn = 0;
  for (const char* type : {"fp32", "bf16", "fp16"}) {
    for (int stage = 0; stage <= 3; ++stage) {
      check_against_pytorch(names.at((stage + turn) % 4), gpu_ranks(1 + (stage + 2 * turn) % 3), stage, 2,
                            gpu_type(type), {fmt::format("recompute.level={}", (stage + turn) % 5)});
    }
    ++turn;
  }
}

TEST_CASE("offload and recompute and waves agree with PyTorch on GPUs", "[.gpu]") {
  check_against_pytorch("rows", gpu_ranks(2), 3, 1, "fp32", all_savings());
  check_against_pytorch("wide", gpu_ranks(2), 3, 3, gpu_type("bf16"), all_savings());
  check_against_pytorch("tied", gpu_ranks(3), 3, 1, "fp16", all_savings());
  for (int stage = 0; stage <= 2; ++stage) {
    check_against_pytorch("tied", gpu_ranks(2), stage, 2, "fp32",
                          {"zero_optimization.offload_optimizer.device=cpu", "accumulation_wave=2"});
  }
}

TEST_CASE("cuDNN's attention agrees with PyTorch", "[.cudnn]") {
  const Words cudnn{"attention_kernel=cudnn"};
  check_against_pytorch("phi3", gpu_ranks(2), 3, 2, "bf16", cudnn + Words{"recompute.level=4"});
  check_against_pytorch("phi3", 1, 0, 1, "fp16", cudnn + Words{"micro_batch_tokens=90"});
  check_against_pytorch("wide", 1, 1, 2, "bf16", cudnn);
}

TEST_CASE("eight ranks agree with PyTorch on GPUs", "[.gpu][several ranks]") {
  check_against_pytorch("wide", 8, 3, 1, "fp32", {"accumulation_wave=all"});
}

TEST_CASE("eight ranks agree with PyTorch") { check_against_pytorch("wide", 8, 3, 1, "fp32"); }

TEST_CASE("one process without a launcher or fusion agrees with PyTorch") {
  check_against_pytorch("tied", 0, 3, 4, "fp32", {"tensor_fusion=false"});
}

TEST_CASE("eval gives PyTorch's loss and writes only eval.json") {
  const Scratch scratch;
  const Path model = scratch.copy(fixtures() / "rows/expected/final", "model");
  copy_file(fixtures() / "rows/model/config.json", model / "config.json");
  const ProgramRun run(GENERATE(0, 4), {"eval", "rows/config.json"},
                       {"model.from=" + model.string(), "zero_optimization.stage=3", "train_micro_batch_size_per_gpu=1",
                        "data.train=gone.jsonl"});
  const Json result = run.json("eval.json");
  const double expected = lines_of(fixtures() / "rows/expected/metrics.jsonl").back().at("eval_loss");
  CHECK(std::abs(result.at("eval_loss").get<double>() - expected) < 2e-6);
  CHECK(std::distance(std::filesystem::directory_iterator(run.folder), {}) == 1);
  CHECK(result["measured"].at("optimizer_launches_per_step") == 0);
  CHECK(result["measured"].at("bytes_sent_per_step") == result["plan"].at("bytes_sent_per_step"));
  for (const char* space : {"device", "host"}) {
    for (const char* purpose : {"gradients", "optimizer"}) CHECK(result["plan"][space].at(purpose) == 0);
  }
}

}  // namespace shardwise
