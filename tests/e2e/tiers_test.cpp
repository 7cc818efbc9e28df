// The disk tier, state in bf16 and background saves, from the command line.
#include <fmt/format.h>

#include "e2e/long_run.h"
#include "sharding/training/checkpoint.h"
#include "support/catch.h"

namespace shardwise {
namespace {

constexpr const char* optimizer = "zero_optimization.offload_optimizer.";
constexpr const char* parameters = "zero_optimization.offload_param.";

Words in_section(const char* section, Words assignments) {
  for (std::string& assignment : assignments) assignment.insert(0, section);
  return assignments;
}

Words all_on(const Path& disk) {
  return Words{"zero_optimization.stage=3"} + in_section(optimizer, {"device=nvme", "nvme_path=" + disk.string()}) +
         in_section(parameters, {"device=nvme"});
}

Words small_state() { return {"bf16.bf16_master_weights_and_grads=true", "bf16.bf16_optimizer_states=true"}; }

Exit plan_large(const std::string& model, const std::string& hardware, const Words& assignments,
                const Words& flags = {}) {
  Words command{"plan", Path(CONFIGS) / "benchmarks" / model, "--hardware", hardware};
  for (const std::string& assignment : Words{"data.sequence_length=2048", "train_batch_size=8"} + assignments)
    command.insert(command.end(), {"--set", assignment});
  return run_process(launcher(0) + command + flags);
}

Json json_of(const Exit& exit) {
  require_success(exit);
  return parse_own_json(exit.output);
}

}  // namespace

TEST_CASE("a reproducible run has the same bits when it moves among tiers, ranks and kinds of save",
          "[gpu][several ranks]") {
  const bool is_small = GENERATE(false, true);
  const Words settings = Words{"reproducible=true", "fp16.enabled=true", "fp16.loss_scale=64",
                               "max_steps=6",       "save_steps=1",      "eval_steps=2"} +
                         (is_small ? small_state() : Words{});
  const LongRun run(settings);
  const Path disk = run.scratch.path();
  run.run_to(2, 2, all_on(disk) + Words{"save_in_background=true"});
  run.run_to(
      4, 1,
      all_on(disk) + in_section(optimizer, {"ratio=0.8", "nvme_ratio=0.4"}) + in_section(parameters, {"ratio=0.5"}));
  run.run(2, in_section(optimizer, {"device=cpu", "ratio=0.5"}));
  CHECK(run.outcome() == LongRun(settings).run(0, {"save_steps=0"}).outcome());
}

TEST_CASE("a checkpoint resumes under the other type of state, if that change is allowed") {
  const LongRun run({"save_steps=2"});
  const auto shard_bytes = [&](int step) {
    return static_cast<double>(file_size(run.folder / fmt::format("checkpoint-{}/rank-00000.safetensors", step)));
  };
  run.run_to(4, 0);
  check_refused(run.start(0, small_state()), {"bf16.bf16_master_weights_and_grads is true, but was false"});
  run.run_to(6, 0, small_state() + Words{"resume_with_changes=true"});
  CHECK(shard_bytes(6) < 0.55 * shard_bytes(4));
  CHECK(read_json_object(run.folder / "checkpoint-6/manifest.json")["format_version"] == 4);
  run.run(2, {"resume_with_changes=true"});
  const double expected = lines_of(LongRun().run(0).folder / "metrics.jsonl").back().at("eval_loss");
  CHECK(relative_error(lines_of(run.folder / "metrics.jsonl").back().at("eval_loss"), expected) < 2e-3);
}

TEST_CASE("the stored checkpoint with state in bf16 still resumes") {
  const Path stored = fixtures() / "checkpoint-v3";
  const LongRun run(small_state() + Words{"model.n_layer=1", R"(model.ignore_weights=["*.h.[1-3].*"])"});
  check_mentions(run.start(2, {"resume_from_checkpoint=" + stored.string()}).output,
                 {"after step 4", "Trained 6 steps"});
  const double expected =
      lines_of(
          LongRun(small_state() + Words{"model.n_layer=1", R"(model.ignore_weights=["*.h.[1-3].*"])"}).run(0).folder /
          "metrics.jsonl")
          .back()
          .at("eval_loss");
  CHECK(relative_error(lines_of(run.folder / "metrics.jsonl").back().at("eval_loss"), expected) < 2e-3);
}

TEST_CASE("a disk that is not named, missing or too small is refused before anything is written") {
  const LongRun run;
  const Path disk = run.scratch.path();
  check_refused(run.start(2, in_section(optimizer, {"device=nvme"})), {"offload_optimizer.nvme_path"});
  check_refused(run.start(2, all_on(disk / "absent")), {"nvme_path", "absent", "no folder"});
  check_refused(run.start(2, all_on(disk) + Words{"disk_limit=1000"}), {"disk_limit is", "disk arena needs"});
  check_refused(run.start(0, all_on(disk) + in_section(parameters, {"nvme_path=/"})), {"one folder"});
  check_refused(run.start(0, all_on(disk) + in_section(optimizer, {"ratio=0.5", "nvme_ratio=0.6"})),
                {"nvme_ratio", "0.5"});
  check_refused(run.start(0, {"bf16.bf16_optimizer_states=true"}), {"needs bf16.bf16_master_weights_and_grads"});
  // Four trillion parameters are more than any test's disk takes.
  check_refused(
      run.start(
          0, all_on(disk) +
                 Words{"model=null", R"(model={"n_embd": 131072, "n_head": 1024, "n_layer": 20, "n_positions": 16})"}),
      {"disk arena needs", "has only"});
  CHECK_FALSE(exists(run.folder));
}

TEST_CASE("a folder that no offload uses need not exist") {
  const Exit exit = LongRun().start(0, in_section(optimizer, {"device=cpu", "nvme_path=/local_nvme/absent"}));
  require_success(exit);
  check_mentions(exit.output, {"no effect", "nvme_path"});
}

TEST_CASE("saves go in the background only where steps follow them and the buffer fits") {
  const auto buffer_bytes = [](const Words& settings) {
    const LongRun run(settings);
    return read_json_object(run.run(0).folder / "summary.json")["plan"]["host"].at("checkpoint").get<int64_t>();
  };
  const int64_t bytes = buffer_bytes({"save_steps=5"});
  CHECK(bytes > 0);
  CHECK(buffer_bytes({"save_steps=10"}) == 0);
  CHECK(buffer_bytes({"save_steps=5", "save_in_background=false"}) == 0);
  const std::string limit = fmt::format("host_memory_limit={}", bytes);
  CHECK(buffer_bytes({"save_steps=5", limit}) == 0);
  check_refused(LongRun().start(0, {"save_in_background=true", limit}), {"save_in_background takes"});
}

TEST_CASE("Llama 8B with state in bf16 fits one RTX 4090 and 56 GiB, and Llama 70B with a disk") {
  constexpr int64_t gib = 1 << 30;
  const Words host{"--host-memory", "56GiB"};
  const Json small = json_of(plan_large("llama_8b.json", "rtx4090", small_state(), host + Words{"--json"}));
  CHECK(small["device_bytes"] < 23 * gib);
  CHECK(small["host_bytes"] < 56 * gib);
  CHECK(small["disk_bytes"] == 0);
  check_refused(plan_large("llama_8b.json", "rtx4090", {}, host), {"State in bf16 would fit", "with a disk"});

  const Words with_disk = small_state() + in_section(optimizer, {"nvme_path=/nvme"});
  const Json large = json_of(plan_large("llama_70b.json", "rtx4090", with_disk, host + Words{"--json"}));
  const int64_t state = 8 * large["parameters"].get<int64_t>();
  CHECK(large["host_bytes"] < 56 * gib);
  CHECK(large["host_bytes"] > 48 * gib);
  // What the offloaded activations leave of the host holds state, but for the staging buffers.
  const int64_t left = large["host_bytes"].get<int64_t>() - large["host"]["activations"].get<int64_t>();
  CHECK(large["disk_bytes"] < state - left * 4 / 5);
  CHECK(large["disk_bytes_written_per_step"] >= large["disk_bytes"]);
  check_mentions(plan_large("llama_70b.json", "rtx4090", with_disk, host).output, {"disk arena", "TB a day"});
}

TEST_CASE("with tiles, Llama 8B fits half a million tokens on an H100, and its QLoRA 81,920 on a T4") {
  const auto check = [](const char* hardware, int tokens, const Words& more) {
    const Words settings = more + Words{fmt::format("data.sequence_length={}", tokens),
                                        "model.max_position_embeddings=524288", "train_batch_size=1"};
    CHECK(json_of(plan_large("llama_8b.json", hardware, settings, {"--json"}))["config"]["tile_mlp"] == true);
    check_refused(plan_large("llama_8b.json", hardware, settings + Words{"tile_mlp=false"}), {"no strategy fits"});
  };
  check("h100", 524288, {});
  check("t4", 81920, {"lora.r=16", "quantization=nf4"});
}

}  // namespace shardwise
