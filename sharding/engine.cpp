#include "sharding/engine.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "runtime/error.h"
#include "runtime/numerics/random.h"
#include "sharding/schedule/gathers.h"
#include "sharding/schedule/schedule.h"

namespace shardwise {
namespace {

template <class Compile>
Programs write_programs(const Job& job, const Compile& finish) {
  Programs programs{
      .load = finish(load_plan(job)), .refresh = finish(refresh_plan(job)), .evaluate = finish(evaluation_plan(job))};
  if (job.mode == Mode::train) {
    programs.train = finish(training_plan(job));
    programs.save = finish(save_plan(job));
    programs.load_moments = finish(load_moments_plan(job));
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
  const std::vector<std::string> all = communicator.all_gather_text(hashes);
  const auto other = std::ranges::find_if(all, [&](const std::string& theirs) { return theirs != all.front(); });
  if (other == all.end()) return;
  throw SharedError(fmt::format("rank {} planned other collectives than rank 0. Give every rank the same configs, "
                                "model and version of shardwise.",
                                other - all.begin()),
                    /*bad_input=*/true);
}

double mean_loss(const ExactSum& sum, int64_t targets) {
  return targets > 0 ? sum.value() / static_cast<double>(targets) : std::numeric_limits<double>::quiet_NaN();
}

}  // namespace

Forecast Programs::forecast() const {
  const Plan& repeated = (train.plan.ops.empty() ? evaluate : train).plan;
  Forecast all{.traffic = repeated.traffic(), .disk_traffic = repeated.disk_traffic()};
  for (const Program* program : {&load, &refresh, &evaluate, &train, &save, &load_moments, &save_state}) {
    // An op with its name, regions, call and waits, as the peak resident size grows with the number of ops.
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

Engine::Engine(const Job& job, Programs programs, Device& device, Communicator& communicator, Disk* disk)
    : job_(job),
      communicator_(communicator),
      programs_(std::move(programs)),
      executor_(device, communicator, programs_.forecast().memory, disk) {}

void Engine::load(const WeightSource& source, const Nf4Source& packed) {
  check_same_collectives(programs_, communicator_);
  fail_together(communicator_, [&] {
    executor_.run(programs_.load, StartingWeights{source, packed});
    finish();
  });
}

void Engine::load_moments(const StateSource& source) {
  fail_together(communicator_, [&] {
    executor_.run(programs_.load_moments, source);
    finish();
  });
}

// Those beyond the batch's end are empty.
Rows Engine::rows_of(const Batch& batch, int64_t micro_batch) const {
  const Strategy& strategy = job_.strategy;
  Rows rows{.first_sample = batch.first + micro_batch * strategy.micro_batch};
  const int64_t end = std::min(rows.first_sample + strategy.micro_batch, batch.first + batch.count);
  for (int64_t sample = rows.first_sample; sample < end; ++sample) {
    const SampleShape shape = batch.samples.shape(sample);
    expect(shape.tokens <= strategy.sequence_length, "a sample is longer than the sequence length");
    expect(shape.masked >= 0 && shape.masked <= shape.tokens, "a sample's count of masked tokens is impossible");
    rows.offsets.push_back(static_cast<int32_t>(rows.tokens() + shape.tokens));
    rows.targets += shape.targets;
    rows.masked += shape.masked;
  }
  return rows;
}

// Micro-batch j of the batch goes to rank j mod ranks.
StepArguments Engine::deal(const Batch& batch, int64_t micro_batches, Outcome& outcome) const {
  expect(batch.count <= micro_batches * job_.strategy.micro_batch * job_.ranks, "a batch is larger than its plan");
  StepArguments arguments{.samples = &batch.samples};
  for (int64_t index = 0; index < micro_batches * job_.ranks; ++index) {
    Rows rows = rows_of(batch, index);
    outcome.tokens += rows.tokens();
    outcome.targets += rows.targets;
    if (index % job_.ranks == job_.rank) arguments.micro_batches.push_back(std::move(rows));
  }
  return arguments;
}

StepResult Engine::run(const Program& program, StepArguments arguments, Outcome& outcome, bool timed) {
  const Traffic before = communicator_.traffic();
  executor_.run(program, std::move(arguments), timed);
  StepResult result;
  std::memcpy(&result, executor_.result(), sizeof(result));
  outcome.traffic = communicator_.traffic() - before;  // the result depends on the last collective
  request_ = result.request;
  return result;
}

Outcome Engine::train(const Batch& batch, const Update& update) {
  expect(job_.mode == Mode::train, "this job only evaluates");
  Outcome outcome;
  StepArguments arguments = deal(batch, job_.strategy.accumulation, outcome);
  arguments.noise_key = root_key(update.seed, Draw::dropout);
  arguments.rounding_key = child_key(root_key(update.seed, Draw::rounding), update.step);
  arguments.loss_weight =
      static_cast<float>(update.loss_scale / static_cast<double>(std::max<int64_t>(1, outcome.targets)));
  arguments.scaling = {update.loss_scale, update.clip_norm, /*has_targets=*/outcome.targets > 0};
  arguments.adam = update.adam;
  arguments.request = update.request;
  arguments.first_is_staged = staged_ == Staged{&batch.samples, arguments.micro_batches.front(), arguments.noise_key};
  arguments.read_ahead = rows_of({batch.samples, batch.first + batch.count, batch.next_count}, job_.rank);
  staged_ = {&batch.samples, arguments.read_ahead, arguments.noise_key};
  const StepResult result = run(programs_.train, std::move(arguments), outcome, update.timed);
  outcome.loss = mean_loss(result.loss, outcome.targets);
  outcome.gradient_norm = result.norm;
  outcome.skipped = result.skip != 0;
  return outcome;
}

Outcome Engine::evaluate(const Samples& samples, const EvaluationProgress& on_progress,
                         const PredictionSink& on_prediction, const RequestSource& request) {
  staged_ = {};  // its micro-batches pass through the same buffer
  executor_.run(programs_.refresh, {});
  finish();
  const int64_t wave = std::min(job_.strategy.wave, job_.strategy.accumulation);
  const int64_t samples_per_wave = wave * job_.strategy.micro_batch * job_.ranks;
  Outcome outcome;
  ExactSum sum;
  for (int64_t first = 0; first < samples.count(); first += samples_per_wave) {
    const Batch batch{samples, first, std::min(samples_per_wave, samples.count() - first)};
    StepArguments arguments = deal(batch, wave, outcome);
    arguments.on_prediction = on_prediction;
    arguments.request = request;
    sum += run(programs_.evaluate, std::move(arguments), outcome).loss;
    if (on_progress) on_progress(first + batch.count, samples.count());
  }
  finish();
  outcome.loss = mean_loss(sum, outcome.targets);
  return outcome;
}

void Engine::save(const WeightSink& sink) {
  expect(job_.mode == Mode::train, "this job only evaluates");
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
