#include "sharding/layout.h"

#include <array>
#include <map>

#include "runtime/error.h"
#include "runtime/numerics/exact_sum.h"
#include "runtime/numerics/nf4.h"
#include "runtime/objective.h"
#include "runtime/sorting.h"

namespace shardwise {
namespace {

constexpr int64_t aligned_elements = sum_block;  // at least 128 bytes, for every tensor and shard
static_assert(aligned_elements % Nf4Block::elements == 0, "each tensor starts a block");
constexpr int64_t aligned_nf4_elements = 4 * Nf4Block::elements;  // a shard's bytes are then a multiple of 16

// Below this size a collective's time is mostly latency.
constexpr int64_t shared_bucket_elements = int64_t{1} << 20;

enum class Kind : uint8_t { trained, matrix, quantized, frozen, packed };

struct KindOf {
  Kind operator()(const Parameter& parameter) const {
    if (!parameter.frozen) return rule != nullptr && rule->takes(parameter) ? Kind::matrix : Kind::trained;
    if (!parameter.quantized) return Kind::frozen;
    return parameter.stays_packed || (multiplies_nf4 && parameter.is_only_multiplied) ? Kind::packed : Kind::quantized;
  }

  const MatrixRule* rule;
  bool multiplies_nf4;
};

struct Group {
  std::string name;
  int first_unit = 0;
  Kind kind = Kind::trained;
  std::vector<int> parameters;
  int64_t elements = 0;
};

// A tied weight goes with the first unit that uses it.
std::vector<Group> groups_by_first_use(const Model& model, bool fusion, bool apart, const KindOf& kind_of) {
  constexpr std::array suffixes{"", " (matrices)", " (NF4)", " (frozen)", " (packed NF4)"};
  std::vector<int> users(model.parameters.size());
  for (const auto& unit : model.units) {
    for (const int index : unit->traits().parameters) ++users.at(index);
  }
  const auto stands_alone = [&](int index) { return !fusion || (apart && users[index] > 1); };
  std::vector<Group> groups;
  std::vector<bool> seen(model.parameters.size());
  for (int unit = 0; unit < std::ssize(model.units); ++unit) {
    const Unit::Traits& traits = model.units[unit]->traits();
    std::vector<int> by_kind = traits.parameters;
    sort_stably(by_kind, [&](int index) { return kind_of(model.parameters[index]); });
    for (const int index : by_kind) {
      if (seen.at(index)) continue;
      seen[index] = true;
      const Parameter& parameter = model.parameters[index];
      const Kind kind = kind_of(parameter);
      if (stands_alone(index) || groups.empty() || groups.back().first_unit != unit || groups.back().kind != kind ||
          stands_alone(groups.back().parameters.back())) {
        groups.push_back(
            {stands_alone(index) ? parameter.name : traits.name + suffixes.at(static_cast<size_t>(kind)), unit, kind});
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
  std::map<Kind, size_t> latest;  // of the joined groups
  for (size_t index = 0; index < groups.size(); ++index) {
    const Group& group = groups[index];
    Group* before = latest.contains(group.kind) ? &joined[latest[group.kind]] : nullptr;
    // A unit of next to nothing, such as a tied head, shares even a large neighbour's bucket. Part of a unit does not:
    // the frozen norms of every block would end up in the embedding's bucket, and have it gathered each time.
    const bool whole_unit = index + 1 == groups.size() || groups[index + 1].first_unit != group.first_unit;
    const bool neighbours = index > 0 && groups[index - 1].kind == group.kind;
    const bool fits =
        before != nullptr && (before->elements + group.elements <= limit ||
                              (whole_unit && neighbours && group.elements <= std::min(limit, before->elements / 32)));
    if (!fits) {
      latest[group.kind] = joined.size();
      joined.push_back(group);
      continue;
    }
    before->parameters.insert(before->parameters.end(), group.parameters.begin(), group.parameters.end());
    before->elements += group.elements;
  }
  return joined;
}

// Describes how a unit sees its parameter number `position`. The caller fills in what follows from its bucket.
UnitLayout::Slot slot_of(const Model& model, const Unit& unit, size_t position) {
  const Unit::Traits& traits = unit.traits();
  const Parameter& parameter = model.parameters[traits.parameters[position]];
  const int64_t columns = parameter.shape.empty() ? 1 : parameter.shape.back();
  return {.rows = rows_seen(model, unit, position),
          .columns = columns,
          .overwrites = traits.overwrites_gradients && parameter.shape.size() >= 2 && !parameter.frozen,
          .frozen = parameter.frozen};
}

// By parameter: the most elements that any unit sees of it.
std::vector<int64_t> padded_sizes(const Model& model) {
  std::vector<int64_t> sizes(model.parameters.size());
  for (const auto& unit : model.units) {
    const Unit::Traits& traits = unit->traits();
    for (size_t position = 0; position < traits.parameters.size(); ++position) {
      int64_t& size = sizes[traits.parameters[position]];
      size = std::max(size, slot_of(model, *unit, position).elements());
    }
  }
  return sizes;
}

Bucket bucket_of(Group group, const Model& model, const std::vector<int64_t>& sizes, int ranks) {
  std::ranges::sort(group.parameters, {},
                    [&](int index) { return std::pair(!model.parameters[index].decays(), index); });
  Bucket bucket{.name = group.name,
                .first_unit = group.first_unit,
                .frozen = group.kind > Kind::matrix,
                .quantized = group.kind == Kind::quantized || group.kind == Kind::packed,
                .stays_packed = group.kind == Kind::packed,
                .needs_whole_matrices = group.kind == Kind::matrix};
  int64_t end = 0;
  for (const int index : group.parameters) {
    const Parameter& parameter = model.parameters[index];
    bucket.entries.push_back({index, end, parameter.elements()});
    end += round_up(sizes[index], aligned_elements);
  }
  bucket.shard = round_up(divide_up(end, ranks), bucket.quantized ? aligned_nf4_elements : aligned_elements);
  bucket.elements = bucket.shard * ranks;
  return bucket;
}

}  // namespace

Bucket Bucket::in_blocks(int64_t block) const {
  Bucket scaled = *this;
  for (Entry& entry : scaled.entries) entry = {entry.parameter, entry.offset / block, divide_up(entry.count, block)};
  scaled.shard /= block;
  scaled.elements /= block;
  return scaled;
}

Layout lay_out(const Model& model, int ranks, bool fusion, bool apart, const Optimizer* optimizer,
               bool multiplies_nf4) {
  std::vector<Group> groups = groups_by_first_use(
      model, fusion, apart, {optimizer != nullptr ? optimizer->matrix_rule() : nullptr, multiplies_nf4});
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
      UnitLayout::Slot& slot = view.slots.emplace_back(slot_of(model, *unit, view.slots.size()));
      slot.bucket = static_cast<int>(position);
      slot.offset = offset;
      slot.is_packed = layout.buckets[bucket].stays_packed;
    }
    std::ranges::copy_if(view.buckets, std::back_inserter(view.trained_buckets),
                         [&](int bucket) { return !layout.buckets[bucket].frozen; });
  }
  const auto trained = std::ranges::find(layout.buckets, false, &Bucket::frozen);
  layout.first_trained_unit =
      trained != layout.buckets.end() ? trained->first_unit : static_cast<int>(model.units.size());
  return layout;
}

}  // namespace shardwise
