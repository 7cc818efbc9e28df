#include "sharding/layout.h"

#include "runtime/error.h"
#include "runtime/numerics/exact_sum.h"

namespace shardwise {
namespace {

constexpr int64_t aligned_elements = sum_block;  // at least 128 bytes, for every tensor and shard

// Below this size a collective's time is mostly latency.
constexpr int64_t shared_bucket_elements = int64_t{1} << 20;

struct Group {
  std::string name;
  int first_unit = 0;
  std::vector<int> parameters;
  int64_t elements = 0;
};

// A tied weight goes with the first unit that uses it.
std::vector<Group> groups_by_first_use(const Model& model, bool fusion, bool apart) {
  std::vector<int> users(model.parameters.size());
  for (const auto& unit : model.units) {
    for (const int index : unit->traits().parameters) ++users.at(index);
  }
  const auto stands_alone = [&](int index) { return !fusion || (apart && users[index] > 1); };
  std::vector<Group> groups;
  std::vector<bool> seen(model.parameters.size());
  for (int unit = 0; unit < std::ssize(model.units); ++unit) {
    const Unit::Traits& traits = model.units[unit]->traits();
    for (const int index : traits.parameters) {
      if (seen.at(index)) continue;
      seen[index] = true;
      const Parameter& parameter = model.parameters[index];
      if (stands_alone(index) || groups.empty() || groups.back().first_unit != unit ||
          stands_alone(groups.back().parameters.back())) {
        groups.push_back({.name = stands_alone(index) ? parameter.name : traits.name, .first_unit = unit});
      }
      groups.back().parameters.push_back(index);
      groups.back().elements += parameter.elements();
    }
  }
  expect(std::ranges::count(seen, false) == 0, "a model has a parameter that no unit uses");
  return groups;
}

std::vector<Group> with_small_groups_joined(const std::vector<Group>& groups, int64_t model_elements) {
  // A small model still gets several buckets: with one, stage 3 would hold all of it.
  const int64_t limit = std::min(shared_bucket_elements, model_elements / 8);
  std::vector<Group> joined;
  for (const Group& group : groups) {
    const int64_t before = joined.empty() ? 0 : joined.back().elements;
    const bool negligible = group.elements <= std::min(limit, before / 32);
    if (joined.empty() || (before + group.elements > limit && !negligible)) {
      joined.push_back(group);
      continue;
    }
    joined.back().parameters.insert(joined.back().parameters.end(), group.parameters.begin(), group.parameters.end());
    joined.back().elements += group.elements;
  }
  return joined;
}

// How a unit sees its parameter number `position`. Only where that lies is left open.
UnitLayout::Slot slot_of(const Model& model, const Unit::Traits& traits, size_t position) {
  const Parameter& parameter = model.parameters[traits.parameters[position]];
  const int64_t columns = parameter.shape.empty() ? 1 : parameter.shape.back();
  const int64_t multiple = position + 1 == traits.parameters.size() ? traits.last_parameter_rows_multiple : 1;
  return {.rows = round_up(parameter.elements() / columns, multiple),
          .columns = columns,
          .overwrites = traits.overwrites_gradients && parameter.shape.size() >= 2};
}

// By parameter: the most elements that any unit sees of it.
std::vector<int64_t> padded_sizes(const Model& model) {
  std::vector<int64_t> sizes(model.parameters.size());
  for (const auto& unit : model.units) {
    const Unit::Traits& traits = unit->traits();
    for (size_t position = 0; position < traits.parameters.size(); ++position) {
      int64_t& size = sizes[traits.parameters[position]];
      size = std::max(size, slot_of(model, traits, position).elements());
    }
  }
  return sizes;
}

Bucket bucket_of(Group group, const Model& model, const std::vector<int64_t>& sizes, int ranks) {
  std::ranges::sort(group.parameters, {},
                    [&](int index) { return std::pair(!model.parameters[index].decays(), index); });
  Bucket bucket{.name = group.name, .first_unit = group.first_unit};
  int64_t end = 0;
  for (const int index : group.parameters) {
    const Parameter& parameter = model.parameters[index];
    bucket.entries.push_back({index, end, parameter.elements()});
    end += round_up(sizes[index], aligned_elements);
    if (parameter.decays()) bucket.decayed = end;
  }
  bucket.shard = round_up(divide_up(end, ranks), aligned_elements);
  bucket.elements = bucket.shard * ranks;
  return bucket;
}

}  // namespace

Layout lay_out(const Model& model, int ranks, bool fusion, bool apart) {
  std::vector<Group> groups = groups_by_first_use(model, fusion, apart);
  if (fusion && !apart) groups = with_small_groups_joined(groups, model.parameter_count());

  const std::vector<int64_t> sizes = padded_sizes(model);
  Layout layout;
  std::vector<std::pair<int, int64_t>> homes(model.parameters.size());  // bucket and offset
  for (const Group& group : groups) {
    layout.buckets.push_back(bucket_of(group, model, sizes, ranks));
    for (const Bucket::Entry& entry : layout.buckets.back().entries) {
      homes[entry.parameter] = {static_cast<int>(layout.buckets.size()) - 1, entry.offset};
    }
  }
  for (const auto& unit : model.units) {
    UnitLayout& view = layout.units.emplace_back();
    for (const int index : unit->traits().parameters) {
      const auto [bucket, offset] = homes[index];
      const auto position = std::ranges::find(view.buckets, bucket) - view.buckets.begin();
      if (position == std::ssize(view.buckets)) view.buckets.push_back(bucket);
      UnitLayout::Slot& slot = view.slots.emplace_back(slot_of(model, unit->traits(), view.slots.size()));
      slot.bucket = static_cast<int>(position);
      slot.offset = offset;
    }
  }
  return layout;
}

}  // namespace shardwise
