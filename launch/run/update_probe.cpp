#include "launch/run/update_probe.h"

#include <algorithm>
#include <cmath>

#include "runtime/error.h"
#include "runtime/numerics/elements.h"

namespace shardwise {
namespace {

std::vector<float> rounded_to(DType type, std::span<const float> values) {
  std::vector<float> rounded(values.size());
  std::vector<std::byte> stored(values.size() * size_of(type));
  narrow(stored.data(), type, values);
  widen(rounded, stored.data(), type);
  return rounded;
}

double squared_distance(std::span<const float> one, std::span<const float> other) {
  double sum = 0;
  for (size_t i = 0; i < one.size(); ++i) sum += std::pow(static_cast<double>(one[i]) - other[i], 2);
  return sum;
}

}  // namespace

UpdateProbe::UpdateProbe(const std::vector<Parameter>& trained, TensorSources start, DType master_type)
    : start_(std::move(start)), master_type_(master_type) {
  constexpr int64_t longest_stretch = 1 << 16;
  for (const Parameter& tensor : trained) {
    const int64_t count = std::min(longest_stretch, tensor.elements());
    const int64_t first = (tensor.elements() - count) / 2;
    if (start_.contains(tensor.name))
      stretches_[tensor.name] = {first, first + count,
                                 static_cast<double>(tensor.elements()) / static_cast<double>(count)};
  }
}

void UpdateProbe::observe(const std::string& tensor, int64_t first, std::span<const float> values) {
  if (!stretches_.contains(tensor)) return;
  const Stretch stretch = stretches_.at(tensor);
  const auto start_at = [&](int64_t place, int64_t count) {
    std::vector<float> start(count);
    start_.at(tensor)(place, start);
    return start;
  };
  try {
    if (!saw_change_)
      saw_change_ = !std::ranges::equal(values, rounded_to(master_type_, start_at(first, std::ssize(values))));
    const int64_t from = std::max(first, stretch.first);
    const int64_t count = std::min(first + std::ssize(values), stretch.end) - from;
    if (count <= 0) return;
    const std::span<const float> part = values.subspan(from - first, count);
    update_squares_ += stretch.weight * squared_distance(part, start_at(from, count));
    for (auto& [type, squares] : rounding_squares_)
      squares += stretch.weight * squared_distance(part, rounded_to(type, part));
  } catch (const InputError&) {
    // A run that has trained every tensor does not depend on its source any more.
    saw_change_ = true;
    stretches_.clear();
    update_squares_ = 0;
  }
}

void UpdateProbe::sample(const TensorSources& end) {
  for (const auto& [tensor, stretch] : std::map(stretches_)) {
    std::vector<float> values(stretch.end - stretch.first);
    end.at(tensor)(stretch.first, values);
    observe(tensor, stretch.first, values);
  }
}

std::string UpdateProbe::describe_rounding(DType written, DType source, std::string_view option) const {
  const DType type = written != DType::fp32 ? written : source;
  if (type == DType::fp32 || update_squares_ == 0 || rounding_squares_.at(type) == 0) return "";
  const double share = 100 * std::sqrt(rounding_squares_.at(type) / update_squares_);
  const std::string error = share < 10 ? fmt::format("{:.2g}%", share) : fmt::format("{:.0f}%", share);
  if (written == type)
    return fmt::format("Rounding to {} has added an error of about {} of the update. {} fp32 keeps all of it.",
                       name_of(type), error, option);
  return fmt::format(
      "The weights are in fp32, which keeps the whole update. {} {} would halve their size, and add an error of about "
      "{} of the update.",
      option, name_of(type), error);
}

}  // namespace shardwise
