#include "runtime/collectives/collectives.h"

#include "runtime/error.h"

namespace shardwise {
namespace {

// Calls visit(other) for all numbers below `count` but `own`. Each rank starts after its own, so that none is
// everybody's first.
template <class Visit>
void for_others(int own, int count, const Visit& visit) {
  for (int distance = 1; distance < count; ++distance) visit((own + distance) % count);
}

Tensor lane_of(const Team& team, const Tensor& slots, int lane) {
  return slots.row_range(team.lane_starts[lane], team.size_of_lane(lane));
}

// Calls visit(owner, slot) for the slots of other hosts whose agent this rank is.
template <class Visit>
void for_served_slots(const Team& team, const Visit& visit) {
  for (const int lane : team.own_lanes()) {
    for (int slot = team.lane_starts[lane]; slot < team.lane_starts[lane + 1]; ++slot) {
      if (slot != team.slot) visit(team.owners[slot], slot);
    }
  }
}

// Calls visit(agent, lane) for the lanes whose agent is another rank of this host.
template <class Visit>
void for_neighbours_lanes(const Team& team, const Visit& visit) {
  const int local = team.size_of_host(team.host);
  for_others(team.place, local, [&](int place) {
    for (int lane = place; lane < team.lane_count(); lane += local) visit(team.agent(lane, team.host), lane);
  });
}

void reduce_in_one_level(Kernels& kernels, Communicator& communicator, const Team& team, const Tensor& sum,
                         const Tensor& terms, const Tensor& incoming, bool accumulate) {
  const auto row_of = [&](int slot) { return team.in_rank_order ? team.owners[slot] : slot; };
  Round round;
  for_others(team.slot, team.size(), [&](int slot) {
    round.sends.emplace_back(team.owners[slot], terms.row_range(slot, 1));
    round.receives.emplace_back(team.owners[slot], incoming.row_range(row_of(slot), 1));
  });
  communicator.exchange(round);
  kernels.sum_parts(sum, incoming.row_range(0, team.size()), terms.row_range(team.slot, 1), row_of(team.slot),
                    accumulate);
}

// Each agent replaces its lanes of `scratch.outgoing` with their sums over its host.
void add_up_within_host(Kernels& kernels, Communicator& communicator, const Team& team,
                        const ReductionScratch& scratch) {
  const int local = team.size_of_host(team.host);
  const int64_t count = scratch.outgoing.columns;
  const std::vector<int> lanes = team.own_lanes();
  Round round;
  for_neighbours_lanes(
      team, [&](int agent, int lane) { round.sends.emplace_back(agent, lane_of(team, scratch.outgoing, lane)); });
  std::vector<Tensor> arrivals;  // by lane, each with a row for every rank of the host
  int64_t used = 0;
  for (const int lane : lanes) {
    const int64_t slots = team.size_of_lane(lane);
    const Tensor rows = scratch.incoming.row_range(used, local * slots).reshaped(local, slots * count);
    for_others(team.place, local,
               [&](int place) { round.receives.emplace_back(team.agent(place, team.host), rows.row_range(place, 1)); });
    arrivals.push_back(rows);
    used += local * slots;
  }
  communicator.exchange(round);
  for (size_t index = 0; index < lanes.size(); ++index) {
    const Tensor own = lane_of(team, scratch.outgoing, lanes[index]).reshaped(1, arrivals[index].columns);
    const Tensor partial = scratch.partial.reshaped(1, own.columns);
    kernels.sum_parts(partial, arrivals[index], own, team.place, /*accumulate=*/false);
    kernels.convert(own, partial);
  }
}

}  // namespace

std::array<Round, 2> gather_rounds(const Team& team, const Tensor& whole) {
  const Tensor slots = whole.reshaped(team.size(), whole.elements() / team.size());
  Round across;
  for_others(team.host, team.host_count(),
             [&](int host) { across.sends.emplace_back(team.agent(team.place, host), slots.row_range(team.slot, 1)); });
  for_served_slots(team, [&](int owner, int slot) { across.receives.emplace_back(owner, slots.row_range(slot, 1)); });

  Round within;
  for (const int lane : team.own_lanes()) {
    for_others(team.place, team.size_of_host(team.host),
               [&](int place) { within.sends.emplace_back(team.agent(place, team.host), lane_of(team, slots, lane)); });
  }
  for_neighbours_lanes(team,
                       [&](int agent, int lane) { within.receives.emplace_back(agent, lane_of(team, slots, lane)); });
  return {std::move(across), std::move(within)};
}

void all_gather(Kernels& kernels, Communicator& communicator, const Team& team, const Tensor& whole,
                const Tensor& part) {
  expect(!team.in_rank_order, "a team without lanes gathers");
  if (team.size() == communicator.ranks() && team.host_count() == 1) return communicator.all_gather(whole, part);
  const Tensor own = whole.reshaped(team.size(), part.elements()).row_range(team.slot, 1);
  if (own.data != part.data) kernels.copy(own, part);
  for (const Round& round : gather_rounds(team, whole)) communicator.exchange(round);
  communicator.count_collective();
}

void reduce_scatter(Kernels& kernels, Communicator& communicator, const Team& team, const Tensor& sum,
                    const Tensor& terms, const ReductionScratch& scratch, bool accumulate) {
  if (team.size() > 1) communicator.count_collective();
  if (scratch.outgoing) kernels.convert(scratch.outgoing, terms);
  const Tensor sent = scratch.outgoing ? scratch.outgoing : terms;
  if (!team.has_two_levels())
    return reduce_in_one_level(kernels, communicator, team, sum, sent, scratch.incoming, accumulate);

  add_up_within_host(kernels, communicator, team, scratch);
  const Tensor by_host = scratch.incoming.row_range(0, team.host_count());
  Round round;
  for_served_slots(team, [&](int owner, int slot) { round.sends.emplace_back(owner, sent.row_range(slot, 1)); });
  for_others(team.host, team.host_count(),
             [&](int host) { round.receives.emplace_back(team.agent(team.place, host), by_host.row_range(host, 1)); });
  communicator.exchange(round);
  kernels.sum_parts(sum, by_host, sent.row_range(team.slot, 1), team.host, accumulate);
}

}  // namespace shardwise
