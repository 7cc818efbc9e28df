// The planner, hardware files and timelines, from the command line.
#include <fmt/format.h>

#include <set>

#include "e2e/long_run.h"
#include "support/catch.h"

namespace shardwise {
namespace {

Exit plan(const std::string& config, const Words& more) {
  return run_process(launcher(0) + Words{"plan", Path(CONFIGS) / config} + more);
}

Json planned(const std::string& config, const Words& more) {
  const Exit exit = plan(config, more + Words{"--json"});
  require_success(exit);
  return parse_own_json(exit.output);
}

// Returns the most device memory that it shows in use.
int64_t check_timeline(const Path& path, const std::string& label) {
  std::map<int, double> ends;
  std::set<std::string> names;
  int64_t peak = 0;
  const Json trace = read_json_object(path);
  for (const Json& event : trace.at("traceEvents")) {
    if (event.at("ph") == "M") names.insert(event["args"].at("name").get<std::string>());
    if (event["ph"] == "X") {
      CHECK(event.at("ts") >= ends[event.at("tid")]);
      ends[event["tid"]] = event["ts"].get<double>() + event.at("dur").get<double>();
    }
    if (event["name"] != "device bytes") continue;
    int64_t sum = 0;
    for (const int64_t bytes : event["args"]) sum += bytes;
    peak = std::max(peak, sum);
  }
  CHECK(ends.size() == 6);
  check_mentions(json_text(names), {label, "compute", "comm", "to_device", "to_host", "input"});
  return peak;
}

}  // namespace

TEST_CASE("Llama 8B is planned for one 16 GiB GPU and 70B for many") {
  const Json small = planned("benchmarks/llama_8b.json", {"--hardware", Path(CONFIGS) / "hardware/t4.json"});
  CHECK(small["parameters"] == 8'030'261'248);
  CHECK(small["device_bytes"] < int64_t{14} << 30);
  CHECK(small["host_bytes"] < int64_t{192} << 30);
  CHECK(small["config"]["fp16"]["enabled"] == true);
  CHECK(small["config"]["zero_optimization"]["offload_param"]["device"] == "cpu");
  for (const char* ranks : {"64", "512"}) {
    const Json large = planned("benchmarks/llama_70b.json", {"--hardware", "h100", "--ranks", ranks});
    CHECK(large["device_bytes"] <= int64_t{77} << 30);
    CHECK(large["config"]["train_batch_size"] == 512);
    // No step can be quicker than the matrix units allow.
    CHECK(large["predicted_step_s"] > large["flops_per_token"].get<double>() * 512 * 8192 / std::stod(ranks) / 989e12);
  }
}

TEST_CASE("several H100s each leave room for NCCL's buffers, and one alone does not") {
  const auto limit_on = [](const char* ranks) {
    return plan("benchmarks/llama_8b.json",
                {"--hardware", "h100", "--ranks", ranks, "--set", "strategy=manual", "--set", "train_batch_size=2"});
  };
  check_refused(limit_on("1"), {"only 77.00 GiB is left"});
  check_refused(limit_on("2"), {"only 74.00 GiB is left"});
}

TEST_CASE("Llama 8B with its state on the host is predicted to keep an RTX 4090 busy") {
  const Scratch scratch;
  Words arguments{"--hardware", "rtx4090", "--trace", scratch / "trace.json"};
  for (const char* assignment :
       {"strategy=manual", "train_batch_size=4", "train_micro_batch_size_per_gpu=4", "recompute.level=4",
        "zero_optimization.stage=3", "zero_optimization.offload_optimizer.device=cpu",
        "zero_optimization.offload_param.device=cpu", "host_memory_limit=256GiB"}) {
    arguments = arguments + Words{"--set", assignment};
  }
  const double step_seconds = planned("benchmarks/llama_8b.json", arguments).at("predicted_step_s");
  const Json trace = read_json_object(scratch / "trace.json");
  Json compute;
  double busy_seconds = 0;
  for (const Json& event : trace.at("traceEvents")) {
    if (event.at("ph") == "M" && event["args"].at("name") == "compute") compute = event.at("tid");
    if (event["ph"] == "X" && event["tid"] == compute) busy_seconds += event.at("dur").get<double>() / 1e6;
  }
  CHECK(busy_seconds <= step_seconds);
  CHECK(1 - busy_seconds / step_seconds <= 0.18);
}

TEST_CASE("where nothing fits the planner says how many ranks would") {
  const auto on = [](int ranks) {
    return plan("benchmarks/llama_70b.json", {"--hardware", "a100", "--ranks", std::to_string(ranks)});
  };
  const Exit exit = on(2);
  check_refused(exit, {"no strategy fits on 2 ranks", "GiB over", "It would fit on "});
  const int enough = std::stoi(exit.output.substr(exit.output.find("would fit on ") + 13));
  CHECK(on(enough).status == 0);
  CHECK(on(enough / 2).status == 2);
}

TEST_CASE("QLoRA fits Llama 8B into 4 GiB of a T4, and Llama 70B into one T4") {
  const auto on_t4 = [](const char* model, const char* host) {
    return Words{Path(CONFIGS) / "benchmarks" / model,
                 "--hardware",
                 "t4",
                 "--host-memory",
                 host,
                 "--set",
                 "data.sequence_length=2048",
                 "--set",
                 "train_batch_size=16"};
  };
  const Json small = planned("tuning/qlora.json", on_t4("llama_8b.json", "8GiB") + Words{"--set", "memory_limit=4GiB"});
  CHECK(small.at("trained_parameters") == 41'943'040);
  CHECK(small.at("device_bytes") <= int64_t{4} << 30);
  CHECK(small.at("host_bytes") <= int64_t{8} << 30);
  const Json large = planned("tuning/qlora.json", on_t4("llama_70b.json", "48GiB"));
  CHECK(large.at("device_bytes") <= int64_t{14} << 30);
  CHECK(large.at("host_bytes") <= int64_t{48} << 30);
}

TEST_CASE("advice counts a host's memory once, and says whether adapters would fit") {
  const auto on_t4 = [](const Words& more) {
    return plan("benchmarks/llama_8b.json", Words{"--hardware", "t4"} + more);
  };
  check_mentions(on_t4({}).output, {"assumes 192.00 GiB of RAM", "--host-memory"});
  for (const Words& host : {Words{"--host-memory", "64GiB"}, Words{"--set", "host_memory_limit=64GiB"}}) {
    check_refused(on_t4(host), {"RAM is what is short", "such hosts", "LoRA would fit here: --set lora.r=16",
                                "changes what is learnt"});
  }
  CHECK(on_t4({"--host-memory", "64GiB", "--ranks", "2"}).status == 2);
  CHECK(on_t4({"--host-memory", "64GiB", "--set", "lora.r=16"}).status == 0);
  const Words small{"--host-memory", "8GiB", "--set", "memory_limit=4GiB"};
  check_refused(on_t4(small), {"but QLoRA would: --set lora.r=16 --set quantization=nf4"});
  check_refused(on_t4(small + Words{"--set", "lora.r=16"}), {"QLoRA would fit here: --set quantization=nf4"});
  check_refused(on_t4({"--host-memory", "1GiB", "--set", "memory_limit=2GiB"}), {"Neither LoRA nor QLoRA"});
  check_refused(on_t4({"--host-memory", "plenty"}), {"--host-memory is \"plenty\""});
}

TEST_CASE("an automatic run explains its choice and keeps it when it resumes") {
  const LongRun run({"strategy=auto", "train_micro_batch_size_per_gpu=null", "recompute.no_recompute_layers=[1]",
                     "zero_optimization.stage=auto"});
  const int64_t free = ProgramRun(2, run.arguments()).json("summary.json")["plan"]["device_bytes"];
  const int64_t limit = free - 300'000;
  const Exit exit = run.start(2, {fmt::format("memory_limit={}", limit), "max_steps=4"});
  check_mentions(exit.output, {"predicted", "chosen  ", "runner-up"});
  const Json first = read_json_object(run.folder / "summary.json")["plan"];
  CHECK(first["device_bytes"] <= limit);
  CHECK(first["config"]["recompute"]["layers"][1] == 0);
  const ProgramRun repeated(2, {"train", run.folder / "resolved_config.json"});
  CHECK(without_speed(repeated.metrics()) == without_speed(lines_of(run.folder / "metrics.jsonl")));

  remove_all(run.folder / "final");
  check_mentions(run.start(2).output, {"earlier start", "Trained 6 steps"});
  CHECK(read_json_object(run.folder / "summary.json")["plan"]["device_bytes"] == first["device_bytes"]);
}

TEST_CASE("all ranks take the choice for the one with the least memory") {
  const LongRun run({"strategy=auto", "train_micro_batch_size_per_gpu=null"});
  const int64_t limit =
      ProgramRun(2, run.arguments()).json("summary.json")["plan"]["device_bytes"].get<int64_t>() - 300'000;
  const std::string prelude = fmt::format(R"(set -- "$@" --set memory_limit={})", limit);
  CHECK(run_process(launcher_with_odd_rank(prelude, {"--bind-to", "none"}, 2, 1) + run.arguments()).status == 0);
  CHECK(read_json_object(run.folder / "summary.json")["plan"]["device_bytes"] <= limit);
}

TEST_CASE("a step's timeline is written as measured and as predicted", "[gpu][several ranks]") {
  const LongRun run(
      {"zero_optimization.stage=3", "zero_optimization.offload_optimizer.device=cpu", "max_steps=2", "data.eval=null"});
  const std::string outcome = run.run(2, {"trace_step=2"}).outcome();
  const int64_t arena = read_json_object(run.folder / "summary.json")["plan"]["device_bytes"];
  Words command = run.arguments();
  command.front() = "plan";
  CHECK(run_process(launcher(0) + command +
                    Words{"--ranks", "2", "--set", "threads=1", "--trace", run.scratch / "trace.json"})
            .status == 0);
  for (const int64_t peak : {check_timeline(run.folder / "trace-2.json", "measured"),
                             check_timeline(run.scratch / "trace.json", "predicted")}) {
    CHECK(peak <= arena);
    CHECK(peak > arena * 9 / 10);
  }
  CHECK(outcome == LongRun(Words(run.settings.end() - 4, run.settings.end())).run(2).outcome());
}

TEST_CASE("calibrate writes a file that plan reads") {
  const Scratch scratch;
  const Path file = scratch / "this machine.json";
  CHECK(run_process(launcher(2) + Words{"calibrate", "--output", file, "--nvme-path", scratch.path()}).status == 0);
  CHECK(read_json_object(file).at("disk_write_bandwidth") > 1e6);
  CHECK(planned("quickstart.json", {"--hardware", file, "--ranks", "2"}).at("predicted_step_s") > 0);
  CHECK(planned("quickstart.json", {}).at("predicted_step_s").is_null());
  check_refused(plan("quickstart.json", {"--hardware", file, "--set", "device=cuda"}), {"device is", "calibrated"});
  check_refused(plan("quickstart.json", {"--hardware", "a200"}), {"a200", "a100"});
  check_refused(plan("quickstart.json", {"--hardware", "t4", "--set", "bf16.enabled=true"}), {"T4", "no bf16"});
  for (const auto& [key, cause] : {std::pair{"core", "Did you mean cores?"}, {"memory_bandwidth", "from 1 to"}}) {
    Json figures = read_json_object(file);
    figures[key] = 0;
    check_refused(plan("quickstart.json", {"--hardware", scratch.write("bad.json", json_text(figures))}),
                  {"bad.json", key, cause});
  }
}

}  // namespace shardwise
