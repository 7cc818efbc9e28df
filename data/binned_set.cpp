#include "data/binned_set.h"

#include <algorithm>
#include <map>

#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {

BinnedSet::BinnedSet(std::shared_ptr<const Dataset> rows, int64_t capacity)
    : rows_(std::move(rows)), capacity_(capacity) {
  constexpr int64_t rows_together = 1000;  // TRL packs each batch of Dataset.map on its own.
  for (int64_t first = 0; first < rows_->count(); first += rows_together)
    add_bins(first, std::min(rows_->count(), first + rows_together));
}

void BinnedSet::add_bins(int64_t first, int64_t end) {
  struct Bin {
    std::vector<int64_t> rows{};
    int64_t inputs = 0;
  };
  std::multimap<int64_t, int64_t, std::greater<>> by_inputs;
  for (int64_t row = first; row < end; ++row) by_inputs.emplace(rows_->shape(row).tokens, row);
  std::vector<Bin> bins;
  std::multimap<int64_t, size_t> by_room;  // Of bins with equal room, the one that has had it longest comes first.
  for (const auto& [inputs, row] : by_inputs) {
    if (inputs == 0) break;
    const int64_t tokens = std::min(capacity_, inputs + 1);
    auto best = by_room.lower_bound(tokens);
    if (best == by_room.end()) {
      best = by_room.emplace(capacity_, bins.size());
      bins.emplace_back();
    }
    const auto [room, bin] = *best;
    by_room.erase(best);
    by_room.emplace(room - tokens, bin);
    bins[bin].rows.push_back(row);
    bins[bin].inputs += inputs;
  }
  for (const Bin& bin : bins) {
    members_.insert(members_.end(), bin.rows.begin(), bin.rows.end());
    starts_.push_back(std::ssize(members_));
    longest_ = std::max(longest_, bin.inputs);
  }
}

std::span<const int64_t> BinnedSet::rows_of(int64_t bin) const {
  return std::span(members_).subspan(starts_[bin], starts_[bin + 1] - starts_[bin]);
}

SampleShape BinnedSet::shape(int64_t index) const {
  SampleShape bin;
  for (const int64_t row : rows_of(index)) {
    const SampleShape shape = rows_->shape(row);
    bin.tokens += shape.tokens;
    bin.targets += shape.targets;
    bin.masked += shape.masked;
    bin.row_lengths.push_back(shape.tokens);
  }
  return bin;
}

void BinnedSet::read(int64_t index, const NamedTensors& inputs) const {
  int64_t first = 0;
  for (const int64_t row : rows_of(index)) {
    const int64_t tokens = rows_->shape(row).tokens;
    NamedTensors part = inputs;
    for (auto& [name, tensor] : part.tensors) tensor = tensor.row_range(first, tokens);
    rows_->read(row, part);
    first += tokens;
  }
}

RowLengths BinnedSet::lengths() const {
  RowLengths of_bin;
  of_bin.add(rows_->lengths(), static_cast<double>(rows_->count()) / static_cast<double>(count()));
  return of_bin;
}

std::string BinnedSet::summary() const {
  return fmt::format("{}; packed into {} of up to {} tokens", rows_->summary(), counted(count(), "bin"),
                     format_count(capacity_));
}

std::string BinnedSet::fingerprint(Coverage coverage) const {
  return Hash().add(rows_->fingerprint(coverage)).add(fmt::format(" in bins of {}", capacity_)).digest();
}

}  // namespace shardwise
