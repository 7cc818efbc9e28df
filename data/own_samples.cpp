#include "data/own_samples.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/io/hash.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

class OwnSamples final : public Dataset {
 public:
  OwnSamples(const Samples& samples, std::vector<Input> inputs, std::optional<int64_t> most_tokens)
      : samples_(samples), inputs_(std::move(inputs)), longest_(most_tokens.value_or(1)) {
    if (samples.count() < 1) refuse("the program's set of samples is empty.");
    for (int64_t index = 0; !most_tokens && index < samples.count(); ++index)
      longest_ = std::max(longest_, samples.shape(index).tokens);
  }

  int64_t count() const override { return samples_.count(); }
  SampleShape shape(int64_t index) const override {
    const SampleShape found = samples_.shape(index);
    if (found.tokens < 0 || found.tokens > longest_ || found.targets < 0) {
      refuse("sample {} has {} tokens and {} targets, but data.sequence_length is {}.", index, found.tokens,
             found.targets, longest_);
    }
    return found;
  }
  void read(int64_t index, const NamedTensors& inputs) const override { samples_.read(index, inputs); }

  int64_t longest_sample() const override { return longest_; }
  bool is_worth_showing() const override { return false; }
  std::string summary() const override {
    return fmt::format("{} of up to {} tokens, from the program", counted(count(), "sample"), longest_);
  }

  // A program may make its samples slowly and without end, so even the whole digest takes only 16 MiB of them, evenly
  // spaced.
  std::string fingerprint(Coverage coverage) const override {
    std::vector<int64_t> indices{0, count() / 2, count() - 1};
    if (coverage == Coverage::whole) {
      int64_t bytes = 1;
      for (const Input& input : inputs_) bytes += longest_ * input.columns * size_of(input.type);
      const int64_t step = divide_up(count(), std::clamp<int64_t>((16 << 20) / bytes, 1, 1 << 16));
      for (int64_t index = 0; index < count(); index += step) indices.push_back(index);
    }
    Hash hash;
    hash.add(std::to_string(count()));
    for (const int64_t index : indices) {
      const int64_t tokens = shape(index).tokens;
      std::vector<std::vector<char>> memory;
      NamedTensors tensors;
      for (const Input& input : inputs_) {
        char* bytes = memory.emplace_back(tokens * input.columns * size_of(input.type)).data();
        tensors.tensors.emplace_back(input.name, Tensor::dense(bytes, input.type, tokens, input.columns));
      }
      read(index, tensors);
      for (const std::vector<char>& bytes : memory) hash.add({bytes.data(), bytes.size()});
    }
    return hash.digest();
  }

  void check(const Samples& run, int rank, int ranks) const override {
    for (int64_t place = rank; place < std::min(run.count(), count()); place += ranks) run.shape(place);
  }

 private:
  const Samples& samples_;
  std::vector<Input> inputs_;
  int64_t longest_;
};

}  // namespace

std::unique_ptr<Dataset> as_dataset(const Samples& samples, const std::vector<Input>& inputs,
                                    std::optional<int64_t> most_tokens) {
  return std::make_unique<OwnSamples>(samples, inputs, most_tokens);
}

}  // namespace shardwise
