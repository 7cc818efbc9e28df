#include "sharding/schedule/step_totals.h"

#include <algorithm>

#include "offload/transfer.h"
#include "runtime/plan/step_arguments.h"

namespace shardwise {

StepTotals::StepTotals(PlanBuilder& builder)
    : builder_(builder),
      levels_(tree_levels(builder.job.rank, builder.job.ranks)),
      totals_bytes_(int64_t{sizeof(RankTotals)} + builder.job.term_bytes()),
      first_level_(
          zeroed_buffer(builder.plan, "clear totals", Space::device, Purpose::workspace, DType::byte, level_bytes())) {}

int64_t StepTotals::level_bytes() const { return std::min(builder_.job.ranks, tree_fan_in) * totals_bytes_; }

Region StepTotals::own_totals() const { return first_level_.slice(levels_.front().own * totals_bytes_, totals_bytes_); }

Region StepTotals::terms() const { return own_totals().slice(sizeof(RankTotals), builder_.job.term_bytes()); }

Squares StepTotals::squares() const {
  return {own_totals().slice(offsetof(RankTotals, squares), sizeof(ExactSum)),
          own_totals().slice(offsetof(RankTotals, host_squares), sizeof(ExactSum))};
}

// Requests to save or stop travel with the totals, so the ranks agree on them without an exchange of their own.
void StepTotals::note_request() {
  const Region request = own_totals().slice(offsetof(RankTotals, request), 1);  // its lowest byte
  builder_.plan.add({.name = "note request",
                     .stream = builder_.job.ranks > 1 ? Stream::comm : Stream::compute,
                     .writes = {request},
                     .call = [request](const Launch& launch) {
                       const RequestSource& source = launch.arguments<StepArguments>().request;
                       launch.kernels.set_byte(launch[request].row<uint8_t>(), source ? source() : 0);
                     }});
}

Volume StepTotals::volume_of(size_t level) const {
  const Job& job = builder_.job;
  const int64_t messages = std::ssize(levels_[level].targets);
  Volume volume{.sent = messages, .messages = messages};
  if (job.hosts.count() == 1) return volume;
  for (const int rank : job.hosts.beside(job.rank, job.ranks)) {
    const std::vector<int> targets = tree_levels(rank, job.ranks)[level].targets;
    const int64_t leaving =
        std::ranges::count_if(targets, [&](int to) { return job.hosts.of(to) != job.hosts.of(rank); });
    volume.leaving_host += leaving;
    if (rank == job.rank) volume.leaving = leaving;
  }
  return volume;
}

// Gathers the totals of one level of the tree. Above the first level, this rank contributes the sum of `below`.
Region StepTotals::gather_level(size_t level, const Region& below) {
  const Region all =
      level == 0 ? first_level_ : builder_.plan.buffer(Space::device, Purpose::workspace, DType::byte, level_bytes());
  const int64_t parts = level == 0 ? 0 : std::ssize(levels_[level - 1].sources);
  builder_.plan.add({.name = "gather totals",
                     .stream = Stream::comm,
                     .reads = {level == 0 ? own_totals() : below},
                     .writes = {all},
                     .cost = {.network = volume_of(level).of_size(totals_bytes_)},
                     .call = [all, below, parts, route = levels_[level], bytes = totals_bytes_](const Launch& launch) {
                       const Tensor rows = launch[all].reshaped(all.count / bytes, bytes);
                       if (parts > 0)
                         launch.kernels.add_totals(rows.row_range(route.own, 1), launch[below].reshaped(parts, bytes));
                       launch.communicator.exchange(tree_round(route, rows));
                       if (!route.targets.empty()) launch.communicator.count_collective();
                     }});
  return all;
}

Region StepTotals::finalize_step() {
  Plan& plan = builder_.plan;
  note_request();
  Region all = first_level_;
  for (size_t level = 0; level < levels_.size() && builder_.job.ranks > 1; ++level) all = gather_level(level, all);
  const Region result = plan.buffer(Space::device, Purpose::workspace, DType::byte, builder_.host_result.count);
  plan.add(
      {.name = "finalize step",
       .stream = Stream::compute,
       .reads = {all},
       .writes = {result},
       .call = [result, all, count = std::ssize(levels_.back().sources), bytes = totals_bytes_](const Launch& launch) {
         launch.kernels.finalize_step(launch[result], launch[all].reshaped(count, bytes),
                                      launch.arguments<StepArguments>().scaling);
       }});
  copy(plan, "report step result", builder_.host_result, result);
  plan.result_op = static_cast<int>(plan.ops.size()) - 1;
  return result;
}

}  // namespace shardwise
