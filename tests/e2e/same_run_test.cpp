// A run is taken for the one in output_dir only if it is the same, and then goes on as that would have.
#include "e2e/workshop.h"

namespace shardwise {

// make_release_fixtures.py made them with that release's program.
TEST_CASE("runs that 358b838 saved under its defaults resume with the losses that they would have had") {
  const Json all = read_json_object(fixtures() / "runs-358b838/expected.json");
  for (const auto& [name, expected] : all.items()) {
    CAPTURE(name);
    const Scratch scratch;
    create_directory(scratch / "out");
    scratch.copy(fixtures() / "runs-358b838" / name, "out/checkpoint-2");
    const Words command = launcher(0) + Words{"train", fmt::format("runs-358b838/{}.json", name),
                                              "--set", "output_dir=" + (scratch / "out").string(),
                                              "--set", "save_steps=2"};
    require_success(run_process(command));
    // Today's checkpoint must hand the old defaults on.
    for (const char* later : {"final", "summary.json", "checkpoint-5", "checkpoint-6"})
      remove_all(scratch / "out" / later);
    check_mentions(run_process(command).output, {"after step 4"});
    const std::vector<Json> lines = lines_of(scratch / "out/metrics.jsonl");
    REQUIRE(lines.size() == expected.size());
    for (size_t at = 0; at < lines.size(); ++at) {
      for (const auto& [key, value] : expected[at].items()) {
        CAPTURE(at, key);
        CHECK(std::abs(lines[at].at(key).get<double>() - value.get<double>()) <= 2e-4 * value.get<double>());
      }
    }
    check_mentions(run_process(command).output, {"already finished"});
  }
}

TEST_CASE_METHOD(Workshop, "a shorter run, or one with other weights or data anywhere, is not the finished one") {
  trained({"num_train_epochs=3"});
  check_mentions(trained({"num_train_epochs=3"}), {"already finished"});
  for (const char* shorter : {"num_train_epochs=1", "num_train_epochs=2.9", "max_steps=2"})
    check_refused(train({shorter}), {"already at step 12"});
  SavedTensors tensors = load_tensors(scratch / "base");
  tensors.at("transformer.wte.weight").values.back() += 1;
  save_tensors(scratch / "base/model.safetensors", tensors);
  check_refused(train({"num_train_epochs=3"}), {"model.from has other starting weights"});

  // Beyond 64 MiB, and between the stretches that a sampled digest reads.
  std::vector<uint16_t> ids(33 << 20, 7);
  const Words large{"data.train=ids.bin", "max_steps=1", "output_dir=large"};
  scratch.write("ids.bin", bytes_of(ids));
  trained(large);
  ids[100'000] = 8;
  scratch.write("ids.bin", bytes_of(ids));
  check_refused(train(large), {"data.train gives other tokens"});
}

TEST_CASE_METHOD(Workshop, "the best checkpoint is recorded with its set, and checked before training") {
  // The held-out rows are unlike the others, so their loss rises.
  scratch.write("held.jsonl", R"({"prompt": "a", "completion": "XYZ XYZ XYZ"})");
  const Words keys{"data.eval=held.jsonl", "eval_steps=2", "save_steps=2", "data.sequence_length=16",
                   "optimizer.params.lr=0.05"};
  const Words best = keys + Words{"load_best_model_at_end=true"};
  trained(best + Words{"max_steps=12"});
  const Json chosen = read_json_object(scratch / "out/summary.json").at("best");
  const std::string name = "checkpoint-" + json_text(chosen["step"]);
  REQUIRE(chosen["step"] < 10);
  const auto go_on = [&](const char* copy, const std::function<void(const Path&)>& harm, const Words& more = {}) {
    harm(scratch.copy(scratch / "out", copy));
    return train(best + Words{"max_steps=14", std::string("output_dir=") + copy} + more);
  };

  require_success(go_on("no_log", [](const Path& folder) { remove(folder / "metrics.jsonl"); }));
  CHECK(read_json_object(scratch / "no_log/summary.json").at("best") == chosen);
  check_refused(go_on("damaged", [&](const Path& folder) { resize_file(folder / name / "rank-00000.safetensors", 9); }),
                {name, "resume_with_changes"});
  CHECK(exists(scratch / "damaged/final"));
  trained(best + Words{"max_steps=14", "output_dir=damaged", "resume_with_changes=true"});
  CHECK(read_json_object(scratch / "damaged/summary.json").at("best")["step"] >= 12);
  scratch.write("other.jsonl", rows(200, 202));
  check_refused(go_on("other_set", [](const Path&) {}, {"data.eval=other.jsonl"}), {"another evaluation set"});

  check_mentions(trained(best + Words{"max_steps=14", "output_dir=branch", "resume_from_checkpoint=out/checkpoint-12"}),
                 {"out/" + name});
  CHECK(load_tensors(scratch / "branch/final") == load_tensors(scratch / "out/final"));
  // Without the key, final/ is that of the last step, and so the run is not the finished one.
  check_mentions(trained(keys + Words{"max_steps=12"}), {"No step was left to train"});
  CHECK(load_tensors(scratch / "branch/final") != load_tensors(scratch / "out/final"));
}

TEST_CASE_METHOD(Workshop, "another seed does not redraw a fresh model's frozen weights") {
  const Words fresh{"model=null", R"(model={"vocab_size": 257, "n_embd": 4, "n_layer": 1, "n_head": 1})",
                    "freeze=*wte*", "resume_with_changes=true"};
  trained(fresh);
  check_refused(train(fresh + Words{"max_steps=6", "seed=1"}), {"drawn from the seed 42", "data.seed"});
  trained(fresh + Words{"max_steps=6", "data.seed=1"});
  CHECK(load_tensors(scratch / "out/final").at("transformer.wte.weight") ==
        load_tensors(scratch / "out/earlier-1/final").at("transformer.wte.weight"));
}

TEST_CASE_METHOD(Workshop, "a new run asks the hub for today's revision, and a resume and an adapter keep their own") {
  // The stand-in for `hf` has main in a file, and copies that commit's folder into the cache.
  permissions(scratch.write("bin/hf", R"sh(#!/bin/sh
    entry=$HF_HUB_CACHE/models--org--tiny commit=${6:-$(cat main)}
    mkdir -p "$entry/refs" "$entry/snapshots/$commit"
    [ -n "$6" ] || cp main "$entry/refs/main"
    cp "$commit"/$4 "$entry/snapshots/$commit" 2>/dev/null || true)sh"),
              std::filesystem::perms::owner_all);
  const Words online{"HF_HUB_OFFLINE=0", "HF_HUB_CACHE=hub",
                     fmt::format("PATH={}:{}", (scratch / "bin").string(), environment("PATH"))};
  trained({"output_dir=newer"});
  scratch.copy(scratch / "newer/final", "later");
  scratch.write("main", "base");
  const Words from_hub{"model.from=org/tiny", "lora.r=2"};
  check_mentions(run("train", from_hub, online).output, {"snapshots/base"});
  scratch.write("main", "later");
  check_mentions(run("train", from_hub + Words{"output_dir=new"}, online).output,
                 {"snapshots/later", "Trained 4 steps"});
  check_mentions(run("train", from_hub + Words{"max_steps=5"}, online).output, {"snapshots/base", "Trained 1 step"});
  scratch.copy(scratch / "out/final", "published");
  remove_all(scratch / "hub");
  require_success(shardwise({"export", "--merge", "published", "merged"}, online));
}

}  // namespace shardwise
