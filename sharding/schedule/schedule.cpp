#include "sharding/schedule/schedule.h"

#include "offload/transfer.h"
#include "runtime/error.h"
#include "sharding/schedule/gathers.h"
#include "sharding/schedule/gradient_policies.h"
#include "sharding/schedule/micro_batches.h"
#include "sharding/schedule/passes.h"
#include "sharding/schedule/plan_builder.h"
#include "sharding/schedule/step_totals.h"

namespace shardwise {
namespace {

using Route = std::vector<Visit>;
using Wave = std::vector<MicroBatchBuffers>;

int last_unit(const Job& job) { return static_cast<int>(job.model.units.size()) - 1; }

// Forward through the units, and backward as far as the first trained unit. The last unit runs both directions at once.
Route training_route(const Job& job) {
  expect(job.layout.first_trained_unit <= last_unit(job), "a model with nothing to train is trained");
  Route route;
  for (int unit = 0; unit < last_unit(job); ++unit) route.push_back(plan_visit(job, unit, Phase::forward));
  for (int unit = last_unit(job); unit >= job.layout.first_trained_unit; --unit)
    route.push_back(plan_visit(job, unit, Phase::backward));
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

// Copies in the inputs of a wave. The step's last wave may be shorter than the others.
Wave bring_wave(PlanBuilder& builder, int64_t index, int64_t accumulation) {
  const Strategy& strategy = builder.job.strategy;
  const std::vector<Region> by_unit(builder.job.model.units.size());
  Wave wave;
  for (int64_t micro = index * strategy.batch.wave; micro < std::min((index + 1) * strategy.batch.wave, accumulation);
       ++micro) {
    const Counter number{micro, waves_per_lap * strategy.batch.wave};
    const Region inputs = bring_micro_batch(builder.plan, builder.job.model, builder.staged_inputs, number);
    wave.push_back(
        {.micro_batch = number, .inputs = inputs, .unit_inputs = by_unit, .saved = by_unit, .outside = by_unit});
  }
  return wave;
}

void forward(PlanBuilder& builder, const Visit& visit, const UnitMemory& memory, const Region& terms, Wave& wave) {
  const Job& job = builder.job;
  // The last block's input is not offloaded, since it would be fetched again at once.
  const bool offloads = job.strategy.offload.activations && visit.phase == Phase::forward &&
                        job.model.units[visit.unit]->traits().is_block && visit.unit + 1 < last_unit(job) &&
                        visit.unit >= job.layout.first_trained_unit;
  for (MicroBatchBuffers& buffers : wave) {
    Region& input = buffers.unit_inputs[visit.unit];
    // The copy to the host overlaps with the pass, since both only read the input.
    const Region kept =
        offloads && input ? copy_across(builder.plan, "offload block input", Purpose::activations, input) : input;
    write_pass(builder, visit, memory, terms, buffers);
    input = kept;
  }
}

void backward(PlanBuilder& builder, const Visit& visit, UnitMemory memory, Gradients& gradients, const Region& terms,
              Wave& wave) {
  const auto fetch = [&](Region& input) {
    if (input.space == Space::host) input = copy_across(builder.plan, "fetch block input", Purpose::activations, input);
  };
  for (size_t index = 0; index < wave.size(); ++index) {
    gradients.open(visit.unit, memory);
    // Prefetch the next pass's input.
    if (index + 1 < wave.size()) {
      fetch(wave[index + 1].unit_inputs[visit.unit]);
    } else if (visit.unit > builder.job.layout.first_trained_unit) {
      fetch(wave.front().unit_inputs[visit.unit - 1]);
    }
    write_pass(builder, visit, memory, terms, wave[index]);
    gradients.after_pass(visit.unit);
  }
}

// The point between two waves, with the buffers that the earlier wave leaves for the later.
struct WaveStart {
  int op = 0;
  std::vector<Region> carried{};
};

WaveStart wave_start(const Plan& plan, const Wave& wave, const Gathers& gathers, const Gradients& gradients) {
  WaveStart start{static_cast<int>(plan.ops.size()), gathers.carried()};
  for (const Region& region : gradients.carried()) start.carried.push_back(region);
  for (const MicroBatchBuffers& buffers : wave) start.carried.push_back(buffers.inputs);
  return start;
}

// One step at any ZeRO stage. Stage 3, which is FSDP, reads: for each unit on the way forward, all-gather its weights
// and run it; on the way back, all-gather them again, run backward, and reduce-scatter its gradients; then clip by the
// global norm and update this rank's shard. Lower stages leave gathers and reductions out. Nothing here waits: ops
// overlap wherever their data allows, since the waits are derived afterwards.
//
// `accumulation` counts the micro-batches that are written. With several `laps`, the two waves before the last full
// wave form a loop.
Plan write_step(const Job& job, int64_t accumulation, int64_t laps) {
  PlanBuilder builder(job);
  const Route route = training_route(job);
  const int64_t waves = divide_up(accumulation, job.strategy.batch.wave);
  StepTotals totals(builder);
  Gathers gathers(builder, weight_needs(job, route, waves), /*replicas_stale=*/true);
  const std::unique_ptr<Gradients> gradients = make_gradients(builder, totals.squares());

  std::vector<WaveStart> starts;
  Wave next = bring_wave(builder, 0, accumulation);
  for (int64_t index = 0; index < waves; ++index) {
    Wave wave = std::exchange(next, {});
    if (laps > 1) starts.push_back(wave_start(builder.plan, wave, gathers, *gradients));
    for (const Visit& visit : route) {
      const UnitMemory memory{.weights = gathers.next()};
      if (visit.unit == last_unit(job)) next = bring_wave(builder, index + 1, accumulation);
      if (visit.unit == last_unit(job) && index + 1 == waves)
        read_ahead(builder.plan, job.model, builder.staged_inputs);
      if (visit.phase == Phase::forward) {
        forward(builder, visit, memory, totals.terms(), wave);
        gradients->keep_in_flight();
      } else {
        backward(builder, visit, memory, *gradients, totals.terms(), wave);
        gradients->close(visit.unit, /*last_wave=*/index + 1 == waves);
      }
    }
  }

  // No slice is updated before the global norm, and with it the decision to skip, is known.
  gradients->complete_squares();
  gradients->update(totals.finalize_step());

  if (laps > 1) {
    const int64_t last_full = accumulation / job.strategy.batch.wave - 1;
    const WaveStart& first = starts.at(last_full - waves_per_lap);
    const WaveStart& end = starts.at(last_full);
    builder.plan.repeat({first.op, end.op, laps}, first.carried, end.carried);
  }
  return std::move(builder.plan);
}

}  // namespace

// The first wave stays outside the loop, since it starts the gradient sums. A full wave must also follow the loop,
// since the last lap prefetches its inputs.
Plan training_plan(const Job& job, int64_t accumulation) {
  const int64_t wave = job.strategy.batch.wave;
  const int64_t laps = std::max<int64_t>(1, (accumulation / wave - 2) / waves_per_lap);
  return write_step(job, accumulation - (laps - 1) * waves_per_lap * wave, laps);
}

Plan unrolled_training_plan(const Job& job, int64_t accumulation) { return write_step(job, accumulation, 1); }

Plan training_plan(const Job& job) { return training_plan(job, job.strategy.batch.accumulation); }

Plan evaluation_plan(const Job& job) {
  PlanBuilder builder(job);
  const Route route = evaluation_route(job);
  StepTotals totals(builder);
  Gathers gathers(builder, weight_needs(job, route, 1), /*replicas_stale=*/false);

  Wave wave = bring_wave(builder, 0, job.strategy.batch.accumulation);
  for (const Visit& visit : route) forward(builder, visit, {.weights = gathers.next()}, totals.terms(), wave);
  for (const MicroBatchBuffers& buffers : wave) {
    if (!buffers.predictions) continue;
    deliver_predictions(builder.plan, buffers.micro_batch.first, buffers.predictions,
                        job.model.units.back()->traits().output_width);
  }
  totals.finalize_step();
  return std::move(builder.plan);
}

}  // namespace shardwise
