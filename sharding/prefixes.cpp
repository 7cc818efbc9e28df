#include "sharding/prefixes.h"

#include <algorithm>
#include <map>

#include "runtime/sample_reader.h"

namespace shardwise {
namespace {

// The distinct tokens that a row adds follow each other, so only the places where a row branches off need a map.
class TreeBuilder {
 public:
  explicit TreeBuilder(const Model& model)
      : reader_(model.inputs), has_targets_(std::ranges::count(model.inputs, "targets", &Input::name) > 0) {}

  void add_sample(const Samples& samples, int64_t index) {
    SampleShape shape = samples.shape(index);
    if (shape.row_lengths.empty()) shape.row_lengths = {shape.tokens};
    const NamedTensors inputs = reader_.read(samples, index, shape.tokens);
    int64_t first = 0;
    for (const int64_t length : shape.row_lengths) {
      const auto row = [&](const char* name) { return numbers_in(inputs[name].row_range(first, length)); };
      add_row(row("input_ids"), has_targets_ ? row("targets") : std::span<int32_t>{});
      first += length;
    }
  }

  int64_t tokens() const { return std::ssize(tree_.nodes); }
  int64_t distinct() const { return std::ssize(nodes_); }

  void give_to(Rows& rows) {
    rows.nodes = std::move(tree_.nodes);
    rows.distinct_offsets = std::move(tree_.distinct_offsets);
    rows.repeats = std::move(tree_.repeats);
    rows.repeated_targets = tree_.repeated_targets;
  }

 private:
  static constexpr int32_t root = -1;

  struct Node {
    int32_t parent, id, target;
  };

  // `root` if there is none.
  int32_t child_of(int32_t parent, int32_t id) const {
    const int32_t next = parent + 1;
    if (next < distinct() && nodes_[next].parent == parent && nodes_[next].id == id) return next;
    const auto branch = branches_.find({parent, id});
    return branch != branches_.end() ? branch->second : root;
  }

  void add_row(std::span<const int32_t> ids, std::span<const int32_t> targets) {
    const auto target_at = [&](size_t at) { return targets.empty() ? no_target : targets[at]; };
    int32_t parent = root;
    size_t at = 0;
    for (; at < ids.size() && child_of(parent, ids[at]) != root; ++at) {
      parent = tree_.nodes.emplace_back(child_of(parent, ids[at]));
      tree_.repeated_targets += target_at(at) != no_target && target_at(at) == nodes_[parent].target ? 1 : 0;
    }
    tree_.repeats.push_back(static_cast<int32_t>(at));
    if (at < ids.size()) branches_[{parent, ids[at]}] = static_cast<int32_t>(distinct());
    for (; at < ids.size(); ++at) {
      nodes_.push_back({parent, ids[at], target_at(at)});
      parent = tree_.nodes.emplace_back(static_cast<int32_t>(distinct() - 1));
    }
    tree_.distinct_offsets.push_back(static_cast<int32_t>(distinct()));
  }

  SampleReader reader_;
  bool has_targets_;
  std::vector<Node> nodes_;
  std::map<std::pair<int32_t, int32_t>, int32_t> branches_;  // by parent and id
  Rows tree_{.distinct_offsets = {0}};
};

}  // namespace

void share_prefixes(Rows& rows, const Samples& samples, const Model& model) {
  constexpr int64_t tokens_per_least_saving = 32;
  if (rows.offsets.size() <= 2) return;
  TreeBuilder builder(model);
  for (const int64_t sample : rows.samples) builder.add_sample(samples, sample);
  if (builder.tokens() - builder.distinct() > builder.tokens() / tokens_per_least_saving) builder.give_to(rows);
}

void fill_prefix_tree(const MicroBatch& batch, const Rows& rows) {
  const PrefixTree& tree = batch.prefixes;
  std::ranges::copy(rows.nodes, tree.nodes.row<int32_t>());
  std::ranges::copy(rows.repeats, tree.repeats.row<int32_t>());
  list_members(tree.copies, rows.nodes);
  int32_t distinct = 0;
  for (int32_t token = 0; token < rows.tokens(); ++token) {
    *tree.first_copies.offsets.row<int32_t>(token) = distinct;
    if (rows.nodes[token] < distinct) continue;
    *tree.firsts.row<int32_t>(distinct) = token;
    *tree.ids.row<int32_t>(distinct) = *batch.inputs["input_ids"].row<int32_t>(token);
    *tree.positions.row<int32_t>(distinct++) = *batch.positions.row<int32_t>(token);
  }
  *tree.first_copies.offsets.row<int32_t>(rows.tokens()) = distinct;
}

RowLengths with_shared_starts(RowLengths lengths, const Samples& samples, int64_t step, const Model& model) {
  constexpr int64_t most_samples = 256;
  const int64_t count = std::min(most_samples, samples.count());
  int64_t within = 0;
  int64_t between = 0;
  for (int64_t first = 0; first < count; first += step) {
    TreeBuilder together(model);
    for (int64_t sample = first; sample < std::min(count, first + step); ++sample) {
      TreeBuilder alone(model);
      alone.add_sample(samples, sample);
      together.add_sample(samples, sample);
      within += alone.tokens() - alone.distinct();
      between += alone.distinct();
    }
    between -= together.distinct();
  }
  lengths.shared_within = static_cast<double>(within) / static_cast<double>(std::max<int64_t>(1, count));
  lengths.shared_between =
      static_cast<double>(between) / static_cast<double>(std::max<int64_t>(1, count - divide_up(count, step)));
  return lengths;
}

}  // namespace shardwise
