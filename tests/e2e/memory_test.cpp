// The plan against the operating system's count, and the limits on it.
#include <unistd.h>

#include <iterator>
#include <sstream>

#include "e2e/program.h"
#include "support/catch.h"

namespace shardwise {
namespace {

// 45M parameters, so that the arenas dwarf the program.
struct LargerModel {
  Json plan(int ranks, const Words& more) const {
    const Exit exit =
        run_process(launcher(0) + Words{"plan", config, "--json", "--ranks", std::to_string(ranks)} + more);
    require_success(exit);
    return parse_own_json(exit.output);
  }

  Scratch scratch;
  Path config = scratch.write("run.json", R"({
    "model": {"vocab_size": 8000, "n_positions": 64, "n_embd": 640, "n_layer": 8, "n_head": 10},
    "data": {"train": "tied/train.bin"}, "train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "max_steps": 2, "threads": 1,
    "save_steps": 0})");
};

}  // namespace

TEST_CASE_METHOD(LargerModel, "peak RSS is the plan's arenas and plan foretells them") {
  const Words strategy = GENERATE(
      Words{"--set", "zero_optimization.stage=0"},
      Words{"--set", "zero_optimization.stage=3", "--set", "recompute.level=4"},
      Words{
          "--set",
          R"(zero_optimization={"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}})",
          "--set", "bf16.enabled=true"});
  const Words short_rows{"--set", "data.sequence_length=16"};
  const ProgramRun run(2, Words{"train", config} + strategy + short_rows);
  Json summary = run.json("summary.json");
  const int64_t arenas =
      summary["plan"].at("device_bytes").get<int64_t>() + summary["plan"].at("host_bytes").get<int64_t>();
  const int64_t resident = summary["measured"].at("peak_rss_bytes");
  CHECK(resident >= arenas);
  CHECK(resident <= arenas + arenas / 20 + (150 << 20));

  Json foretold = plan(2, strategy + short_rows);
  foretold.erase("config");
  summary["plan"].erase("config");
  CHECK(foretold == summary["plan"]);
}

TEST_CASE_METHOD(LargerModel, "no rank holds the whole model to load or save or resume or export it") {
  const Words llama{R"(model={"model_type": "llama", "vocab_size": 16000, "hidden_size": 640, "intermediate_size": 1536,
      "num_hidden_layers": 16, "num_attention_heads": 10, "tie_word_embeddings": true})",
                    "zero_optimization.stage=3", "max_steps=1", "data.sequence_length=4"};
  const Path bare = scratch.write(
      "bare.json", R"({"data": {"train": "tied/train.bin", "eval": "tied/eval.bin"}, "train_batch_size": 4})");
  const auto beyond_arenas = [](const Json& summary) {
    return summary["measured"].at("peak_rss_bytes").get<int64_t>() - summary["plan"].at("device_bytes").get<int64_t>() -
           summary["plan"].at("host_bytes").get<int64_t>();
  };
  const ProgramRun saving(4, {"train", bare}, llama);
  const auto model_bytes = static_cast<int64_t>(file_size(saving.folder / "final/model.safetensors"));
  CHECK(beyond_arenas(saving.json("summary.json")) < model_bytes / 4);
  const Json loading = ProgramRun(4, {"eval", bare}, llama + Words{"model.from=" + (saving.folder / "final").string()})
                           .json("eval.json");
  CHECK(beyond_arenas(loading) < model_bytes / 4);
  CHECK(loading["measured"].at("peak_rss_bytes") < model_bytes * 3 / 4);
  const ProgramRun resuming(4, {"train", bare},
                            llama + Words{"resume_from_checkpoint=" + (saving.folder / "checkpoint-1").string()});
  CHECK(beyond_arenas(resuming.json("summary.json")) < model_bytes / 4);
  const Words little_memory{"prlimit", "--data=" + std::to_string(model_bytes / 8)};
  CHECK(run_process(little_memory + launcher(0) + Words{"export", saving.folder / "checkpoint-1", scratch / "exported"})
            .status == 0);
}

TEST_CASE_METHOD(LargerModel, "plan needs no data and draws bars") {
  const Exit exit = run_process(launcher(0) + Words{"plan", config, "--ranks", "4", "--set", "data.train=gone.bin"});
  CHECK(exit.status == 0);
  check_mentions(exit.output, {"device arena", "optimizer", "activations", "host arena", "████", "collectives"});
  CHECK(plan(4, {"--eval"})["device"].at("optimizer") == 0);
}

TEST_CASE_METHOD(LargerModel, "a refusal shows the plan and settings that fit") {
  const Words limit =
      GENERATE(Words{"--set", "memory_limit=500MiB"}, Words{"--set", "memory_limit=130MiB"},
               Words{"--set", "host_memory_limit=64MiB", "--set", "zero_optimization.offload_optimizer.device=cpu"});
  const ProgramRun run(2, Words{"train", config} + limit);
  CHECK(run.exit.status == 2);
  check_mentions(run.exit.output, {"memory_limit is", "device arena", "parameters", "Each of these fits"});
  int suggestions = 0;
  std::istringstream lines(run.exit.output);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream text(line);
    Words words{std::istream_iterator<std::string>(text), {}};
    for (std::string& word : words) std::erase(word, '\'');
    if (words.empty() || words.front() != "--set") continue;
    CHECK(plan(2, limit + words)["config"].at("train_batch_size") == 8);
    ++suggestions;
  }
  CHECK(suggestions > 0);
}

TEST_CASE_METHOD(LargerModel, "the first advice on running out of memory is the planner's choice") {
  const Words limit{"--hardware", "t4", "--set", "memory_limit=400MiB", "--set", "train_micro_batch_size_per_gpu=null"};
  const std::string refusal = run_process(launcher(0) + Words{"plan", config, "--ranks", "2"} + limit).output;
  check_mentions(refusal, {"The best on", "predicted"});
  const size_t first = refusal.find("--set", refusal.find("The best on"));
  std::istringstream advice(refusal.substr(first, refusal.find('\n', first) - first));
  Words words{std::istream_iterator<std::string>(advice), {}};
  for (std::string& word : words) std::erase(word, '\'');
  CHECK(plan(2, limit + words).at("predicted_step_s") ==
        plan(2, limit + Words{"--set", "strategy=auto"}).at("predicted_step_s"));
}

TEST_CASE_METHOD(LargerModel, "a run beyond the host's memory is refused before it allocates") {
  const ProgramRun run(2, {"train", config}, {"model.n_embd=100000", "model.n_layer=10"});
  CHECK(run.exit.status == 2);
  check_mentions(run.exit.output, {"TiB", "is free", "for 2 ranks", "no strategy fits"});
}

TEST_CASE_METHOD(LargerModel, "memory that cannot be locked is reported once") {
  Words unprivileged{"prlimit", "--memlock=65536"};
  if (::geteuid() == 0) unprivileged = unprivileged + Words{"setpriv", "--bounding-set", "-ipc_lock"};
  const Exit exit =
      run_process(unprivileged + launcher(2) +
                  Words{"train", "tied/config.json", "--set", "zero_optimization.offload_optimizer.device=cpu", "--set",
                        "output_dir=" + (scratch / "out").string()});
  INFO(exit.output);
  CHECK(exit.status == 0);
  CHECK(occurrences(exit.output, "would not lock") == 1);
}

}  // namespace shardwise
