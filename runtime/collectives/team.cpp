#include "runtime/collectives/team.h"

#include <algorithm>
#include <optional>

#include "runtime/error.h"

namespace shardwise {
namespace {

int64_t slots_served(const Team& team, int host, int place) {
  int64_t slots = 0;
  for (int lane = place; lane < team.lane_count(); lane += team.size_of_host(host)) slots += team.size_of_lane(lane);
  return slots;
}

struct Partition {
  Team own;
  std::vector<int> owners;  // team after team, each by slot
};

// Cuts `members` into teams of `size`, whose members must each stand host after host.
Partition partition(std::span<const int> members, int size, const Hosts& hosts, int rank) {
  const auto is_beside = [&](int other) { return hosts.of(other) == hosts.of(rank); };
  std::optional<Team> own;
  std::vector<int> owners;
  int64_t gathered = 0;
  int64_t reduced = 0;
  for (size_t first = 0; first < members.size(); first += size) {
    const std::span<const int> some = members.subspan(first, size);
    const bool is_own = std::ranges::find(some, rank) != some.end();
    const auto neighbour = std::ranges::find_if(some, is_beside);
    Team team(some, hosts, is_own ? rank : (neighbour != some.end() ? *neighbour : some.front()));
    owners.insert(owners.end(), team.owners.begin(), team.owners.end());
    if (neighbour == some.end()) continue;
    gathered += team.gather.leaving_host;
    reduced += team.reduction.leaving_host;
    if (is_own) own = std::move(team);
  }
  if (!own) throw std::logic_error("a rank is in no team");
  own->gather.leaving_host = gathered;
  own->reduction.leaving_host = reduced;
  return {std::move(*own), std::move(owners)};
}

}  // namespace

Team::Team(std::span<const int> by_host, const Hosts& hosts, int rank) : members(by_host.begin(), by_host.end()) {
  const int count = static_cast<int>(members.size());
  for (int index = 0; index < count; ++index) {
    if (index == 0 || hosts.of(members[index]) != hosts.of(members[index - 1])) host_starts.push_back(index);
    if (members[index] != rank) continue;
    host = static_cast<int>(host_starts.size()) - 1;
    place = index - host_starts.back();
  }
  host_starts.push_back(count);

  owners.reserve(count);
  for (int lane = 0; size() < count; ++lane) {
    lane_starts.push_back(size());
    for (int other = 0; other < host_count(); ++other) {
      if (lane == place && other == host) slot = size();
      if (lane < size_of_host(other)) owners.push_back(agent(lane, other));
    }
  }
  lane_starts.push_back(count);

  const int64_t local = size_of_host(host);
  const int64_t remote_hosts = host_count() - 1;
  const int64_t lanes = std::ssize(own_lanes());
  const int64_t served = slots_served(*this, host, place);
  gather = {remote_hosts + served * (local - 1), remote_hosts, local * remote_hosts,
            remote_hosts + lanes * (local - 1)};
  reduction = {count - 1, served - 1, count - local, lane_count() - lanes + served - 1};
  incoming_slots = count;
  for (int other = 0; other < host_count(); ++other)
    incoming_slots = std::max(incoming_slots, size_of_host(other) * slots_served(*this, other, 0));
}

std::vector<int> Team::own_lanes() const {
  std::vector<int> lanes;
  for (int lane = place; lane < lane_count(); lane += size_of_host(host)) lanes.push_back(lane);
  return lanes;
}

Team Team::with_rank_order(std::vector<int> new_owners) const {
  Team team = *this;
  team.slot = static_cast<int>(std::ranges::find(new_owners, owners[slot]) - new_owners.begin());
  team.owners = std::move(new_owners);
  team.in_rank_order = true;
  const int64_t local = size_of_host(host);
  team.reduction = {size() - 1, size() - local, local * (size() - local), size() - 1};
  team.incoming_slots = size();
  return team;
}

Teams make_teams(const Hosts& hosts, int rank, int ranks, int group_size) {
  expect(ranks % group_size == 0, "the size of a group does not divide the ranks");
  const std::vector<int> order = hosts.in_order(ranks);
  const Team everyone(order, hosts, rank);
  const Team alone(std::span(&rank, 1), hosts, rank);
  if (group_size == ranks) return {everyone, alone, everyone.with_rank_order(everyone.owners)};
  if (group_size == 1) return {alone, everyone, everyone.with_rank_order(everyone.owners)};

  Partition groups = partition(order, group_size, hosts, rank);
  const int group_count = ranks / group_size;
  std::vector<int> by_slot(ranks);
  for (int index = 0; index < ranks; ++index)
    by_slot[index % group_size * group_count + index / group_size] = groups.owners[index];
  Partition replicas = partition(by_slot, group_count, hosts, rank);
  return {std::move(groups.own), std::move(replicas.own), everyone.with_rank_order(std::move(replicas.owners))};
}

}  // namespace shardwise
