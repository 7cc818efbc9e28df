#include "sharding/warm_up.h"

#include <algorithm>

#include "runtime/collectives/collectives.h"

namespace shardwise {
namespace {

constexpr int64_t most_warm_up_bytes = 128 << 20;

// NCCL picks an all-gather's algorithm by its size, and each algorithm has connections of its own.
void gather_at_all_sizes(Kernels& kernels, Communicator& communicator, const Team& team, const Tensor& memory) {
  for (int64_t slot = memory.columns / team.size(); slot > 0; slot /= 8) {
    const Tensor whole = memory.reshaped(team.size(), slot);
    all_gather(kernels, communicator, team, whole, whole.row_range(team.slot, 1));
  }
}

// A reduce-scatter is made of single messages, whose routes do not depend on their size.
void reduce_once(Kernels& kernels, Communicator& communicator, const Team& team, Carver memory) {
  const auto slots = [&](int64_t count) { return memory.take(DType::fp32, count, 1); };
  reduce_scatter(kernels, communicator, team, slots(1), slots(team.size()),
                 {slots(team.size()), slots(team.incoming_slots), slots(team.host_count())}, /*accumulate=*/false);
}

}  // namespace

void warm_up_collectives(const Job& job, Device& device, Communicator& communicator) {
  const int64_t largest_gather =
      std::ranges::max(job.layout.buckets, {}, &Bucket::shard).shard * job.ranks * size_of(DType::fp32);
  const int64_t for_reductions = 32 * job.ranks + 8 * alignment_bytes;
  const Arena arena = compute_together(communicator, [&] {
    return device.allocate(Space::device, std::max(for_reductions, std::min(largest_gather, most_warm_up_bytes)));
  });
  const Tensor memory = Tensor::dense(arena.memory.get(), DType::byte, 1, arena.bytes);
  device.launch(Stream::comm, [&](Kernels& kernels) {
    kernels.zero(memory);
    for (const Team* team : {&job.teams.group, &job.teams.replicas}) {
      if (team->size() == 1) continue;
      gather_at_all_sizes(kernels, communicator, *team, memory);
      if (job.mode() == Mode::train && !job.strategy.reproducible)
        reduce_once(kernels, communicator, *team, Carver(memory));
    }
    // Both send from every rank to every other.
    if (job.mode() == Mode::train && (job.strategy.reproducible || job.optimizer->matrix_rule() != nullptr))
      reduce_once(kernels, communicator, job.teams.all, Carver(memory));
  });
  device.synchronize();
}

}  // namespace shardwise
