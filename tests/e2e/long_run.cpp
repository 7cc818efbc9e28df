#include "e2e/long_run.h"

#include "runtime/io/hash.h"
#include "support/back_end.h"
#include "support/catch.h"

namespace shardwise {

std::vector<Json> without_speed(std::vector<Json> lines) {
  for (Json& line : lines) {
    line.erase("tokens_per_s");
    line.erase("elapsed_s");
  }
  return lines;
}

LongRun::LongRun(const Words& its_settings)
    : settings(Words{"max_steps=10", "scheduler.params.total_num_steps=10", "data.shuffle=true", "eval_steps=1",
                     "model.attn_pdrop=0.1", "model.resid_pdrop=0.1", "train_micro_batch_size_per_gpu=2",
                     "output_dir=" + folder.string()} +
               (tests_gpu() ? Words{"device=cuda"} : Words{}) + its_settings) {}

Words LongRun::arguments(const Words& more) const {
  Words words{"train", "tied/config.json"};
  for (const std::string& assignment : settings + more) words.insert(words.end(), {"--set", assignment});
  return words;
}

const LongRun& LongRun::run(int ranks, const Words& more) const {
  require_success(start(ranks, more));
  return *this;
}

void LongRun::run_to(int step, int ranks, const Words& more) const {
  run(ranks, more + Words{"max_steps=" + std::to_string(step)});
  for (const char* name : {"final", "summary.json"}) remove_all(folder / name);
}

std::string LongRun::outcome() const {
  const Path adapter = folder / "final/adapter_model.safetensors";
  return json_text(without_speed(lines_of(folder / "metrics.jsonl"))) +
         hash_of(SteadyFile(exists(adapter) ? adapter : folder / "final/model.safetensors"));
}

Words LongRun::checkpoints() const {
  Words names;
  for (const Path& path : std::filesystem::directory_iterator(folder)) {
    if (path.filename().string().starts_with("checkpoint-")) names.push_back(path.filename().string().substr(11));
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace shardwise
