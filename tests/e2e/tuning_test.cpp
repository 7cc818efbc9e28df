// What users do with adapters and frozen weights beside training: resuming, evaluating, merging and generating.
#include <fmt/format.h>

#include "e2e/long_run.h"
#include "runtime/model.h"
#include "support/catch.h"

namespace shardwise {
namespace {

Exit export_to(const Path& source, const Path& target, const Words& more = {}) {
  return run_process(launcher(0) + Words{"export", source, target} + more);
}

// With a config that says nothing of tuning.
double loss_of_folder(const std::string& name, const Path& folder, const Words& more = {}, int ranks = 0) {
  return ProgramRun(ranks, {"eval", name + "/config.json"}, Words{"model.from=" + folder.string()} + more)
      .json("eval.json")
      .at("eval_loss");
}

double last_eval_loss(const Path& folder) { return lines_of(folder / "metrics.jsonl").back().at("eval_loss"); }

// Flips a bit far from the start of any tensor.
void damage_last_weight(const Path& model) {
  std::string bytes = text_of(model / "model.safetensors");
  bytes[bytes.size() - 4] ^= 1;
  write_file(model / "model.safetensors", bytes);
}

Words qlora_with_dropout() {
  return {R"(lora={"r": 4, "lora_dropout": 0.1, "modules_to_save": ["wte"]})", "quantization=nf4"};
}

}  // namespace

TEST_CASE("a run with frozen weights resumes bit for bit, and its checkpoint holds only what is trained") {
  const Words tuning = GENERATE(qlora_with_dropout(), Words{R"(freeze=["transformer.h.[0-2].*"])", "quantization=nf4"});
  const Words settings = tuning + Words{"reproducible=true"};
  const LongRun whole(settings);
  whole.run(2);
  const LongRun parted(settings);
  parted.run_to(4, 3, {"zero_optimization.stage=3"});
  parted.run(0, {"zero_optimization.stage=1"});
  CHECK(parted.outcome() == whole.outcome());

  const Json manifest = read_json_object(whole.folder / "checkpoint-10/manifest.json");
  int64_t elements = 0;
  for (const Json& tensor : manifest.at("tensors")) elements += Parameter{.shape = tensor.at("shape")}.elements();
  const Json plan = read_json_object(whole.folder / "summary.json").at("plan");
  CHECK(elements == plan.at("trained_parameters"));
  CHECK(2 * elements < plan.at("parameters"));
}

TEST_CASE("final, a checkpoint, its export and the merged model all give the run's loss") {
  const LongRun run(
      GENERATE(qlora_with_dropout(), Words{"lora={}"}, Words{"freeze=*.mlp.*", "quantization=nf4"}, Words{}));
  run.run(2, {"max_steps=3", "data.tokenizer=bytes"});
  const Path checkpoint = run.folder / "checkpoint-3";
  require_success(export_to(checkpoint, run.scratch / "exported"));
  CHECK(load_tensors(run.scratch / "exported") == load_tensors(run.folder / "final"));
  const bool is_adapter = exists(run.folder / "final/adapter_config.json");
  CHECK(exists(run.folder / "final/config.json") != is_adapter);
  require_success(export_to(is_adapter ? run.folder / "final" : checkpoint, run.scratch / "merged", {"--merge"}));
  for (const Path& folder : {run.folder / "final", checkpoint, run.scratch / "exported", run.scratch / "merged"}) {
    INFO(folder);
    CHECK(std::abs(loss_of_folder("tied", folder, {}, folder == checkpoint ? 2 : 0) - last_eval_loss(run.folder)) <
          1e-5);
  }

  const auto text_from = [](const Path& folder) {
    const Exit exit =
        run_process(launcher(0) + Words{"generate", "--model", folder, "--prompt", "1+1", "--max-new-tokens", "9"});
    require_success(exit);
    return exit.output;
  };
  CHECK(text_from(run.folder / "final") == text_from(run.scratch / "merged"));
  CHECK(text_from(checkpoint) == text_from(run.scratch / "merged"));
}

TEST_CASE("an adapter that PEFT wrote is evaluated and merged to PEFT's loss") {
  const auto [name, base] =
      GENERATE(std::pair("lora_untied", "qwen2"), std::pair("lora_gpt2", "tied"), std::pair("lora_bert", "bert"));
  const Path fixture = fixtures() / "tuning" / name;
  const Scratch scratch;
  const Path adapter = scratch.copy(fixture / "expected/final", "adapter");
  copy_file(fixture / "adapter/adapter_config.json", adapter / "adapter_config.json");
  require_success(export_to(adapter, scratch / "merged", {"--merge"}));
  for (const Path& folder : {adapter, scratch / "merged"})
    CHECK(std::abs(loss_of_folder(base, folder) - last_eval_loss(fixture / "expected")) < 2e-6);
  check_refused(export_to(adapter, scratch / "other"), {"is an adapter", "--merge"});
}

TEST_CASE("a QLoRA adapter is merged into the base as it was trained on, unless the command says otherwise") {
  const ProgramRun run(0, {"train", "tuning/qlora/config.json"}, {"max_steps=3"});
  require_success(run.exit);
  const Path adapter = run.folder / "final";
  require_success(export_to(adapter, run.scratch / "exact", {"--merge", "--quantization", "none"}));
  const Words length{"data.sequence_length=40"};
  const double on_exact_base = loss_of_folder("llama", adapter, length + Words{"quantization=none"});
  CHECK(std::abs(loss_of_folder("llama", run.scratch / "exact", length) - on_exact_base) < 1e-5);
  CHECK(std::abs(on_exact_base - last_eval_loss(run.folder)) > 1e-3);
  require_success(export_to(adapter, run.scratch / "half", {"--merge", "--dtype", "bf16"}));
  CHECK(read_json_object(run.scratch / "half/config.json").at("dtype") == "bfloat16");
}

TEST_CASE("a bitsandbytes folder trains as the weights that it holds do") {
  const Words lora{"lora={}", "max_steps=3", "data.sequence_length=9", "zero_optimization.stage=3"};
  const auto [base, folder] = GENERATE(std::pair("llama", "nf4_double"), std::pair("relu", "nf4_gpt2"));
  const Words command{"train", std::string(base) + "/config.json"};
  const Words from{fmt::format("model.from=tuning/{}", folder)};
  const ProgramRun packed(3, command, lora + from);
  const ProgramRun widened(3, command, lora + from + Words{"quantization=none"});
  check_mentions(packed.exit.output,
                 {folder == std::string("nf4_gpt2") ? "8 frozen layers in NF4" : "11 frozen layers in NF4"});
  const SavedTensors expected = widened.weights();
  for (const auto& [name, tensor] : packed.weights())
    CHECK(largest_difference(tensor.values, expected.at(name).values) < 1e-5);
  check_refused(ProgramRun(0, command, from).exit, {"model.from", "quantised", "`lora`"});
}

TEST_CASE("a base that has changed is refused, and one that has moved is not") {
  const Scratch scratch;
  const Path base = scratch.copy(fixtures() / "tied/model", "base");
  const LongRun run({"lora={}", "model.from=" + base.string()});
  run.run(0, {"max_steps=2"});
  const Path moved = scratch / "moved";
  rename(base, moved);
  check_refused(export_to(run.folder / "final", scratch / "lost", {"--merge"}), {base.string(), "--base"});
  require_success(export_to(run.folder / "final", scratch / "found", {"--merge", "--base", moved}));
  run.run(0, {"max_steps=3", "model.from=" + moved.string()});

  damage_last_weight(moved);
  check_refused(run.start(0, {"model.from=" + moved.string()}), {"model.from has other starting weights"});
  for (const char* trained : {"final", "checkpoint-3"})
    check_refused(export_to(run.folder / trained, scratch / "wrong", {"--merge"}), {"was trained on", "are not those"});
  CHECK_FALSE(exists(scratch / "wrong"));
  const ProgramRun named(
      0, {"eval", "tied/config.json"},
      {"model.from=" + moved.string(), "lora.from=" + (run.folder / "final").string(), "model.allow_other_base=true"});
  require_success(named.exit);
  check_mentions(named.exit.output, {"warning", "are not those"});
}

TEST_CASE("adapters on a fresh base are merged into the same fresh weights") {
  const LongRun run(
      {"lora={}", "model=null", R"(model={"n_embd": 12, "n_head": 2, "n_layer": 1, "vocab_size": 101})", "seed=7"});
  run.run(0, {"max_steps=2"});
  require_success(export_to(run.folder / "final", run.scratch / "merged", {"--merge"}));
  CHECK(std::abs(loss_of_folder("tied", run.scratch / "merged") - last_eval_loss(run.folder)) < 1e-5);
}

TEST_CASE("a mistake in freeze, lora or quantization is named") {
  const auto refused = [](const Words& settings, std::initializer_list<std::string> parts) {
    check_refused(ProgramRun(0, {"train", "qwen2/config.json"}, settings).exit, parts);
  };
  refused({"freeze=model.layers.0"}, {"matches no tensor", "\"model.layers.0.*\""});
  refused({"freeze=lm_head.*"}, {"tied to model.embed_tokens.weight"});
  refused({"freeze=*"}, {"nothing to train"});
  refused({"freeze=*.bias", "lora={}"}, {"freeze", "Leave one of the two out"});
  refused({"quantization=nf4"}, {"quantization", "`lora`"});
  refused({"quantization=int8"}, {"none or nf4"});
  refused({R"(lora.target_modules=["q_proj", "c_attn"])"}, {"no layer \"c_attn\"", "down_proj"});
  refused({R"(lora.target_modules=["lm_head"])"}, {"lm_head", "modules_to_save"});
  refused({"lora.target_modules=q_proj"}, {"no layer to adapt", "list"});
  refused({"lora.target_modules=(q_proj"}, {"no valid regular expression"});
  refused({R"(lora.modules_to_save=["lm_haed"])"}, {"Did you mean lm_head?"});
  refused({"lora.use_dora=true"}, {"lora.use_dora"});
  refused({"lora.from=tuning/lora_untied/adapter", "lora.r=8"}, {"lora.r is 8", "has 3"});
  refused({"lora.from=tuning/lora_untied/adapter", "lora.target_modules=all-linear"},
          {"lora.target_modules", "Leave the key out"});
  refused({"lora.from=tuning/qlora/adapter"}, {"has shape", "another model"});
  refused({"lora.from=qwen2/model"}, {"lora.from", "adapter_config.json"});
}

// Never remake this fixture: it stands for what users have stored.
TEST_CASE("a checkpoint of format version 2 resumes and merges") {
  const Path stored = fixtures() / "checkpoint-v2";
  const ProgramRun run(3, {"train", "tuning/qlora/config.json"}, {"resume_from_checkpoint=" + stored.string()});
  const SavedTensors weights = run.weights();
  const Path expected = fixtures() / "tuning/qlora/expected";
  for (const auto& [name, tensor] : load_tensors(expected / "final"))
    CHECK(largest_difference(weights.at(name).values, tensor.values) < 1e-4);
  require_success(export_to(stored, run.scratch / "merged", {"--merge", "--base", "llama/model"}));
  const double loss = lines_of(expected / "metrics.jsonl").at(4).at("eval_loss");
  CHECK(std::abs(loss_of_folder("llama", run.scratch / "merged", {"data.sequence_length=40"}) - loss) < 2e-5);
}

}  // namespace shardwise
