// Writes a checkpoint in two phases: each rank its shard, and then rank 0 the manifest. With background saves a thread
// does each phase's work while training goes on, and only the agreement between them needs all ranks.
#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <string>

#include "runtime/io/json.h"
#include "sharding/training/training.h"

namespace shardwise {

// What a checkpoint holds beside the engine's state.
struct CheckpointContent {
  TrainingState state{};
  std::function<std::string(const std::string&)> exported_name{};  // that an export gives a tensor
  Json notes{};                                                    // the caller's own
  std::function<void(const Path&)> add_files{};                    // rank 0 may put more into the folder
};

// The caller's part. Rank 0 may call the first two from another thread.
struct CheckpointHooks {
  std::function<Path()> locate{};       // where the checkpoint belongs by now, since its parent may have been moved
  std::function<void()> when_safe{};    // once it is whole and durable
  std::function<void()> when_agreed{};  // once every rank knows that
};

// Every rank makes every call. The folder appears whole or not at all, and a failure anywhere is a SharedError.
class CheckpointWriter final : public PendingSave {
 public:
  CheckpointWriter(const Path& folder, Engine& engine, Communicator& communicator, CheckpointContent content,
                   CheckpointHooks hooks);

  bool is_busy() const override { return busy_; }
  bool advance() override;

 private:
  // Runs `work` on every rank, and cleans up if it fails on any.
  void together(const std::function<void()>& work) const;
  void start(std::function<std::string()> work);

  Path partial_;
  const Job& job_;
  Communicator& communicator_;
  CheckpointContent content_;
  CheckpointHooks hooks_;
  Json files_ = Json::object();
  bool publishing_ = false;
  std::atomic<bool> busy_ = false;
  std::future<std::string> work_;  // last, since it waits for a thread that uses the others
};

}  // namespace shardwise
