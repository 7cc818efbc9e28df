#include "sharding/optimizer/parameter_groups.h"

#include "runtime/weights.h"

namespace shardwise {
namespace {

bool step_alike(const Segment& one, const Segment& other) {
  return one.rate == other.rate && one.weight_decay == other.weight_decay;
}

}  // namespace

std::vector<Segment> segments_of(const UpdateSlice& slice, const FusedUpdate& fused, const ParameterGroups& groups,
                                 bool apart) {
  std::vector<Segment> all;
  for (const ParameterRun& run : slice.runs) {
    const Parameter& parameter = *run.parameter;
    const size_t before = all.size();
    const auto add = [&](const PartRun& part) {
      const auto found = groups.by_tensor.find(parameter.tensor_name(part.part));
      const auto values = found != groups.by_tensor.end() ? found->second : ParameterGroups::Values{};
      const int64_t rows = parameter.parts.empty() ? (parameter.shape.size() < 2 ? 1 : parameter.shape.end()[-2])
                                                   : parameter.parts[part.part].rows;
      const Segment segment{run.offset + part.offset,
                            part.count,
                            slice.learning_rate * values.lr_factor,
                            values.weight_decay.value_or(parameter.decays() ? groups.weight_decay : 0),
                            {child_key(fused.rounding_key, run.index), run.first + part.offset},
                            rows,
                            parameter.shape.back()};
      if (apart || all.size() == before || !step_alike(all.back(), segment)) return all.push_back(segment);
      all.back().count += part.count;
    };
    run.count > 0 ? for_parts(parameter, run.first, run.count, add) : add({});
    all.back().count += run.padded_count - run.count;
  }
  return all;
}

std::vector<Segment> joined(const std::vector<Segment>& segments) {
  std::vector<Segment> all;
  for (const Segment& segment : segments) {
    if (all.empty() || !step_alike(all.back(), segment)) {
      all.push_back(segment);
    } else {
      all.back().count += segment.count;
    }
  }
  return all;
}

}  // namespace shardwise
