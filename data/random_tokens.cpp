#include "data/random_tokens.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/io/hash.h"
#include "runtime/io/text.h"
#include "runtime/kernels.h"
#include "runtime/numerics/random.h"

namespace shardwise {

SampleShape RandomTokens::shape(int64_t /*index*/) const {
  const int64_t length = options_.length;
  if (options_.task == RowTask::tokens) return {length, options_.has_answer ? 2 : length};
  return {longest_sample(), options_.task == RowTask::dpo ? length : 1, 0, std::vector(rows(), length)};
}

RowLengths RandomTokens::lengths() const {
  RowLengths all;
  all.add(RowLengths::all_of(static_cast<double>(options_.length)), static_cast<double>(rows()));
  return all;
}

void RandomTokens::read(int64_t index, const NamedTensors& inputs) const {
  const int64_t length = longest_sample();
  const uint64_t key = child_key(options_.key, index);
  const auto draw = [key](int64_t place, int64_t limit) { return static_cast<int32_t>(child_key(key, place) % limit); };
  auto* ids = inputs["input_ids"].row<int32_t>();
  for (int64_t token = 0; token < length; ++token) ids[token] = draw(token, options_.vocabulary);
  if (options_.task != RowTask::tokens) std::fill_n(inputs["label"].row<float>(), length, 0.0F);
  if (options_.has_types || options_.has_answer) std::fill_n(inputs["token_type_ids"].row<int32_t>(), length, 0);
  if (options_.task > RowTask::dpo) return;
  if (!options_.has_answer) {
    auto* targets = inputs["targets"].row<int32_t>();
    std::copy(ids + 1, ids + length, targets);
    targets[length - 1] = draw(length, options_.vocabulary);
    return;
  }
  auto* answer = inputs["answer"].row<int32_t>();
  std::fill_n(answer, 2 * length, no_target);
  answer[0] = draw(length, length);
  answer[1] = answer[0] + draw(length + 1, length - answer[0]);
}

std::string RandomTokens::summary() const {
  return fmt::format("{} of {} random tokens", counted(count(), "sample"), options_.length);
}

std::string RandomTokens::fingerprint(Coverage /*coverage*/) const {
  Hash hash;
  hash.add(fmt::format("random {} {} {}", options_.count, options_.vocabulary, options_.key));
  return hash.digest();
}

}  // namespace shardwise
