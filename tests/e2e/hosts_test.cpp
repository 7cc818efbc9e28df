// Hosts and groups from the command line: checkpoints, the planner's choice, and what is refused.
#include "e2e/long_run.h"
#include "sharding/training/checkpoint.h"
#include "support/catch.h"

namespace shardwise {
namespace {

Exit plan_llama_8b(const Words& more) {
  return run_process(launcher(0) + Words{"plan", Path(CONFIGS) / "benchmarks/llama_8b.json"} + more);
}

}  // namespace

TEST_CASE("a reproducible run moves between hosts and sizes of groups with the same bits") {
  const Words settings{"reproducible=true", "train_micro_batch_size_per_gpu=1", "zero_optimization.stage=3"};
  const LongRun moved(settings);
  for (const auto& [hosts, group, step] : {std::tuple{"aabb", "2", "3"}, {"ababab", "3", "6"}, {"aaab", "0", "10"}}) {
    for (const char* name : {"final", "summary.json"}) remove_all(moved.folder / name);
    require_success(run_process(
        launcher_on_hosts(hosts) +
        moved.arguments({std::string("zero_optimization.shard_ranks=") + group, std::string("max_steps=") + step})));
  }
  CHECK(moved.outcome() == LongRun(settings).run(1).outcome());
}

TEST_CASE("a reader opens only the files of a checkpoint that hold what it asks for") {
  const LongRun run({"zero_optimization.stage=3", "max_steps=1", "scheduler=null", "train_micro_batch_size_per_gpu=1"});
  const Checkpoint checkpoint(run.run(3).folder / "checkpoint-1");
  const std::vector<Parameter> tensors = checkpoint.tensors(/*exported=*/false);
  std::vector<float> values(tensors.front().elements());
  checkpoint.master_weights(tensors)(0, 0, values);
  remove(checkpoint.folder() / "rank-00002.safetensors");
  const WeightSource source = checkpoint.master_weights(tensors);
  float first = NAN;
  source(0, 0, std::span(&first, 1));
  CHECK(first == values.front());
  const auto read_all = [&] {
    for (int index = 0; index < std::ssize(tensors); ++index) {
      values.resize(tensors[index].elements());
      source(index, 0, values);
    }
  };
  check_mentions(refusal_of(read_all), {"rank-00002"});
}

TEST_CASE("the planner takes groups on a slow network, and none on one host") {
  const auto chosen = [](const char* ranks) {
    const Scratch scratch;
    Json figures = read_json_object(Path(CONFIGS) / "hardware/h100.json");
    figures["network_bandwidth"] = 12.5e9;
    const Exit exit = plan_llama_8b({"--json", "--hardware", scratch.write("slow.json", json_text(figures)), "--ranks",
                                     ranks, "--set", "train_batch_size=512", "--set", "data.sequence_length=8192",
                                     "--set", "accumulation_wave=1", "--set", "zero_optimization.stage=3"});
    require_success(exit);
    return parse_own_json(exit.output);
  };
  const Json cluster = chosen("64");
  CHECK(cluster["config"]["zero_optimization"].at("shard_ranks") == 8);
  CHECK(relative_error(cluster.at("bytes_leaving_host_per_step"), 2 * 2 * 8.03e9 * 7 / 8) < 0.001);
  CHECK(cluster.at("predicted_mfu") > 0.2);
  CHECK(cluster.at("predicted_mfu") < 0.6);
  const Json host = chosen("8");
  CHECK(host["config"]["zero_optimization"].at("shard_ranks") == 0);
  CHECK(host.at("bytes_leaving_host_per_step") == 0);
}

TEST_CASE("a size of groups must divide the ranks, under either spelling") {
  const auto with = [](const std::string& assignment) {
    return plan_llama_8b({"--hardware", "h100", "--ranks", "16", "--set", "zero_optimization.stage=3", "--set",
                          "zero_optimization." + assignment});
  };
  check_refused(with("shard_ranks=6"), {"shard_ranks is 6", "16 ranks", "1, 2, 4, 8 or 16"});
  check_mentions(with("mics_shard_size=8").output,
                 {"stage 3 in groups of 8 ranks", "on 2 hosts", "leave a host", "% MFU"});
  check_refused(with("mics_shard_size=6"), {"mics_shard_size) is 6", "16 ranks"});
  const Exit unset = with("mics_shard_size=-1");
  require_success(unset);
  const auto choice = [](const Exit& exit) { return exit.output.substr(exit.output.find("\nstrategy")); };
  CHECK(choice(unset) == choice(with("mics_shard_size=null")));
}

}  // namespace shardwise
