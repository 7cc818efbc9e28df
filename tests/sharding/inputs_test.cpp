// How a step gets its samples, and how requests to stop reach all ranks.
#include <atomic>

#include "sharding/thread_ranks.h"
#include "sharding/trial.h"
#include "support/back_end.h"
#include "support/catch.h"

namespace shardwise {
namespace {

// Counts the reads of each sample, and can misstate how many of its tokens are masked.
struct WatchedRows final : Samples {
  explicit WatchedRows(std::shared_ptr<const Samples> its_rows) : rows(std::move(its_rows)), reads(rows->count()) {}

  int64_t count() const override { return rows->count(); }
  SampleShape shape(int64_t index) const override {
    SampleShape shape = rows->shape(index);
    shape.masked = std::clamp<int64_t>(shape.masked + masked_error, 0, shape.tokens);
    return shape;
  }
  void read(int64_t index, const NamedTensors& inputs) const override {
    ++reads[index];
    rows->read(index, inputs);
  }

  std::shared_ptr<const Samples> rows;
  mutable std::vector<std::atomic<int>> reads;
  int64_t masked_error = 0;
};

class CountedExchanges final : public Communicator {
 public:
  explicit CountedExchanges(Communicator& all) : all_(all) {}

  int rank() const override { return all_.rank(); }
  int ranks() const override { return all_.ranks(); }
  std::vector<int> local_ranks() const override { return all_.local_ranks(); }
  void transfer(const Round& round) override { all_.transfer(round); }
  void transfer_on_host(const Round& round) override {
    ++exchanges;
    all_.transfer(round);
  }
  [[noreturn]] void abort(int status) override { std::_Exit(status); }

  int exchanges = 0;

 private:
  Communicator& all_;
};

}  // namespace

TEST_CASE("a micro-batch that was read ahead is not read again, unless an evaluation came between") {
  Trial trial = Trial(tiny_gpt2(0.1F, 1)).on(GENERATE(1, 2), 3, 2);
  const auto watched = std::make_shared<WatchedRows>(trial.samples);
  trial.samples = watched;
  const Result straight = trial.run();
  CHECK(std::ranges::all_of(watched->reads, [](int reads) { return reads == 1; }));

  trial.settings.eval_steps = 1;
  CHECK(trial.run().same_bits(straight));
  CHECK(watched->reads[0] == 2);
  CHECK(watched->reads[12] == 3);
}

TEST_CASE("too low a count of masked tokens changes no result, and too high a one is refused") {
  Trial trial = Trial(tiny_gpt2(0, 1)).on(1, 0, 3);
  const auto watched = std::make_shared<WatchedRows>(trial.samples);
  trial.samples = watched;
  const Result exact = trial.run();
  watched->masked_error = -1000;
  check_agreement(trial.run(), exact);
  watched->masked_error = 1;
  check_mentions(refusal_of([&] { trial.run(); }), {"masked tokens, but fewer have no_target"});
}

TEST_CASE("one rank's request stops all, and steps make no exchange of their own for it") {
  const Trial trial = Trial(tiny_gpt2(0, 1)).on(2, 3, 1, 2);
  std::array<std::vector<int>, 2> exchanges;  // by rank, after each step
  std::array<int64_t, 2> saved_at{};
  on_ranks(2, [&](Communicator& all) {
    CountedExchanges communicator(all);
    const int rank = all.rank();
    const Job job = trial.job(rank);
    const auto device = make_test_device(1);
    std::atomic<bool> stop = false;
    Engine engine(job, compile(job), *device, communicator);
    engine.load(trial.source);
    const LoopHooks observer{.on_step = [&](const StepReport& report) {
      exchanges.at(rank).push_back(communicator.exchanges);
      stop = rank == 1 && report.step >= 4;
    }};
    run_training_loop(engine, *trial.samples, nullptr, trial.settings, observer,
                      {.save =
                           [&](const TrainingState& state) {
                             saved_at.at(rank) = state.step;
                             return nullptr;
                           },
                       .stop_requested = [&] { return stop.load(); }});
  });
  CHECK(saved_at == std::array<int64_t, 2>{5, 5});
  CHECK(exchanges[0] == std::vector(5, exchanges[0].at(0)));
}

}  // namespace shardwise
