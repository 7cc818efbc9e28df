// A sum that no order and no grouping of its terms can change: a fixed-point number whose digits never carry.
// Everything is constexpr so that GPU kernels may call it.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <limits>

namespace shardwise {

struct ExactSum {
  static constexpr int digit_bits = 24;  // so 2^39 terms fit
  static constexpr int lowest_bit = -384;
  static constexpr int places = 30;      // up to 2^336, above any sum of squares of floats
  static constexpr int infinities = 30;  // The words at `infinities` and `nans` count such terms.
  static constexpr int nans = 31;

  // What a term adds to one of the digits.
  static constexpr int64_t digit_of(double term, int place) {
    const auto bits = std::bit_cast<uint64_t>(term);
    const uint64_t fraction = bits << 12 >> 12;
    if (exponent_of(term) == 1024) return place == (fraction == 0 ? infinities : nans) ? 1 : 0;
    const int shift = lowest_bit + digit_bits * place - (exponent_of(term) - 52);
    if (place >= places || shift > 52 || shift <= -digit_bits) return 0;
    const uint64_t mantissa = fraction | uint64_t{1} << 52;
    const auto digit = static_cast<int64_t>((shift >= 0 ? mantissa >> shift : mantissa << -shift) % (1 << digit_bits));
    return term < 0 ? -digit : digit;
  }

  constexpr void add(double term) {
    const int top = exponent_of(term) == 1024 ? nans : (exponent_of(term) - lowest_bit) / digit_bits;
    for (int place = top < nans ? top : nans; place >= 0 && place > top - 4; --place)
      digits[place] += digit_of(term, place);
  }

  constexpr ExactSum& operator+=(const ExactSum& other) {
    for (int place = 0; place <= nans; ++place) digits[place] += other.digits[place];
    return *this;
  }

  // Of the number whose digits are digit(place).
  template <class Digit>
  static constexpr double value_of(const Digit& digit) {
    if (digit(nans) > 0) return std::numeric_limits<double>::quiet_NaN();
    if (digit(infinities) > 0) return std::numeric_limits<double>::infinity();
    double sum = 0;
    double unit = 0x1p-384;
    for (int place = 0; place < places; ++place, unit *= 1 << digit_bits)
      sum += static_cast<double>(digit(place)) * unit;
    return sum;
  }
  constexpr double value() const {
    return value_of([this](int place) { return digits[place]; });
  }

  static constexpr int exponent_of(double term) {
    return static_cast<int>(std::bit_cast<uint64_t>(term) << 1 >> 53) - 1023;
  }

  std::array<int64_t, nans + 1> digits{};
};

// Floats are summed in blocks, and each block's sum is one term. Tensors and shards start at multiples of a block, so
// every layout has the same blocks. Within one, lane l adds elements l, l + 8 and so on in double precision, and then
// the lanes are folded.
constexpr int64_t sum_block = 64;
using SumLanes = std::array<double, 8>;
constexpr double folded(const SumLanes& lanes) {
  return ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) + ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7]));
}

}  // namespace shardwise
