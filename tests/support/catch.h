// Catch2 2 or 3, and the checks that many tests share.
#pragma once

#if __has_include(<catch2/catch_all.hpp>)
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <string>

#include "runtime/error.h"

namespace shardwise {

// The largest difference between two lists. Infinite if their lengths differ, or if either holds a NaN.
template <class Left, class Right>
double largest_difference(const Left& left, const Right& right) {
  constexpr double infinite = std::numeric_limits<double>::infinity();
  if (left.size() != right.size()) return infinite;
  double largest = 0;
  for (size_t i = 0; i < left.size(); ++i) {
    const double difference = std::abs(static_cast<double>(left[i]) - static_cast<double>(right[i]));
    largest = std::isnan(difference) ? infinite : std::max(largest, difference);
  }
  return largest;
}

inline double relative_error(double value, double expected) { return std::abs(value - expected) / std::abs(expected); }

inline void check_mentions(const std::string& text, std::initializer_list<std::string> parts) {
  for (const std::string& part : parts) {
    INFO("looking for \"" << part << "\" in:\n" << text);
    CHECK(text.find(part) != std::string::npos);
  }
}

// The message of the InputError that `work` must throw.
inline std::string refusal_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const InputError& error) {
    return error.what();
  }
  return "(nothing was refused)";
}

}  // namespace shardwise
