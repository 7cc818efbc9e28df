#include "sharding/schedule/passes.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "runtime/error.h"
#include "runtime/numerics/nf4.h"
#include "runtime/objective.h"
#include "runtime/plan/step_arguments.h"
#include "sharding/schedule/micro_batches.h"

namespace shardwise {
namespace {

Recompute level_of(const Job& job, int unit) {
  if (!job.model.units[unit]->traits().is_block) return Recompute::none;
  int block = 0;
  for (int before = 0; before < unit; ++before) block += job.model.units[before]->traits().is_block ? 1 : 0;
  return job.strategy.recompute.at(block);
}

Storage storage_for(const Strategy& strategy, Phase phase, Recompute level, int64_t tokens) {
  return {.phase = phase,
          .level = level,
          .type = strategy.precision.type,
          .tokens = tokens,
          .efficient_rows = strategy.efficient_rows,
          .tile_tokens = strategy.tile_tokens,
          .most_tokens = strategy.micro_batch_tokens(),
          .longest_row = strategy.batch.sequence_length,
          .multiplies_nf4 = strategy.multiplies_nf4};
}

// Tiles take the same layers, and are there to save the memory that the copies of the read rows would take.
bool may_skip_unread(const Job& job, int unit) {
  const Head* head = as_head(*job.model.units.back());
  return unit + 2 == std::ssize(job.model.units) && head != nullptr && head->may_pick_rows() &&
         job.strategy.tile_tokens == 0;
}

// Each micro-batch may or may not be a prefix tree, and may or may not have tokens to skip.
Storage sizes_of(const Job& job, int unit, Phase phase, Recompute level) {
  const Storage plain = storage_for(job.strategy, phase, level, job.strategy.micro_batch_tokens());
  Storage sizes = plain;
  job.model.units[unit]->lay_out(sizes);
  for (const auto& [as_tree, skips] : {std::pair{true, false}, {false, true}, {true, true}}) {
    if ((as_tree && !job.strategy.shares_prefixes) || (skips && !may_skip_unread(job, unit))) continue;
    Storage other = plain;
    other.expanded_tokens = as_tree ? plain.tokens : 0;
    other.read_tokens = skips ? plain.tokens : 0;
    job.model.units[unit]->lay_out(other);
    if (other.saved.used() > sizes.saved.used()) sizes.saved = other.saved;
    if (other.scratch.used() > sizes.scratch.used()) sizes.scratch = other.scratch;
  }
  return sizes;
}

// The bytes of the gradients that a unit overwrites instead of adding to.
int64_t overwritten_bytes(const UnitLayout& layout) {
  int64_t elements = 0;
  for (const UnitLayout::Slot& slot : layout.slots) elements += slot.overwrites ? slot.elements() : 0;
  return elements * size_of(DType::fp32);
}

// Estimates the memory traffic of a pass. Forward writes each activation and reads it again. Backward does the same
// with its gradient, reads the activation once more, and adds to the weights' gradients. A unit without FLOPs only
// looks up rows, and so does not read its whole weights. Each tile goes through the weights and their gradients anew.
Cost cost_of(const Job& job, int index, Phase phase, Recompute level) {
  const Unit& unit = *job.model.units[index];
  const int64_t tokens = job.strategy.micro_batch_tokens();
  const int64_t element_bytes = size_of(job.strategy.precision.type);
  const double flops =
      static_cast<double>(tokens) * unit.flops_per_token(phase, level, job.strategy.batch.sequence_length);
  const auto kept_at = [&](Recompute kept) {
    const Storage sizes = unit.traits().is_block ? sizes_of(job, index, Phase::forward, kept) : Storage{};
    return sizes.saved.used() + sizes.outside_saved;
  };
  const int64_t inner = kept_at(Recompute::none);
  const Head* head = as_head(unit);
  const int64_t tensors = inner + tokens * (unit.traits().output_width * element_bytes +
                                            (head != nullptr ? head->chunked_bytes_per_token() : 0));
  const int64_t tile = job.strategy.tile_tokens;
  const int64_t tiles = unit.traits().is_block && tile > 0 ? divide_up(tokens, tile) : 1;
  int64_t weights = 0;
  int64_t gradients = 0;
  for (const UnitLayout::Slot& slot : job.layout.units[index].slots) {
    weights += flops > 0 ? tiles * slot.elements() * (slot.is_packed ? 2 : 1) : 0;  // Packed ones are written too.
    gradients += flops > 0 && !slot.frozen ? tiles * slot.elements() : 0;
  }
  // Attention is the part that grows with the length of a row.
  const double without_attention = static_cast<double>(tokens) * unit.flops_per_token(phase, level, 1);
  const double rows = static_cast<double>(divide_up(tokens, tiles)) * unit.matmul_rows_per_token(phase, level);
  Cost cost{.flops = flops,
            .bytes = 2 * tensors + weights * element_bytes,
            .attention_flops = std::max(0.0, flops - without_attention),
            .rows = std::max<int64_t>(1, std::llround(rows)),
            .row_length = job.strategy.batch.sequence_length};
  if (phase != Phase::backward) return cost;
  const int64_t rebuilt = inner - kept_at(level);
  const int64_t unread = flops > 0 ? overwritten_bytes(job.layout.units[index]) : 0;
  cost.bytes += 2 * tensors + 2 * rebuilt + 2 * gradients * size_of(DType::fp32) - unread;
  return cost;
}

std::vector<Tensor> parameters_in(const Launch& launch, const UnitLayout& layout, const std::vector<Region>& buckets) {
  std::vector<Tensor> tensors;
  if (buckets.empty()) return tensors;
  tensors.reserve(layout.slots.size());
  for (const UnitLayout::Slot& slot : layout.slots) {
    const Region& bucket = buckets[slot.bucket];
    tensors.push_back(slot.is_packed
                          ? launch[bucket.slice(nf4_bytes(slot.offset), nf4_bytes(slot.elements()))]
                          : launch[bucket.slice(slot.offset, slot.elements())].reshaped(slot.rows, slot.columns));
  }
  return tensors;
}

std::vector<TermSum> term_sums(const Model& model, const Tensor& sums, const std::vector<float>& gradients) {
  std::vector<TermSum> terms;
  terms.reserve(model.terms.size());
  for (size_t index = 0; index < model.terms.size(); ++index) {
    terms.push_back({model.terms[index].name, sums ? sums.row<ExactSum>() + index : nullptr,
                     gradients.empty() ? 0 : gradients[index]});
  }
  return terms;
}

void check_skips_absent_gradients(const Job& job, int index) {
  const Unit::Traits& traits = job.model.units[index]->traits();
  const bool lacks_input_gradient = index > 0 && index == job.layout.first_trained_unit;
  const bool has_frozen = std::ranges::any_of(job.layout.units[index].slots, &UnitLayout::Slot::frozen);
  if (traits.skips_absent_gradients || (!lacks_input_gradient && !has_frozen)) return;
  refuse(R"(the unit "{}" would get no memory for the gradient of {}, since that is not needed.)"
         "\nMake its backward pass check for absent gradients, and then set skips_absent_gradients in its traits.",
         traits.name, has_frozen ? "a frozen parameter" : "its input");
}

void clear_unwritten(Kernels& kernels, const std::vector<Tensor>& gradients, const std::vector<bool>& unwritten) {
  for (size_t index = 0; index < unwritten.size(); ++index) {
    if (unwritten[index]) kernels.zero(gradients[index]);
  }
}

// A pass as it is launched.
struct PassCall {
  void operator()(const Launch& launch) const {
    const auto& step = launch.arguments<StepArguments>();
    const Rows& rows = step.micro_batches[micro_batch.at(launch)];
    const UnitLayout& layout = job->layout.units[visit.unit];
    std::vector<Tensor> gradients = parameters_in(launch, layout, memory.gradients);
    if (rows.tokens() == 0) return clear_unwritten(launch.kernels, gradients, memory.unwritten);
    const auto by_token = [&](const Region& region, int64_t tokens) {
      return launch[region].reshaped(tokens, region.count / job->strategy.micro_batch_tokens());
    };
    const auto activation = [&](const Region& region) { return by_token(region, rows.distinct_tokens()); };
    const bool is_last = visit.unit + 1 == std::ssize(job->model.units);
    Pass pass{.kernels = launch.kernels,
              .batch = view_micro_batch(job->model, rows, launch[inputs]),
              .storage = storage_for(job->strategy, visit.phase, visit.level, rows.distinct_tokens()),
              .weights = parameters_in(launch, layout, memory.weights),
              .gradients = gradients,
              .input = activation(input),
              .output = is_last ? by_token(output, rows.tokens()) : activation(output),
              .output_gradient = activation(output_gradient),
              .input_gradient = activation(input_gradient),
              .unwritten = memory.unwritten,
              .shared = by_token(shared, rows.tokens()),
              .drops = job->model.drops};
    if (pass.batch.prefixes) pass.storage.expanded_tokens = rows.tokens();
    if (may_skip_unread(*job, visit.unit)) pass.storage.read_tokens = pass.batch.read.rows.rows;
    pass.batch.noise_key = step.noise_key;
    pass.storage.saved = Carver(launch[saved]);
    pass.storage.scratch = Carver(launch[scratch]);
    pass.set_terms(term_sums(job->model, launch[terms], step.term_gradients));
    launch.kernels.use_workspace(launch[workspace]);
    launch.kernels.choose(job->strategy.kernel_choices());
    const Unit& unit = *job->model.units[visit.unit];
    const auto direction = visit.phase == Phase::backward ? &Unit::backward : &Unit::forward;
    step.failure->attempt([&] { (unit.*direction)(pass); });
    clear_unwritten(launch.kernels, gradients, pass.unwritten);
  }

  const Job* job;
  Visit visit;
  Counter micro_batch;
  UnitMemory memory;
  Region workspace, inputs, input, terms, saved, scratch, output, output_gradient, input_gradient, shared;
};

}  // namespace

Visit plan_visit(const Job& job, int unit, Phase phase) {
  const Recompute level = level_of(job, unit);
  const Storage sizes = sizes_of(job, unit, phase, level);
  return {unit,
          phase,
          level,
          sizes.saved.used(),
          sizes.scratch.used(),
          sizes.outside_saved,
          sizes.outside_scratch,
          cost_of(job, unit, phase, level)};
}

void write_pass(PlanBuilder& builder, const Visit& visit, const UnitMemory& memory, const Region& terms,
                MicroBatchBuffers& buffers) {
  const Job& job = builder.job;
  const Unit& unit = *job.model.units[visit.unit];
  const int64_t tokens = job.strategy.micro_batch_tokens();
  const bool last = visit.unit + 1 == std::ssize(job.model.units);
  const bool backward = visit.phase == Phase::backward;
  const auto activations = [&](DType type, int64_t count) {
    return count > 0 ? builder.plan.buffer(Space::device, Purpose::activations, type, count) : Region{};
  };

  const bool saves = !backward || last;  // The pass runs the unit's forward computation for the first time.
  PassCall call{&job,
                visit,
                buffers.micro_batch,
                memory,
                builder.workspace,
                buffers.inputs,
                buffers.unit_inputs[visit.unit],
                saves ? terms : Region{}};
  if (saves) buffers.saved[visit.unit] = activations(DType::byte, visit.saved_bytes);
  call.saved = buffers.saved[visit.unit];
  const bool starts = saves && visit.unit == 0;
  if (starts) buffers.shared = activations(DType::fp32, tokens * job.model.shared_width);
  call.shared = buffers.shared;
  call.scratch = activations(DType::byte, visit.scratch_bytes);
  if (backward) {
    call.output_gradient = buffers.gradient;
    check_skips_absent_gradients(job, visit.unit);
    const bool ends = visit.unit == job.layout.first_trained_unit;
    call.input_gradient = buffers.gradient = activations(job.strategy.precision.type, ends ? 0 : call.input.count);
  } else if (!last) {
    call.output = buffers.unit_inputs[visit.unit + 1] =
        activations(job.strategy.precision.type, tokens * unit.traits().output_width);
  } else {
    call.output = buffers.predictions = activations(DType::fp32, tokens * unit.traits().output_width);
  }

  Op op{.name =
            fmt::format("{} {} #{}", backward ? "backward" : "forward", unit.traits().name, buffers.micro_batch.first),
        .stream = Stream::compute,
        .reads = {call.inputs, call.input, call.output_gradient, call.terms},
        .writes = {call.workspace, call.scratch, call.output, call.input_gradient, call.terms},
        .cost = visit.cost};
  if (backward && std::ranges::count(memory.unwritten, true) == 0)
    op.cost.bytes += overwritten_bytes(job.layout.units[visit.unit]);
  (saves ? op.writes : op.reads).push_back(call.saved);
  if (saves) op.writes.push_back(call.shared);
  if (!starts) op.reads.push_back(call.shared);
  op.reads.insert(op.reads.end(), memory.weights.begin(), memory.weights.end());
  op.reads.insert(op.reads.end(), memory.gradients.begin(), memory.gradients.end());
  op.writes.insert(op.writes.end(), memory.gradients.begin(), memory.gradients.end());
  op.call = std::move(call);
  builder.plan.add(std::move(op));
  if (saves) buffers.outside[visit.unit] = builder.plan.outside_buffer(visit.outside_saved_bytes);
  builder.plan.keep(buffers.outside[visit.unit]);
  builder.plan.outside_buffer(visit.outside_scratch_bytes);
}

}  // namespace shardwise
