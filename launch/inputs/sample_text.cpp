#include "launch/inputs/sample_text.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "data/tokenizer/unicode.h"
#include "runtime/kernels.h"
#include "runtime/sample_reader.h"

namespace shardwise {
namespace {

// Puts text in one line, and leaves out its middle if it is long.
std::string excerpt(const std::string& bytes) {
  constexpr size_t end_length = 90;
  std::string text = repaired_utf8(bytes);
  if (text.size() > 2 * end_length + 20) {
    size_t tail = text.size() - end_length;
    while ((text[tail] & 0xc0) == 0x80) ++tail;
    text = text.substr(0, valid_utf8(text.substr(0, end_length))) + " … " + text.substr(tail);
  }
  std::string line;
  for (const char letter : text) line += letter == '\n' ? "\\n" : (letter == '\t' ? "\\t" : std::string(1, letter));
  return line;
}

}  // namespace

std::string show_sample(const Samples& samples, const Model& model, const Tokenizer* tokenizer) {
  constexpr int most_runs = 6;
  int64_t index = 0;
  while (index < samples.count() && samples.shape(index).targets == 0) ++index;
  if (index == samples.count()) return "";
  const SampleShape shape = samples.shape(index);
  const int64_t count = shape.row_lengths.empty() ? shape.tokens : shape.row_lengths.front();
  SampleReader reader(model.inputs);
  const NamedTensors inputs = reader.read(samples, index, shape.tokens);
  Ids ids(count + 1);
  Ids labels(count + 1, no_target);
  std::copy_n(inputs["input_ids"].row<int32_t>(), count, ids.begin());
  if (std::ranges::count(model.inputs, "targets", &Input::name) > 0)
    std::copy_n(inputs["targets"].row<int32_t>(), count, labels.begin() + 1);
  ids.back() = labels.back();
  if (ids.back() == no_target) ids.pop_back();  // a sample holds its last token only as a target
  labels.resize(ids.size());
  std::string text;
  int64_t first = 0;
  for (int run = 0; first < std::ssize(ids) && run < most_runs; ++run) {
    const bool targets = labels[first] != no_target;
    const int64_t end = std::find_if(labels.begin() + first, labels.end(),
                                     [&](int32_t label) { return (label != no_target) != targets; }) -
                        labels.begin();
    const auto stretch = std::span(ids).subspan(first, end - first);
    const std::string part =
        excerpt(tokenizer != nullptr ? tokenizer->decode(stretch, first == 0 ? TextPlace::start : TextPlace::inside)
                                     : fmt::format("{}{}", first == 0 ? "" : " ", fmt::join(stretch, " ")));
    text += targets ? "⟦" + part + "⟧" : part;
    first = end;
  }
  return first < std::ssize(ids) ? text + " …" : text;
}

}  // namespace shardwise
