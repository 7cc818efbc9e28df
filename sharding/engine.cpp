#include "sharding/engine.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/error.h"
#include "runtime/numerics/random.h"
#include "sharding/packing.h"
#include "sharding/prefixes.h"
#include "sharding/schedule/gathers.h"
#include "sharding/schedule/schedule.h"

namespace shardwise {
namespace {

constexpr uint8_t failure_request = UINT8_MAX;  // It outranks any request of the caller.

template <class Compile>
Programs write_programs(const Job& job, const Compile& finish) {
  Programs programs{
      .load = finish(load_plan(job)), .refresh = finish(refresh_plan(job)), .evaluate = finish(evaluation_plan(job))};
  if (job.mode() == Mode::train) {
    programs.train = finish(training_plan(job));
    for (const int64_t count : planned_accumulations(job.strategy)) {
      if (count < job.strategy.batch.accumulation) programs.shorter_steps[count] = finish(training_plan(job, count));
    }
    programs.save = finish(save_plan(job));
    programs.load_states = finish(load_states_plan(job));
    programs.save_state = finish(save_state_plan(job));
  }
  return programs;
}

// Ranks whose collectives differ would hang or mix up their data.
void check_same_collectives(const Programs& programs, Communicator& communicator) {
  std::string hashes;
  for (const Program* program : {&programs.refresh, &programs.evaluate, &programs.train, &programs.save}) {
    hashes += fmt::format("{:016x}", program->plan.collective_hash());
  }
  const bool differs = broadcast_text(communicator, hashes) != hashes;
  const std::string other = first_text(communicator, differs ? std::to_string(communicator.rank()) : "");
  if (other.empty()) return;
  throw SharedError(fmt::format("rank {} planned other collectives than rank 0. Give every rank the same configs, "
                                "model and version of shardwise.",
                                other),
                    /*bad_input=*/true);
}

Outcome outcome_of(const LossSums& sums, const Traffic& traffic) {
  return {.loss = sums.loss(),
          .tokens = sums.counted(Divisor::tokens),
          .targets = sums.targets(),
          .traffic = traffic,
          .terms = sums.means()};
}

}  // namespace

Forecast Programs::forecast() const {
  const Plan& repeated = (train.plan.ops.empty() ? evaluate : train).plan;
  Forecast all{.traffic = repeated.traffic(),
               .disk_traffic = repeated.disk_traffic(),
               .bytes_leaving_host = repeated.bytes_leaving_host()};
  std::vector programs{&load, &refresh, &evaluate, &train, &save, &load_states, &save_state};
  for (const auto& [count, program] : shorter_steps) programs.push_back(&program);
  for (const Program* program : programs) {
    // Measured from how the peak resident size grows with the number of ops. It covers names, regions, calls and waits.
    constexpr int64_t bytes_per_op = 1100;
    all.memory.cover(program->placement.memory);
    all.plan_bytes += std::ssize(program->plan.ops) * bytes_per_op;
  }
  return all;
}

Forecast forecast(const Job& job) {
  const auto without_waits = [](Plan plan) {
    Placement placement = place(plan);
    return Program{std::move(plan), std::move(placement)};
  };
  return write_programs(job, without_waits).forecast();
}

Programs compile(const Job& job) {
  return write_programs(job, [](Plan plan) { return compile(std::move(plan)); });
}

Engine::Engine(const Job& job, Programs programs, Device& device, Communicator& communicator, Disk* disk,
               std::shared_ptr<DeferredFailure> failure)
    : job_(job),
      communicator_(communicator),
      failure_(failure ? std::move(failure) : std::make_shared<DeferredFailure>(job.ranks)),
      programs_(std::move(programs)),
      executor_(device, communicator, programs_.forecast().memory, disk) {}

void Engine::load(const WeightSource& source, const Nf4Source& packed) {
  check_same_collectives(programs_, communicator_);
  fail_together(communicator_, [&] {
    executor_.run(programs_.load, StartingWeights{source, packed});
    finish();
  });
}

void Engine::load_states(const StateReader& reader) {
  fail_together(communicator_, [&] {
    executor_.run(programs_.load_states, reader);
    finish();
  });
}

void Engine::finish_together() {
  finish();
  failure_->throw_together(communicator_);
}

StepArguments Engine::own_share(const Samples& samples, std::vector<Rows> all, int64_t count) const {
  expect(std::ssize(all) <= count * job_.ranks, "a batch is larger than its plan");
  all.resize(count * job_.ranks);
  StepArguments arguments{.samples = &samples};
  for (size_t index = job_.rank; index < all.size(); index += job_.ranks)
    arguments.micro_batches.push_back(as_tree(std::move(all[index]), samples));
  return arguments;
}

// The launches need the tree's sizes, so the samples are read here already, and again in the step.
Rows Engine::as_tree(Rows rows, const Samples& samples) const {
  if (job_.strategy.shares_prefixes) failure_->attempt([&] { share_prefixes(rows, samples, job_.model); });
  return rows;
}

Rows Engine::first_of_next_step(const Batch& batch) const {
  const Strategy& strategy = job_.strategy;
  const int64_t first = batch.first + batch.count;
  const int64_t end = first + batch.next_count;
  // Without packing, the samples of other ranks need not be looked at.
  const std::vector<Rows> all =
      strategy.packs() ? deal_step(batch.samples, first, end, strategy, job_.ranks, job_.model.inputs)
                       : deal_in_order(batch.samples, first + job_.rank * strategy.batch.micro_batch, end, strategy, 1);
  const size_t own = strategy.packs() ? job_.rank : 0;
  return own < all.size() ? as_tree(all[own], batch.samples) : Rows{};
}

StepResult Engine::run(const Program& program, StepArguments arguments, LossSums& sums, bool timed) {
  const Traffic before = communicator_.traffic();
  arguments.failure = failure_;
  arguments.request = [failure = failure_, request = std::move(arguments.request)]() -> uint8_t {
    if (failure->has_failed()) return failure_request;
    return request ? request() : 0;
  };
  const std::byte* bytes = nullptr;
  try {
    executor_.run(program, std::move(arguments), timed);
    bytes = executor_.result();
  } catch (const std::exception&) {
    failure_->rethrow();  // An earlier failure is likely to be the cause.
    throw;
  }
  traffic_ = communicator_.traffic() - before;  // the result depends on the last collective
  StepResult result;
  std::vector<ExactSum> terms(job_.model.terms.size());
  std::memcpy(&result, bytes, sizeof(result));
  std::memcpy(terms.data(), bytes + sizeof(result), job_.term_bytes());
  sums.add(terms);
  request_ = result.request;
  if (request_ == failure_request) finish_together();
  return result;
}

Outcome Engine::train(const Batch& batch, const Update& update) {
  expect(job_.mode() == Mode::train, "this job only evaluates");
  std::vector<Rows> all =
      deal_step(batch.samples, batch.first, batch.first + batch.count, job_.strategy, job_.ranks, job_.model.inputs);
  const auto shorter = programs_.shorter_steps.lower_bound(divide_up(std::ssize(all), job_.ranks));
  const bool is_short = shorter != programs_.shorter_steps.end();
  latest_accumulation_ = is_short ? shorter->first : job_.strategy.batch.accumulation;
  LossSums sums(job_.model.terms);
  sums.count(all);
  StepArguments arguments = own_share(batch.samples, std::move(all), latest_accumulation_);
  arguments.noise_key = root_key(update.seed, Draw::dropout);
  arguments.rounding_key = child_key(root_key(update.seed, Draw::rounding), update.step);
  arguments.term_gradients = sums.gradients(update.loss_scale);
  arguments.scaling = sums.scaling(update.loss_scale, update.clip_norm);
  arguments.learning_rate = update.learning_rate;
  arguments.update = update.number;
  arguments.request = update.request;
  arguments.first_is_staged = staged_ == Staged{&batch.samples, arguments.micro_batches.front(), arguments.noise_key};
  arguments.read_ahead = first_of_next_step(batch);
  staged_ = {&batch.samples, arguments.read_ahead, arguments.noise_key};
  // Whole matrices still travel once a step's result is known. So a run's last step runs alone, to be counted exactly.
  const bool runs_alone = batch.next_count == 0 && job_.ranks > 1 && job_.optimizer->matrix_rule() != nullptr;
  if (runs_alone) finish();
  const Traffic before = communicator_.traffic();
  const StepResult result = run(is_short ? shorter->second : programs_.train, std::move(arguments), sums, update.timed);
  if (runs_alone) {
    finish();
    traffic_ = communicator_.traffic() - before;
  }
  Outcome outcome = outcome_of(sums, traffic_);
  outcome.gradient_norm = result.norm;
  outcome.skipped = result.verdict.skip != 0;
  return outcome;
}

Plan Engine::unrolled_step() const { return unrolled_training_plan(job_, latest_accumulation_); }

Outcome Engine::evaluate(const Samples& samples, const EvaluationProgress& on_progress,
                         const PredictionSink& on_prediction, const RequestSource& request,
                         std::span<const int64_t> part_ends) {
  return evaluate_as(job_.strategy, samples, on_progress, on_prediction, request, part_ends);
}

void Engine::predict(const Samples& samples, const EvaluationProgress& on_progress,
                     const PredictionSink& on_prediction) {
  Strategy dealing = job_.strategy;
  if (dealing.reproducible) {
    dealing.batch.token_budget = 0;
    dealing.batch.micro_batch = 1;
  }
  evaluate_as(dealing, samples, on_progress, on_prediction, {}, {});
}

Outcome Engine::evaluate_as(const Strategy& dealing, const Samples& samples, const EvaluationProgress& on_progress,
                            const PredictionSink& on_prediction, const RequestSource& request,
                            std::span<const int64_t> part_ends) {
  staged_ = {};  // its micro-batches pass through the same buffer
  executor_.run(programs_.refresh, {});
  finish();
  const int64_t wave = std::min(job_.strategy.batch.wave, job_.strategy.batch.accumulation);
  LossSums sums(job_.model.terms);
  std::vector<double> part_losses;
  int64_t done = 0;
  const std::array whole{samples.count()};
  for (const int64_t end : part_ends.empty() ? whole : part_ends) {
    LossSums part(job_.model.terms);
    while (done < end) {
      std::vector<Rows> all = deal_in_order(samples, done, end, dealing, wave * job_.ranks);
      done = all.back().samples.back() + 1;
      part.count(all);
      StepArguments arguments = own_share(samples, std::move(all), wave);
      arguments.on_prediction = on_prediction;
      arguments.request = request;
      run(programs_.evaluate, std::move(arguments), part);
      if (on_progress) on_progress(done, samples.count());
    }
    if (!part_ends.empty()) part_losses.push_back(part.loss());
    sums.add(part);
  }
  finish_together();
  Outcome outcome = outcome_of(sums, traffic_);
  outcome.part_losses = std::move(part_losses);
  return outcome;
}

void Engine::save(const WeightSink& sink) {
  expect(job_.mode() == Mode::train, "this job only evaluates");
  executor_.run(programs_.save, sink);
  finish();
}

std::function<void(const StateSink&)> Engine::state_reader() {
  if (!job_.strategy.save_in_background) {
    return [this](const StateSink& sink) {
      executor_.run(programs_.save_state, sink);
      finish();
    };
  }
  executor_.run(programs_.save_state, {});
  return std::bind_front(read_snapshot, std::cref(job_), executor_.result());
}

}  // namespace shardwise
