#include "sharding/optimizer/adamw.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/error.h"
#include "runtime/numerics/moment_codes.h"

namespace shardwise {
namespace {

struct MomentNames {
  const char* plain;
  const char* codes;
  const char* scales;
};
constexpr std::array moment_names{MomentNames{"first_moment", "first_moment_codes", "first_moment_scales"},
                                  MomentNames{"second_moment", "second_moment_codes", "second_moment_scales"}};

class AdamW final : public Optimizer {
 public:
  explicit AdamW(const AdamSettings& settings)
      : settings_(settings), groups_{settings.weight_decay, settings.by_tensor} {}

  std::string name() const override { return settings_.has_8_bits ? "AdamW8bit" : "AdamW"; }
  std::vector<OptimizerState> states(std::span<const Parameter* const> /*parameters*/, DType type) const override {
    const auto& [first, second] = moment_names;
    if (!settings_.has_8_bits) return {{first.plain, type}, {second.plain, type}};
    return {{first.codes, DType::byte},
            {second.codes, DType::byte},
            {first.scales, DType::bf16, moment_block},
            {second.scales, DType::bf16, moment_block}};
  }
  void write_ops(UpdateOps& ops) const override { ops.fused(std::bind_front(&AdamW::update, this)); }

 private:
  // Stochastic rounding takes a launch for each parameter, whose noise it needs.
  void update(const UpdateSlice& slice, const FusedUpdate& fused) const {
    const bool rounds = slice.master.type != DType::fp32 || settings_.has_8_bits;
    std::vector<Segment> segments = segments_of(slice, fused, groups_);
    if (!rounds) segments = joined(segments);
    // A bucket has the parameters with weight decay first, so one launch usually serves it.
    if (!rounds && segments.size() == 2 && segments[0].rate == segments[1].rate && segments[1].weight_decay == 0) {
      const int64_t decayed = std::exchange(segments[0].count, slice.master.columns);
      return launch(slice, fused, segments[0], decayed);
    }
    for (const Segment& segment : segments) launch(slice, fused, segment, segment.count);
  }

  void launch(const UpdateSlice& slice, const FusedUpdate& fused, const Segment& segment, int64_t decayed) const {
    const auto correction = [&](double beta) {
      return settings_.bias_correction ? 1 - std::pow(beta, slice.update) : 1;
    };
    AdamSlice part{segment.in(slice.master),
                   segment.in(slice.states[0]),
                   segment.in(slice.states[1]),
                   segment.in(slice.gradient),
                   segment.in(fused.weights),
                   decayed,
                   segment.noise};
    if (settings_.has_8_bits) {
      expect(segment.offset % moment_block == 0, "a parameter group cuts through a block of 8-bit moments");
      part.exp_avg_scales = segment.in(slice.states[2], moment_block);
      part.exp_avg_sq_scales = segment.in(slice.states[3], moment_block);
    }
    kernels_of(fused).adamw(part,
                            {.rate = segment.rate * settings_.lr_factor,
                             .beta1 = settings_.beta1,
                             .beta2 = settings_.beta2,
                             .epsilon = settings_.epsilon,
                             .weight_decay = segment.weight_decay,
                             .first_correction = correction(settings_.beta1),
                             .second_correction = correction(settings_.beta2),
                             .decoupled = settings_.decoupled},
                            fused.verdict);
  }

  AdamSettings settings_;
  ParameterGroups groups_;
};

// A run of one parameter's values in a checkpoint. It starts at a multiple of the block.
struct StoredMoment {
  std::vector<float> read(const char* state, int64_t block, int64_t first, int64_t count) const {
    std::vector<float> values(count);
    stored(state, block, parameter, first, values);
    return values;
  }

  template <class Codes>
  void decode(int64_t first, std::span<float> values) const {
    const int64_t count = std::ssize(values);
    const std::vector<float> codes = read(names.codes, 1, first, count);
    const std::vector<float> scales =
        read(names.scales, moment_block, first / moment_block, divide_up(count, moment_block));
    for (int64_t i = 0; i < count; ++i)
      values[i] = Codes::decode(static_cast<uint8_t>(codes[i]), Codes::level_of_scale(scales[i / moment_block]));
  }

  // Gives a code for each element, or with `block` 64 a scale for each block.
  template <class Codes>
  void encode(int64_t block, int64_t first, std::span<float> values) const {
    const std::vector<float> moments =
        read(names.plain, 1, first * block, std::min(std::ssize(values) * block, elements - first * block));
    const auto level_at = [&](int64_t i) { return Codes::level_of(moments[i], nearest_level_noise); };
    for (int64_t start = 0; start < std::ssize(moments); start += moment_block) {
      const int64_t end = std::min(start + moment_block, std::ssize(moments));
      int32_t top = 0;
      for (int64_t i = start; i < end; ++i) top = std::max(top, level_at(i));
      if (block > 1) values[start / moment_block] = Codes::magnitude_at(top);
      for (int64_t i = start; block == 1 && i < end; ++i) values[i] = Codes::encode(moments[i], level_at(i), top);
    }
  }

  const StateReader& stored;
  const MomentNames& names;
  int parameter;
  int64_t elements;
};

}  // namespace

std::shared_ptr<const Optimizer> make_adamw(const AdamSettings& settings) { return std::make_shared<AdamW>(settings); }

bool differ_in_moment_size(const std::vector<std::string>& one, const std::vector<std::string>& other) {
  const auto is_plain = [](const auto& names) {
    return names.size() == 3 && std::ranges::count(names, moment_names[1].plain) > 0;
  };
  const auto is_coded = [](const auto& names) { return std::ranges::count(names, moment_names[1].codes) > 0; };
  return (is_plain(one) && is_coded(other)) || (is_coded(one) && is_plain(other));
}

StateReader with_resized_moments(StateReader stored, std::vector<Parameter> parameters) {
  return [stored = std::move(stored), parameters = std::move(parameters)](
             std::string_view state, int64_t block, int index, int64_t first, std::span<float> values) {
    if (state == master_state) return stored(state, block, index, first, values);
    expect(first * block % moment_block == 0, "moments are converted from within a block");
    const bool is_first = state.starts_with(moment_names[0].plain);
    const StoredMoment moment{stored, moment_names.at(is_first ? 0 : 1), index, parameters[index].elements()};
    if (state == moment.names.plain)
      return is_first ? moment.decode<MomentCodes<true>>(first, values)
                      : moment.decode<MomentCodes<false>>(first, values);
    is_first ? moment.encode<MomentCodes<true>>(block, first, values)
             : moment.encode<MomentCodes<false>>(block, first, values);
  };
}

}  // namespace shardwise
