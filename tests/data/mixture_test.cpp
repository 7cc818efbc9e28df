#include "data/mixture.h"

#include <array>

#include "data/reader.h"

namespace shardwise {

TEST_CASE("a mixture keeps its proportions in every stretch, and each set goes through whole epochs") {
  Reader reader;
  constexpr std::array sizes{5, 40, 3};
  const std::vector weights{0.5, 2.0, 1.5};
  Datasets sets;
  for (size_t set = 0; set < sizes.size(); ++set) {
    std::string rows;
    for (int row = 0; row < sizes.at(set); ++row) rows += fmt::format(R"({{"input_ids": [{}, {}]}})", set, row);
    sets.push_back(reader.open(fmt::format("{}.jsonl", set), rows));
  }
  const Mixture mixture(sets, weights);
  const std::optional<uint64_t> seed = GENERATE(std::optional<uint64_t>(), std::optional<uint64_t>(3));
  const std::vector<Sample> run = all_of(*mixture.in_order(400, seed));
  std::array<Ids, 3> drawn;
  for (size_t place = 0; place < run.size(); ++place) {
    drawn.at(run[place].first[0]).push_back(run[place].second[0]);
    for (size_t set = 0; set < sizes.size(); ++set)
      CHECK(std::abs(static_cast<double>(drawn.at(set).size()) - static_cast<double>(place + 1) * weights[set] / 4) <=
            1);
  }
  for (size_t set = 0; set < sizes.size(); ++set) {
    const int size = sizes.at(set);
    for (auto epoch = drawn.at(set).begin(); drawn.at(set).end() - epoch >= size; epoch += size)
      CHECK(std::ssize(std::set(epoch, epoch + size)) == size);
  }
  CHECK(std::is_sorted(drawn[1].begin(), drawn[1].begin() + 40) != seed.has_value());
  CHECK((all_of(*mixture.in_order(100, seed)) == std::vector(run.begin(), run.begin() + 100)));
  CHECK(mixture.fingerprint(Coverage::whole) != Mixture(sets, {1, 2, 1.5}).fingerprint(Coverage::whole));
  CHECK(mixture.fingerprint(Coverage::whole) == Mixture(sets, {1, 4, 3}).fingerprint(Coverage::whole));
}

}  // namespace shardwise
