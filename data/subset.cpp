#include "data/subset.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/io/text.h"
#include "runtime/numerics/random.h"

namespace shardwise {
namespace {

class Subset final : public Dataset {
 public:
  Subset(std::shared_ptr<const Dataset> set, int64_t count, std::function<int64_t(int64_t)> sample_at,
         std::string summary, std::string choice = "")
      : set_(std::move(set)),
        count_(count),
        sample_at_(std::move(sample_at)),
        summary_(std::move(summary)),
        choice_(std::move(choice)) {}

  int64_t count() const override { return count_; }
  SampleShape shape(int64_t index) const override { return set_->shape(sample_at_(index)); }
  void read(int64_t index, const NamedTensors& inputs) const override { set_->read(sample_at_(index), inputs); }

  int64_t longest_sample() const override { return set_->longest_sample(); }
  RowLengths lengths() const override { return set_->lengths(); }
  bool is_worth_showing() const override { return set_->is_worth_showing(); }
  std::string summary() const override { return summary_; }
  std::string fingerprint(Coverage coverage) const override {
    return choice_.empty() ? set_->fingerprint(coverage)
                           : Hash().add(set_->fingerprint(coverage)).add(choice_).digest();
  }
  // A row within a stream is passed over, since it may lie outside this part.
  void visit_rows(const RowVisitor& visit) const override {
    int64_t index = 0;
    set_->visit_rows([&](int64_t sample, uint64_t hash) {
      if (index < count_ && sample == sample_at_(index)) visit(index++, hash);
    });
  }
  void check(const Samples& run, int rank, int ranks) const override { set_->check(run, rank, ranks); }

 private:
  std::shared_ptr<const Dataset> set_;
  int64_t count_;
  std::function<int64_t(int64_t)> sample_at_;  // it rises
  std::string summary_;
  std::string choice_;  // says which samples it has, where the settings do not
};

// The start of stretch `index`, where `count` are cut into `stretches`.
int64_t stretch_start(int64_t index, int64_t stretches, int64_t count) {
  return static_cast<int64_t>(static_cast<__int128_t>(index) * count / stretches);
}

// The sample that is at `index` once `count` samples, in rising order, have been left out.
template <class LeftOut>
int64_t passing_over(int64_t index, int64_t count, const LeftOut& left_out) {
  int64_t low = 0;  // A binary search for the number of left-out samples before this index.
  for (int64_t high = count; low < high;) {
    const int64_t middle = (low + high) / 2;
    left_out(middle) - middle <= index ? low = middle + 1 : high = middle;
  }
  return index + low;
}

// One sample from each of `stretches` equal ranges.
auto one_of_each_stretch(int64_t stretches, int64_t count, uint64_t key) {
  return [=](int64_t index) {
    const int64_t first = stretch_start(index, stretches, count);
    return first + static_cast<int64_t>(child_key(key, index) % (stretch_start(index + 1, stretches, count) - first));
  };
}

}  // namespace

Split hold_out(const std::shared_ptr<const Dataset>& set, int64_t held, int64_t most, uint64_t seed) {
  const int64_t count = set->count();
  expect(held > 0 && held < count, "a part of a set is all or nothing");
  const auto drawn = one_of_each_stretch(held, count, root_key(seed, Draw::held_out));
  const auto left = [=](int64_t index) { return passing_over(index, held, drawn); };
  const int64_t used = std::min(held, most);
  return {std::make_unique<Subset>(set, count - held, left,
                                   fmt::format("{}; {} held out", set->summary(), format_count(held))),
          std::make_unique<Subset>(
              set, used, [=](int64_t index) { return drawn(stretch_start(index, used, held)); },
              counted(used, "sample") + " held out of the training set")};
}

std::unique_ptr<Dataset> first_samples(const std::shared_ptr<const Dataset>& set, int64_t count) {
  return std::make_unique<Subset>(set, count, std::identity{},
                                  fmt::format("the first {} of {}", format_count(count), set->summary()));
}

std::unique_ptr<Dataset> sample_range(const std::shared_ptr<const Dataset>& set, int64_t first, int64_t end) {
  const std::string choice = fmt::format("samples {} to {}", format_count(first + 1), format_count(end));
  return std::make_unique<Subset>(
      set, end - first, [=](int64_t index) { return first + index; }, fmt::format("{} of {}", choice, set->summary()),
      choice);
}

std::unique_ptr<Dataset> drawn_samples(const std::shared_ptr<const Dataset>& set, int64_t count, uint64_t seed) {
  return std::make_unique<Subset>(
      set, count, one_of_each_stretch(count, set->count(), child_key(root_key(seed, Draw::held_out), UINT32_MAX)),
      fmt::format("{} drawn from {}", format_count(count), set->summary()), fmt::format("{} drawn by {}", count, seed));
}

std::unique_ptr<Dataset> without_samples(const std::shared_ptr<const Dataset>& set, std::vector<int64_t> left_out,
                                         std::string_view reason) {
  const int64_t count = std::ssize(left_out);
  std::string choice = Hash().add({reinterpret_cast<const char*>(left_out.data()), count * sizeof(int64_t)}).digest();
  auto sample_at = [count, left_out = std::move(left_out)](int64_t index) {
    return passing_over(index, count, [&](int64_t place) { return left_out[place]; });
  };
  return std::make_unique<Subset>(set, set->count() - count, std::move(sample_at),
                                  fmt::format("{}; {} left out {}", set->summary(), format_count(count), reason),
                                  std::move(choice));
}

}  // namespace shardwise
