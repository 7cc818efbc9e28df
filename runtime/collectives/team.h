// The ranks that take part in a collective, as one of them sees it: what PyTorch calls a process group.
//
// Each member owns one slot, an equal part of the array. The members that have the same place on their hosts form a
// lane, and a lane's slots are adjacent. Every host has an agent for each lane, through which that lane's data enters
// and leaves the host once. For ranks 0, 1 and 2 on one host, and 3 and 4 on another:
//
//   slot                    0  1 | 2  3 | 4
//   owner                   0  3 | 1  4 | 2
//   agent on the first host    0 |    1 | 2
//   agent on the second        3 |    4 | 3      a smaller host's members take several lanes each
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/collectives/hosts.h"

namespace shardwise {

// What a rank sends in one collective, counted in slots.
struct Volume {
  int64_t sent = 0;
  int64_t leaving = 0;       // the part of `sent` that goes to other hosts
  int64_t leaving_host = 0;  // `leaving`, summed over all ranks of this rank's host
  int64_t messages = 0;

  // Converts slots to bytes.
  Volume of_size(int64_t slot_bytes) const {
    return {sent * slot_bytes, leaving * slot_bytes, leaving_host * slot_bytes, messages};
  }
};

struct Team {
  // The members stand host after host, and `rank` is among them.
  Team(std::span<const int> by_host, const Hosts& hosts, int rank);

  int size() const { return static_cast<int>(owners.size()); }
  int host_count() const { return static_cast<int>(host_starts.size()) - 1; }
  int lane_count() const { return static_cast<int>(lane_starts.size()) - 1; }
  int size_of_host(int number) const { return host_starts[number + 1] - host_starts[number]; }
  int size_of_lane(int lane) const { return lane_starts[lane + 1] - lane_starts[lane]; }
  int agent(int lane, int on_host) const { return members[host_starts[on_host] + lane % size_of_host(on_host)]; }
  // The lanes whose agent this rank is.
  std::vector<int> own_lanes() const;
  // Whether a reduction first adds up within hosts.
  bool has_two_levels() const { return !in_rank_order && host_count() > 1 && lane_count() > 1; }
  // The same ranks with other slots, which reduce in one level and in the order of their ranks. They must be all ranks.
  Team with_rank_order(std::vector<int> new_owners) const;

  std::vector<int> members;      // host after host
  std::vector<int> host_starts;  // in `members`, and their end
  std::vector<int> owners;       // by slot
  std::vector<int> lane_starts;  // in `owners`, and their end
  int host = 0;                  // this rank's host, its place on that host, and its slot, within the team
  int place = 0;
  int slot = 0;
  bool in_rank_order = false;
  Volume gather{};
  Volume reduction{};
  int64_t incoming_slots = 0;  // the most that any member holds of what it receives in a reduction
};

// A job's ranks, cut into groups of equal size that follow the hosts. An array is split among the ranks of a group, and
// each of those parts again among its replicas in all groups.
struct Teams {
  Team group;
  Team replicas;  // the ranks that have the same slot as this rank, one from each group
  Team all;       // All ranks, with one slot each. It reduces in rank order, and does not gather.
};

// In these teams, `leaving_host` also counts the other teams of the same kind that have ranks on this host.
Teams make_teams(const Hosts& hosts, int rank, int ranks, int group_size);

}  // namespace shardwise
