#include "data/mixture.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/io/hash.h"
#include "runtime/numerics/random.h"

namespace shardwise {
namespace {

constexpr int64_t whole_weight = int64_t{1} << 40;

// The first set takes its share of the places, evenly spaced. The second takes its share of those left, and so on.
class MixedOrder final : public Samples {
 public:
  MixedOrder(const Datasets& sets, std::vector<int64_t> weights, int64_t places, std::optional<uint64_t> seed)
      : weights_(std::move(weights)), from_here_(weights_.size()), places_(places) {
    std::partial_sum(weights_.rbegin(), weights_.rend(), from_here_.rbegin());
    for (size_t set = 0; set < sets.size(); ++set) {
      orders_.push_back(
          sets[set]->in_order(taken(set, places), seed ? std::optional(child_key(*seed, set)) : std::nullopt));
      places -= orders_.back()->count();
    }
  }

  int64_t count() const override { return places_; }
  SampleShape shape(int64_t place) const override {
    const auto [order, within] = find(place);
    return order->shape(within);
  }
  void read(int64_t place, const NamedTensors& inputs) const override {
    const auto [order, within] = find(place);
    order->read(within, inputs);
  }

  const Samples& order_of(size_t set) const { return *orders_[set]; }

 private:
  // How many places a set takes, of the first `places` that the earlier sets have left.
  int64_t taken(size_t set, int64_t places) const {
    return static_cast<int64_t>((static_cast<__int128_t>(places) * weights_[set] + from_here_[set] / 2) /
                                from_here_[set]);
  }
  // The order of the set whose turn it is, and the place within that.
  std::pair<const Samples*, int64_t> find(int64_t place) const {
    size_t set = 0;
    for (; taken(set, place + 1) == taken(set, place); ++set) place -= taken(set, place);
    return {orders_[set].get(), taken(set, place)};
  }

  std::vector<int64_t> weights_;
  std::vector<int64_t> from_here_;  // the sum of a set's weight and those after it
  int64_t places_;
  std::vector<std::unique_ptr<const Samples>> orders_;
};

}  // namespace

Mixture::Mixture(Datasets parts, const std::vector<double>& weights) : JoinedSet(std::move(parts)) {
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (const double weight : weights)
    weights_.push_back(std::max<int64_t>(1, std::llround(weight / sum * whole_weight)));
}

double Mixture::share_of(size_t part) const { return static_cast<double>(weights_[part]) / whole_weight; }

std::string Mixture::summary() const {
  std::string text;
  for (size_t part = 0; part < parts().size(); ++part)
    text += fmt::format("{}{:.3g}% from {}", part == 0 ? "" : "\n", 100 * share_of(part), parts()[part]->summary());
  return text;
}

std::string Mixture::fingerprint(Coverage coverage) const {
  return Hash().add(JoinedSet::fingerprint(coverage)).add(fmt::format("{}", weights_)).digest();
}

void Mixture::check(const Samples& run, int rank, int ranks) const {
  const auto& order = dynamic_cast<const MixedOrder&>(run);
  for (size_t part = 0; part < parts().size(); ++part) parts()[part]->check(order.order_of(part), rank, ranks);
}

std::unique_ptr<const Samples> Mixture::in_order(int64_t places, std::optional<uint64_t> seed) const {
  return std::make_unique<MixedOrder>(parts(), weights_, places, seed);
}

}  // namespace shardwise
