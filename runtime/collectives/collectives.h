// All-gather and reduce-scatter, as rounds of messages. Where a team spans hosts, both go in two levels, so that each
// part of the array crosses to a host once, as in a ring. They run on the comm stream.
#pragma once

#include <array>

#include "runtime/collectives/team.h"
#include "runtime/communicator.h"
#include "runtime/kernels.h"

namespace shardwise {

// Each member sends its own slot of `whole` to that lane's agents, and the agents then pass their lanes round their
// hosts.
std::array<Round, 2> gather_rounds(const Team& team, const Tensor& whole);

// `whole` gets each member's `part` in that member's slot. A part may lie there already.
void all_gather(Kernels& kernels, Communicator& communicator, const Team& team, const Tensor& whole,
                const Tensor& part);

// Each is a number of rows as long as the sum.
struct ReductionScratch {
  Tensor outgoing{};  // one for each member, in the type that is sent. In one level, fp32 does without it
  Tensor incoming{};  // Team::incoming_slots, in that type
  Tensor partial{};   // in two levels: one for each host, in fp32
};

// sum = the sum of all members' rows of `terms` for this rank's slot, or += with `accumulate`. Without that, `sum` may
// be this rank's own row.
//
// Each term is rounded once to the type that is sent, the owner's too, and they are added in fp32 and in a fixed order.
// In two levels, each host's sum is rounded once more. A ring would round at every hop, in an order of its own.
void reduce_scatter(Kernels& kernels, Communicator& communicator, const Team& team, const Tensor& sum,
                    const Tensor& terms, const ReductionScratch& scratch, bool accumulate);

}  // namespace shardwise
