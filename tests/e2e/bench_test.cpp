// `shardwise bench`, random tokens, and shipped configs by name. No case asserts a speed.
#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <regex>

#include "e2e/program.h"
#include "support/catch.h"

namespace shardwise {
namespace {

// In a folder of the test's own.
Exit run_in(const Scratch& folder, const Words& launch, const Words& arguments) {
  return run_process(Words{"env", "--chdir", folder.path()} + launch + arguments);
}

Words with_settings(Words arguments, const Words& assignments) {
  for (const std::string& assignment : assignments) arguments.push_back("--set=" + assignment);
  return arguments;
}

Words small_gpt(const char* command, const Words& more = {}) {
  return with_settings({command, "quickstart"},
                       Words{"model.n_layer=2", "model.n_embd=32", "model.n_head=2", "data.sequence_length=16",
                             "bf16.enabled=false", "train_micro_batch_size_per_gpu=2"} +
                           more);
}

Words quick_bench(const Words& assignments = {}) {
  return small_gpt("bench", assignments) + Words{"--steps=3", "--hardware=cpu"};
}

Json cases_of(const Words& launch, const Words& arguments) {
  const Scratch folder;
  const Exit exit = run_in(folder, launch, arguments + Words{"--json"});
  require_success(exit);
  CHECK(is_empty(folder.path()));
  return parse_json(exit.output, "the output").at("cases");
}

bool has_line(const Exit& exit, const std::string& pattern) {
  return std::regex_search(exit.output, std::regex("(^|\n)" + pattern + "\n"));
}

}  // namespace

TEST_CASE("bench times each variant on each number of ranks, and its figures follow from the steps") {
  const Json cases =
      cases_of(launcher(0), quick_bench({"zero_optimization.stage=1,3", "threads=1"}) + Words{"--ranks=4,1,2"});
  REQUIRE(cases.size() == 6);
  // Two blocks and a head, forward and backward, with half of attention's 16 x 16 scores.
  constexpr double flops_per_token = 6 * (2 * 12 * 32 * 32 + 257 * 32) + 2 * 6 * 32 * 16;
  for (int index = 0; index < 6; ++index) {
    const Json& row = cases[index];
    const int ranks = 1 << index % 3;
    CHECK(row["ranks"] == ranks);
    CHECK(row["set"] == Json{{"zero_optimization.stage", index < 3 ? 1 : 3}});
    const std::vector<double> seconds = row.at("steps_s");
    REQUIRE(seconds.size() == 3);
    const double mean = std::accumulate(seconds.begin(), seconds.end(), 0.0) / 3;
    const double squares = std::inner_product(seconds.begin(), seconds.end(), seconds.begin(), 0.0);
    const double speed = ranks * 2 * 16 / mean;
    const int cores = std::min(ranks, 2);  // the hardware file has two, of 125 GFLOP/s each
    CHECK(relative_error(row["tokens_per_s"], speed) < 1e-9);
    CHECK(relative_error(row["spread"], std::sqrt((squares - 3 * mean * mean) / 2) / mean) < 1e-4);
    CHECK(relative_error(row["mfu"], speed * flops_per_token / (125e9 * cores)) < 1e-9);
    CHECK(relative_error(row["scaling_efficiency"],
                         speed / cores / cases[index / 3 * 3]["tokens_per_s"].get<double>()) < 1e-9);
  }

  // The last case is the job that `plan` describes and `train` runs.
  const Words same{"data.train=random", "threads=1", "max_steps=2", "scheduler=null", "hardware=cpu"};
  const Json trained = ProgramRun(4, small_gpt("train", same)).json("summary.json");
  for (const char* key : {"collectives_per_step", "bytes_sent_per_step"})
    CHECK(cases[5][key] == trained["measured"][key]);
  CHECK(cases[5]["predicted_step_s"] == trained["plan"]["predicted_step_s"]);
  CHECK(cases[5]["host_memory"]["planned_bytes"] ==
        trained["plan"]["device_bytes"].get<int64_t>() + trained["plan"]["host_bytes"].get<int64_t>());
}

TEST_CASE("each case of bench has a peak of memory of its own") {
  const Json cases = cases_of(launcher(0), quick_bench({"model.vocab_size=262144,257"}));
  const auto bytes = [&](int index, const char* key) { return cases[index]["host_memory"][key].get<double>(); };
  REQUIRE(bytes(0, "planned_bytes") > 128 << 20);
  CHECK(relative_error(bytes(0, "peak_bytes") - bytes(1, "peak_bytes"),
                       bytes(0, "planned_bytes") - bytes(1, "planned_bytes")) < 0.15);
}

TEST_CASE("a case that does not fit is a row, and one that is refused is an error after the others have run") {
  const Scratch folder;
  const std::string strategy = GENERATE("strategy=manual", "strategy=auto");
  const Exit small = run_in(folder, launcher(2), quick_bench({strategy, "memory_limit=1KiB,1GiB"}));
  require_success(small);
  INFO(small.output);
  CHECK(has_line(small, "1KiB +2  does not fit: .*"));
  CHECK(has_line(small, "1GiB +2 +4 x 16 .* 100% .*"));

  const Exit odd = run_in(folder, launcher(4), quick_bench({strategy, "train_batch_size=8"}) + Words{"--ranks=3,4"});
  check_refused(odd, {"on 3 ranks: ", "train_batch_size"});
  CHECK(has_line(odd, " +3  refused: .*train_batch_size.*"));
  CHECK(has_line(odd, " +4 +8 x 16 .*"));
}

TEST_CASE("bench refuses bad arguments before it times anything") {
  const Scratch folder;
  const auto refused = [&](const Words& launch, const Words& arguments, const char* cause) {
    const Exit exit = run_in(folder, launch, arguments);
    check_refused(exit, {cause});
    CHECK(occurrences(exit.output, "tokens/s") == 0);
  };
  refused(launcher(0), quick_bench({"zero_optimization.stage=1,7"}), "zero_optimization.stage is 7");
  refused(launcher(0), quick_bench({"zero_optimization.stag=1,2"}), "Did you mean");
  refused(launcher(0), quick_bench({"max_steps=500"}), "from --steps");
  refused(launcher(0), quick_bench({"data.train=chats.jsonl"}), "bench reads no data");
  refused(launcher(0), quick_bench({"dataset_name=chats.jsonl"}), "bench reads no data");
  refused(launcher(0), quick_bench({"save_in_background=true,false"}), "writes nothing");
  refused(launcher(0), quick_bench() + Words{"--ranks=1,0"}, "--ranks");
  refused(launcher(2), quick_bench() + Words{"--ranks=1,4"}, "has already started 2 ranks");
}

TEST_CASE("bench measures a processor that has no hardware file, while a rank that it does not need waits") {
  const Scratch folder;
  const Exit exit = run_in(folder, launcher(2),
                           small_gpt("bench", {"fp16.loss_scale=8", "data.train=random", "stall_timeout=3"}) +
                               Words{"--ranks=1", "--steps=1"});
  require_success(exit);
  check_mentions(exit.output, {"in a calibration", "n/a", "--set fp16.loss_scale has no effect"});
}

TEST_CASE("bench says beforehand that a case will take long, and names a hardware file that does not suit") {
  const Scratch folder;
  Json slow = read_json_object(Path(CONFIGS) / "hardware/cpu.json");
  slow["matrix_flops"]["fp32"] = 1e4;
  write_json(folder / "slow.json", slow);
  check_mentions(run_in(folder, launcher(0), small_gpt("bench") + Words{"--hardware=slow.json"}).output,
                 {"is predicted to take"});
  CHECK(occurrences(run_in(folder, launcher(0), quick_bench()).output, "is predicted to take") == 0);
  check_refused(run_in(folder, launcher(0), small_gpt("bench") + Words{"--hardware=h100"}),
                {"--hardware: hardware is \"h100\""});
}

TEST_CASE("bench runs across hosts") {
  const Json cases = cases_of(launcher_on_hosts("aabb"), quick_bench() + Words{"--ranks=2,4"});
  CHECK(cases[0]["bytes_leaving_host_per_step"] == 0);
  CHECK(cases[1]["bytes_leaving_host_per_step"] > 0);
  CHECK(cases[1]["bytes_leaving_host_per_step"] == cases[1]["plan"]["bytes_leaving_host_per_step"]);
}

TEST_CASE("bench needs neither the weights nor the data of a config") {
  const std::string name = GENERATE("bert", "qwen3");
  const Scratch model;
  copy_file(fixtures() / name / "model/config.json", model / "config.json");
  const Path best = model.write("best.json", R"({"load_best_model_at_end": true})");
  const Words arguments =
      with_settings({"bench", fixtures() / name / "config.json", best, "--steps=2", "--hardware=cpu"},
                    {"model.from=" + model.path().string()});
  const Json cases = cases_of(launcher(0), name == "bert" ? arguments : arguments + Words{"qlora"});
  CHECK(cases[0]["status"] == "measured");
  CHECK((cases[0]["plan"]["trained_parameters"] == cases[0]["plan"]["parameters"]) == (name == "bert"));
}

TEST_CASE("bench waits for a loss scale to settle, and reports one that never does") {
  const Json settled = cases_of(launcher(0), quick_bench({"fp16.enabled=true", "fp16.initial_scale_power=30"}));
  CHECK(settled[0]["steps_s"].size() == 3);
  const Scratch folder;
  const Exit never = run_in(folder, launcher(0), quick_bench({"fp16.enabled=true", "fp16.loss_scale=1e12"}));
  CHECK(never.status == 1);
  CHECK(has_line(never, " +1  failed: .*not finite.*"));
}

TEST_CASE("bench keeps to the GPUs where there are more ranks than those", "[.emulated]") {
  const Scratch folder;
  const Words arguments = small_gpt("bench", {"model.n_layer=1"}) + Words{"--steps=1", "--ranks=1,2,4,8"};
  const Json cases = cases_of(Words{"EMULATED_GPUS=8"} + launcher(0), arguments);
  REQUIRE(cases.size() == 4);
  for (const Json& row : cases) {
    CHECK(row["device"].get<std::string>().starts_with("cuda"));
    CHECK(row["gpu_memory"]["planned_bytes"] == row["plan"]["device_bytes"]);
    CHECK(row["gpu_memory"]["peak_bytes"] >= row["gpu_memory"]["planned_bytes"]);
    CHECK(row["bytes_sent_per_step"] == row["plan"]["bytes_sent_per_step"]);
  }
  const Exit few = run_in(folder, Words{"EMULATED_GPUS=2"} + launcher(0), arguments);
  check_refused(few, {"2 visible GPUs for 4 ranks"});
  check_mentions(few.output, {"peak GPU"});
  CHECK(has_line(few, " +2 +4 x 16 .*"));
}

TEST_CASE("random tokens follow from the seed, and there is nothing in them to learn") {
  const auto metrics = [](int ranks, const char* seed) {
    return ProgramRun(ranks, small_gpt("train", {"data.train=random", "data.eval=random", "train_batch_size=16",
                                                 "max_steps=60", "reproducible=true", "logging_steps=1", seed}))
        .metrics();
  };
  const std::vector<Json> one = metrics(0, "seed=1");
  CHECK(one.back()["eval_loss"] == metrics(2, "seed=1").back()["eval_loss"]);
  CHECK(one.back()["eval_loss"] != metrics(0, "seed=2").back()["eval_loss"]);
  CHECK(std::abs(one.back()["eval_loss"].get<double>() - std::log(257)) < 0.05);

  const Scratch folder;
  folder.write("random", std::string(100, 'a'));
  check_refused(run_in(folder, launcher(0), small_gpt("train", {"data.train=random"})), {"./random"});
  require_success(run_in(folder, launcher(0), small_gpt("train", {"data.train=./random", "max_steps=3"})));
}

TEST_CASE("a shipped config is found by name from any folder, and a file of the user's own wins") {
  const Scratch folder;
  const auto stage = [&](const char* name) {
    const Exit exit = run_in(folder, launcher(0), {"plan", "collectives", name, "--json"});
    require_success(exit);
    return parse_json(exit.output, "the output")["config"]["zero_optimization"]["stage"];
  };
  for (const char* name : {"stage1", "stage1.json", "strategies/stage1", "configs/strategies/stage1.json"})
    CHECK(stage(name) == 1);
  check_refused(run_in(folder, launcher(0), {"train", "quickstart", "stage1.json"}), {"no such file", "write stage1."});
  check_refused(run_in(folder, launcher(0), {"bench", "gpt1.3b"}), {"Did you mean gpt_1.3b?"});
  check_refused(run_in(folder, launcher(0), {"plan", "./stage1.json"}), {"./stage1.json"});
  folder.write("stage1.json", R"({"zero_optimization": {"stage": 2}})");
  CHECK(stage("stage1.json") == 2);

  const Exit trained = run_in(folder, launcher(0), small_gpt("train", {"data.train=random", "max_steps=3"}));
  check_mentions(trained.output, {"configs    <shipped>/quickstart.json", "runs/quickstart/final"});
}

TEST_CASE("each benchmark config fits a 16 GB card, or has a form that does") {
  for (const Path& path : std::filesystem::directory_iterator(Path(CONFIGS) / "benchmarks")) {
    const std::string name = path.stem();
    if (name == "scaled_down" || exists(path.parent_path() / (name + "_16gb.json"))) continue;
    require_success(run_process(launcher(0) + Words{"plan", name, "--hardware=t4", "--host-memory=48GiB"}));
  }
}

}  // namespace shardwise
