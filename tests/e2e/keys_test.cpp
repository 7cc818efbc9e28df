// That each key shows in a run.
#include <set>

#include "e2e/long_run.h"
#include "support/catch.h"

namespace shardwise {

TEST_CASE("every key that says what is learnt changes the run") {
  const auto outcome = [](const Words& assignments) {
    const ProgramRun run(0, {"train", "tied/config.json"}, assignments);
    return json_text(without_speed(run.metrics()));
  };
  const std::string fp16 = "fp16.enabled=true";
  const std::string overflows = "fp16.initial_scale_power=19";
  const std::string warmup = "scheduler.type=WarmupLR";
  std::set<std::string> outcomes;
  for (const Words& change :
       std::vector<Words>{{},
                          {"train_batch_size=6"},
                          {"gradient_clipping=0.1"},
                          {"optimizer.params.lr=0.01"},
                          {"optimizer.params.eps=0.01"},
                          {"optimizer.params.betas=[0.5,0.97]"},
                          {"optimizer.params.betas=[0.85,0.5]"},
                          {"optimizer.params.weight_decay=0"},
                          {"optimizer.params.bias_correction=false"},
                          {"optimizer.type=Adam", "optimizer.params.adam_w_mode=false"},
                          {"scheduler=null"},
                          {warmup},
                          {warmup, "scheduler.params.warmup_min_lr=1e-3"},
                          {warmup, "scheduler.params.warmup_max_lr=1e-3"},
                          {"scheduler.type=WarmupDecayLR"},
                          {"scheduler.params.warmup_num_steps=5"},
                          {"scheduler.params.total_num_steps=20"},
                          {"scheduler.params.warmup_type=linear"},
                          {"scheduler.params.warmup_min_ratio=0.5"},
                          {"scheduler.params.cos_min_ratio=0.5"},
                          {"bf16.enabled=true"},
                          {fp16},
                          {fp16, "fp16.loss_scale=4"},
                          {fp16, "fp16.loss_scale_window=2"},
                          {fp16, overflows},
                          {fp16, "fp16.initial_scale_power=21", "max_steps=16"},
                          {fp16, "fp16.initial_scale_power=21", "max_steps=16", "fp16.hysteresis=4"},
                          {"data.shuffle=true"},
                          {"data.shuffle=true", "seed=1"},
                          {"data.shuffle=true", "data_seed=2"},
                          {"data.sequence_length=7"},
                          {"data.train=tied/eval.bin", "data.eval_overlap=keep"},
                          {"data.eval=tied/train.bin", "data.eval_overlap=keep"},
                          {"max_steps=7"},
                          {"max_steps=null"},
                          {"max_steps=null", "num_train_epochs=1.5"},
                          {"eval_steps=3"},
                          {"eval_on_start=true"},
                          {"model.attn_pdrop=0.1"},
                          {"model.embd_pdrop=0.1"},
                          {"model.resid_pdrop=0.1"}}) {
    CAPTURE(change);
    CHECK(outcomes.insert(outcome(change)).second);
  }
}

}  // namespace shardwise
