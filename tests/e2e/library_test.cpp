// train, evaluate and plan as calls: they return or throw, and leave the process as they found it.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>

#include "launch/run/calls.h"
#include "sharding/thread_ranks.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

Configs tiny_run(const Scratch& scratch, const std::vector<std::string>& more = {}) {
  Configs configs{{scratch.write("run.json", R"({
    "model": {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 16, "vocab_size": 64}, "device": "cpu", "threads": 1,
    "data": {"train": "random", "eval": "random", "max_eval_samples": 4}, "train_batch_size": 4, "max_steps": 6})")},
                  {"output_dir=" + (scratch / "out").string()}};
  configs.assignments.insert(configs.assignments.end(), more.begin(), more.end());
  return configs;
}

// What `work` writes to the standard output and to the standard error.
std::string printed_by(const Scratch& scratch, const std::function<void()>& work) {
  std::fflush(nullptr);
  const int file = ::open((scratch / "printed").c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  const std::array kept{::dup(STDOUT_FILENO), ::dup(STDERR_FILENO)};
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(file, stream);
  work();
  std::fflush(nullptr);
  ::dup2(kept[0], STDOUT_FILENO);
  ::dup2(kept[1], STDERR_FILENO);
  for (const int descriptor : {file, kept[0], kept[1]}) ::close(descriptor);
  return text_of(scratch / "printed");
}

}  // namespace

TEST_CASE("the library trains, evaluates and plans without printing, and gives back the signal handlers") {
  const Scratch scratch;
  const auto own_handler = +[](int /*number*/) {};
  const auto handler_before = std::signal(SIGUSR1, own_handler);
  Trainer trainer;
  std::vector<double> losses;
  std::string messages;
  const Observer observer{.on_message = [&](const std::string& text) { messages += text; },
                          .on_step = [&](const StepLog& log) { losses.push_back(log.loss); }};
  TrainingResult trained;
  EvaluationResult evaluated;
  PlanResult planned;
  CHECK(printed_by(scratch, [&] {
          trained = trainer.train(tiny_run(scratch), nullptr, observer);
          evaluated = trainer.evaluate(tiny_run(scratch, {"model.from=" + trained.final_folder}));
          planned = Trainer::plan(tiny_run(scratch));
        }).empty());
  CHECK(std::signal(SIGUSR1, handler_before) == own_handler);
  CHECK(printed_by(scratch, [&] { trainer.run({"control"}, {"--help"}); }).find("train") != std::string::npos);

  REQUIRE(losses.size() == 6);
  CHECK((trained.metrics == Metrics{{"loss", losses.back()}, evaluated.metrics.at(0)}));
  check_mentions(messages, {"Trained 6 steps", trained.final_folder});
  CHECK(planned.device_bytes == read_json_object(scratch / "out/summary.json")["plan"]["device_bytes"]);
  CHECK(trainer.train(tiny_run(scratch)).ending == TrainingResult::Ending::already_finished);
}

TEST_CASE("the library throws for bad input, and takes the next call") {
  const Scratch scratch;
  Trainer trainer;
  try {
    trainer.train(tiny_run(scratch, {"max_stepz=3"}));
    FAIL("it has trained");
  } catch (const Error& error) {
    CHECK((error.bad_input() && error.on_all_ranks()));
    check_mentions(error.what(), {"max_stepz"});
  }
  CHECK(trainer.train(tiny_run(scratch)).step == 6);
}

TEST_CASE("a run that is stopped by its observer or by a signal resumes in the next call") {
  const Scratch scratch;
  Trainer trainer;
  std::atomic<int64_t> step = 0;
  const bool by_signal = GENERATE(false, true);
  const Observer stopper{.on_step =
                             [&](const StepLog& log) {
                               step = log.step;
                               if (by_signal && log.step == 2) std::raise(SIGUSR1);
                             },
                         .should_stop = [&] { return !by_signal && step >= 2; }};
  const TrainingResult stopped = trainer.train(tiny_run(scratch), nullptr, stopper);
  CHECK(stopped.ending == TrainingResult::Ending::stopped);
  CHECK(stopped.step == 3);
  const TrainingResult resumed = trainer.train(tiny_run(scratch));
  CHECK(resumed.ending == TrainingResult::Ending::finished);
  const Scratch undisturbed;
  CHECK((resumed.metrics == trainer.train(tiny_run(undisturbed)).metrics));
}

TEST_CASE("an exception from rank 0's observer is thrown on every rank, and leaves no final/") {
  const Scratch scratch;
  const int64_t failing_step = GENERATE(0, 2, 6);
  const auto fail_at = [=](int64_t step) {
    if (step == failing_step) throw std::runtime_error("the observer has had enough");
  };
  const Observer observer{.on_message = [&](const std::string& /*text*/) { fail_at(0); },
                          .on_step = [&](const StepLog& log) { fail_at(log.step); }};
  const Configs configs = tiny_run(scratch);
  std::atomic<int> throwing = 0;
  on_ranks(2, [&](Communicator& communicator) {
    try {
      train(read_settings(configs, Command::train, communicator), {}, observer, communicator);
    } catch (const SharedError& error) {
      if (std::string_view(error.what()) == "the observer has had enough") ++throwing;
    }
  });
  CHECK(throwing == 2);
  CHECK_FALSE(exists(scratch / "out/final"));
}

}  // namespace shardwise
