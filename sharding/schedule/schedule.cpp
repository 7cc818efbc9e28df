#include "sharding/schedule/schedule.h"

#include <span>

#include "offload/batch.h"
#include "offload/transfer.h"
#include "runtime/plan/step_arguments.h"
#include "sharding/schedule/gathers.h"
#include "sharding/schedule/gradients.h"
#include "sharding/schedule/passes.h"
#include "sharding/schedule/plan_builder.h"

namespace shardwise {
namespace {

using Route = std::vector<Visit>;
using Wave = std::vector<Trail>;

int last_unit(const Job& job) { return static_cast<int>(job.model.units.size()) - 1; }

// Up the units and down again. The last one is visited once, for both directions.
Route training_route(const Job& job) {
  Route route;
  for (int unit = 0; unit < last_unit(job); ++unit) route.push_back(plan_visit(job, unit, Phase::forward));
  for (int unit = last_unit(job); unit >= 0; --unit) route.push_back(plan_visit(job, unit, Phase::backward));
  return route;
}

Route evaluation_route(const Job& job) {
  Route route;
  for (int unit = 0; unit <= last_unit(job); ++unit) route.push_back(plan_visit(job, unit, Phase::evaluate));
  return route;
}

std::vector<std::vector<int>> weight_needs(const Job& job, const Route& route, int64_t waves) {
  std::vector<std::vector<int>> needs;
  for (int64_t wave = 0; wave < waves; ++wave) {
    for (const Visit& visit : route) {
      const bool reads = visit.phase != Phase::backward || job.model.units[visit.unit]->traits().backward_reads_weights;
      needs.push_back(reads ? job.layout.units[visit.unit].buckets : std::vector<int>{});
    }
  }
  return needs;
}

// Copies in the inputs of a wave. The step's last may be shorter than the others.
Wave bring_wave(Draft& draft, int64_t index) {
  const Strategy& strategy = draft.job.strategy;
  const std::vector<Region> by_unit(draft.job.model.units.size());
  Wave wave;
  for (int64_t micro = index * strategy.wave; micro < std::min((index + 1) * strategy.wave, strategy.accumulation);
       ++micro) {
    const Region inputs = bring_micro_batch(draft.plan, draft.job.model, draft.staged_inputs, micro);
    wave.push_back({.micro_batch = micro, .inputs = inputs, .unit_inputs = by_unit, .saved = by_unit});
  }
  return wave;
}

void forward(Draft& draft, const Visit& visit, const UnitMemory& memory, const Region& loss, Wave& wave) {
  const Job& job = draft.job;
  // The last block's input would be fetched again at once.
  const bool parks = job.strategy.offload_activations && visit.phase == Phase::forward &&
                     job.model.units[visit.unit]->traits().is_block && visit.unit + 1 < last_unit(job);
  for (Trail& trail : wave) {
    Region& input = trail.unit_inputs[visit.unit];
    // The copy reads the input beside the pass.
    const Region kept =
        parks && input ? copy_across(draft.plan, "park block input", Purpose::activations, input) : input;
    write_pass(draft, visit, memory, loss, trail);
    input = kept;
  }
}

void backward(Draft& draft, const Visit& visit, UnitMemory memory, Gradients& gradients, const Region& loss,
              Wave& wave) {
  const auto fetch = [&](Region& input) {
    if (input.space == Space::host) input = copy_across(draft.plan, "fetch block input", Purpose::activations, input);
  };
  for (size_t index = 0; index < wave.size(); ++index) {
    gradients.open(visit.unit, memory);
    // The next pass's input comes back during this one.
    if (index + 1 < wave.size()) {
      fetch(wave[index + 1].unit_inputs[visit.unit]);
    } else if (visit.unit > 0) {
      fetch(wave.front().unit_inputs[visit.unit - 1]);
    }
    write_pass(draft, visit, memory, loss, wave[index]);
    gradients.after_pass(visit.unit);
  }
}

// Every rank's Totals, of which this rank adds to its own.
class Tally {
 public:
  explicit Tally(Draft& draft)
      : draft_(draft),
        all_(zeroed_buffer(draft.plan, "clear totals", Space::device, Purpose::workspace, DType::byte,
                           draft.job.ranks * static_cast<int64_t>(sizeof(Totals)))) {}

  Region loss() const { return draft_.own_part(all_).slice(offsetof(Totals, loss), sizeof(ExactSum)); }
  Region squares() const { return draft_.own_part(all_).slice(offsetof(Totals, squares), sizeof(ExactSum)); }

  // Every rank reaches the same verdict from the same numbers. Its copy on the host is the plan's result.
  Region judge() {
    Plan& plan = draft_.plan;
    note_request();
    draft_.all_gather("gather totals", all_, draft_.own_part(all_));
    const Region verdict = plan.buffer(Space::device, Purpose::workspace, DType::byte, sizeof(Verdict));
    plan.add({.name = "judge",
              .stream = Stream::compute,
              .reads = {all_},
              .writes = {verdict},
              .call = [verdict, all = all_](const Launch& launch) {
                const std::span totals(launch[all].row<const Totals>(), all.count / sizeof(Totals));
                launch.kernels.judge(launch[verdict].row<Verdict>(), totals, launch.arguments<StepArguments>().judging);
              }});
    copy(plan, "report verdict", draft_.host_verdict, verdict);
    plan.result_op = static_cast<int>(plan.ops.size()) - 1;
    return verdict;
  }

 private:
  // Requests to save or stop travel with the totals, so the ranks agree on them without an exchange of their own.
  void note_request() {
    const Region request = draft_.own_part(all_).slice(offsetof(Totals, request), 1);
    draft_.plan.add({.name = "note request",
                     .stream = draft_.job.ranks > 1 ? Stream::comm : Stream::compute,
                     .writes = {request},
                     .call = [request](const Launch& launch) {
                       const RequestSource& source = launch.arguments<StepArguments>().request;
                       launch.kernels.set_byte(launch[request].row<uint8_t>(), source ? source() : 0);
                     }});
  }

  Draft& draft_;
  Region all_;
};

}  // namespace

Plan training_plan(const Job& job) {
  Draft draft(job);
  const Route route = training_route(job);
  const int64_t waves = divide_up(job.strategy.accumulation, job.strategy.wave);
  Tally tally(draft);
  Gathers gathers(draft, weight_needs(job, route, waves), /*replicas_stale=*/true);
  Gradients gradients(draft, tally.squares());

  Wave next = bring_wave(draft, 0);
  for (int64_t index = 0; index < waves; ++index) {
    Wave wave = std::exchange(next, {});
    for (const Visit& visit : route) {
      const UnitMemory memory{.weights = gathers.next()};
      if (visit.unit == last_unit(job)) next = bring_wave(draft, index + 1);
      if (visit.unit == last_unit(job) && index + 1 == waves) read_ahead(draft.plan, job.model, draft.staged_inputs);
      if (visit.phase == Phase::forward) {
        forward(draft, visit, memory, tally.loss(), wave);
        gradients.outlast_transfers();
      } else {
        backward(draft, visit, memory, gradients, tally.loss(), wave);
        gradients.close(visit.unit, /*last_wave=*/index + 1 == waves);
      }
    }
  }

  // No slice is updated before the global norm, and with it the decision to skip, is known.
  gradients.complete_squares();
  gradients.update(tally.judge());
  return std::move(draft.plan);
}

Plan evaluation_plan(const Job& job) {
  Draft draft(job);
  const Route route = evaluation_route(job);
  Tally tally(draft);
  Gathers gathers(draft, weight_needs(job, route, 1), /*replicas_stale=*/false);

  Wave wave = bring_wave(draft, 0);
  for (const Visit& visit : route) forward(draft, visit, {.weights = gathers.next()}, tally.loss(), wave);
  for (const Trail& trail : wave) {
    if (!trail.predictions) continue;
    deliver_predictions(draft.plan, trail.micro_batch, trail.predictions,
                        job.model.units.back()->traits().output_width);
  }
  tally.judge();
  return std::move(draft.plan);
}

}  // namespace shardwise
