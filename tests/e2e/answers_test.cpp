// BERT for question answering, from the command line. reference_test.cpp compares its training with transformers'.
#include <fmt/format.h>

#include "e2e/program.h"
#include "support/back_end.h"
#include "support/catch.h"

namespace shardwise {
namespace {

Words bert(const char* command) { return {command, "bert/config.json"}; }

}  // namespace

TEST_CASE("eval writes the spans that transformers finds", "[gpu]") {
  const Scratch scratch;
  const Path model = scratch.copy(fixtures() / "bert/expected/final", "model");
  copy_file(fixtures() / "bert/model/config.json", model / "config.json");
  const ProgramRun run(tests_gpu() ? 1 : 3, bert("eval"),
                       {"model.from=" + model.string(), "zero_optimization.stage=3", "train_micro_batch_size_per_gpu=2",
                        "accumulation_wave=2", tests_gpu() ? "device=cuda" : "device=cpu"});
  const double loss = lines_of(fixtures() / "bert/expected/metrics.jsonl").back().at("eval_loss");
  CHECK(std::abs(run.json("eval.json").at("eval_loss").get<double>() - loss) < 2e-5);
  const std::vector<Json> spans = lines_of(run.folder / "spans.jsonl");
  const std::vector<Json> expected = lines_of(fixtures() / "bert/expected/spans.jsonl");
  REQUIRE(spans.size() == expected.size());
  for (size_t row = 0; row < spans.size(); ++row) {
    CHECK(spans[row].at("row") == row);
    for (const char* key : {"start", "end", "score", "null_score"}) {
      CHECK(std::abs(spans[row].at(key).get<double>() - expected[row].at(key).get<double>()) < 2e-5);
    }
  }
}

TEST_CASE("micro-batches of 6 x 1 and 3 x 2 give the same losses") {
  const auto losses = [](int micro_batch) {
    const ProgramRun run(2, bert("train"),
                         {fmt::format("train_micro_batch_size_per_gpu={}", micro_batch), "zero_optimization.stage=2",
                          "model.hidden_dropout_prob=0.1", "model.attention_probs_dropout_prob=0.1"});
    CHECK(run.json("resolved_config.json").at("gradient_accumulation_steps") == 6 / micro_batch);
    std::vector<double> all;
    for (const Json& line : run.metrics())
      all.insert(all.end(), {line.value("loss", 0.0), line.value("grad_norm", 0.0)});
    return all;
  };
  CHECK(largest_difference(losses(6), losses(3)) < 2e-5);
}

TEST_CASE("the classic recipe fits four GPUs of 16 GB") {
  const Exit exit = run_process(launcher(0) + Words{"plan", Path(CONFIGS) / "bert_large_squad.json", "--set",
                                                    "model.from=null", "--hardware", "t4", "--ranks", "4", "--json"});
  require_success(exit);
  const Json plan = parse_own_json(exit.output);
  CHECK(plan["parameters"] == 334'094'338);  // transformers' count
  CHECK(plan["config"]["gradient_accumulation_steps"] == 2);
  CHECK(plan["device_bytes"] < int64_t{14} << 30);
}

TEST_CASE("a pre-trained BERT with old names gets a fresh head") {
  const Scratch scratch;
  const Path model = scratch.copy(fixtures() / "bert/model", "model");
  SavedTensors original = load_tensors(model);
  original.at("bert.embeddings.LayerNorm.bias").values[0] = 0;
  SavedTensors old{{"cls.predictions.bias", {{1}, {0}}}};
  for (const auto& [name, tensor] : original) {
    if (name.starts_with("qa_outputs")) continue;
    const std::string bare = name.substr(std::string_view("bert.").size());
    const bool of_norm = name.find("LayerNorm") != std::string::npos;
    old[of_norm ? bare.substr(0, bare.rfind('.')) + (name.ends_with("weight") ? ".gamma" : ".beta") : bare] = tensor;
  }
  save_tensors(model / "model.safetensors", old);
  const ProgramRun run(
      2, bert("train"),
      one_negligible_step() + Words{"model.from=" + model.string(), "train_micro_batch_size_per_gpu=3"});
  check_mentions(run.exit.output, {"no answer head", "fresh"});
  const SavedTensors saved = run.weights();
  REQUIRE(saved.size() == original.size());
  for (const auto& [name, tensor] : original)
    CHECK((largest_difference(saved.at(name).values, tensor.values) < 1e-29) != name.starts_with("qa_outputs"));
  CHECK(std::ranges::max(saved.at("qa_outputs.weight").values) > 0.01);
}

TEST_CASE("rows with answers may be padded or lack their answer") {
  const Scratch scratch;
  const auto evaluated = [&](const std::string& rows) {
    const ProgramRun run(0, bert("eval"), {"data.eval=" + scratch.write("rows.jsonl", rows).string()});
    return std::pair(run.json("eval.json").at("eval_loss"), lines_of(run.folder / "spans.jsonl"));
  };
  const auto plain = evaluated(
      R"({"input_ids": [5, 6, 7, 8], "token_type_ids": [0, 1, 1, 1], "start_positions": 1, "end_positions": 2})");
  CHECK(plain ==
        evaluated(
            R"({"input_ids": [5, 6, 7, 8, 0], "token_type_ids": [0, 1, 1, 1, 0], "attention_mask": [1, 1, 1, 1, 0],)"
            R"( "start_positions": 1, "end_positions": 2})"));
  const auto unknown = evaluated(R"({"input_ids": [5, 6, 7, 8], "token_type_ids": [0, 1, 1, 1]})");
  CHECK(unknown.first.is_null());
  CHECK(unknown.second == plain.second);
}

TEST_CASE("wrong rows with answers are refused") {
  const Scratch scratch;
  const auto train_on = [&](const char* name, const std::string& rows) {
    return ProgramRun(0, bert("train"),
                      {"data.train=" + scratch.write(name, rows).string(), "data.sequence_length=3", "data.eval=null"})
        .exit;
  };
  const auto with = [&](const std::string& fields) {
    return train_on("rows.jsonl", R"({"input_ids": [1, 2, 3])" + fields + "}");
  };
  check_refused(with(R"(, "start_positions": 1, "end_positions": 3)"), {"line 1", "end_positions is 3", "1 to 2"});
  check_refused(with(R"(, "start_positions": 2, "end_positions": 1)"), {"end_positions is 1"});
  check_refused(with(R"(, "start_positions": 1)"), {"end_positions is missing"});
  check_refused(with(R"(, "token_type_ids": [0, 1, 2])"), {"token_type_ids[2] is 2"});
  check_refused(with(R"(, "attention_mask": [0, 1, 1])"), {"Pad on the right"});
  check_refused(with(""), {"nothing to train on"});
  check_refused(train_on("rows.jsonl", R"({"input_ids": [1, 2, 3, 4]})"), {"row 1 has 4 tokens", "windows"});
  check_refused(train_on("text.txt", "some text"), {"text.txt", "start_positions"});
  check_refused(run_process(launcher(0) + Words{"generate", "--model", "bert/model", "--prompt", "a"}),
                {"writes no text"});
}

}  // namespace shardwise
