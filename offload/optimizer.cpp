#include "offload/optimizer.h"

#include "runtime/plan/step_arguments.h"

namespace shardwise {
namespace {

void adamw(Plan& plan, const std::string& name, const OptimizerShare& share, const Region& gradient,
           const Region& result) {
  const Region weights = share.weights == share.master ? Region{} : share.weights;
  plan.add({.name = "update " + name,
            .stream = home_stream(share.master.space),
            .reads = {share.master, share.first_moment, share.second_moment, gradient, result},
            .writes = {share.master, share.first_moment, share.second_moment, weights},
            .cost = {.bytes = 7 * share.master.bytes() + weights.bytes()},
            .call = [=](const Launch& launch) {
              launch.kernels.adamw({launch[share.master], launch[share.first_moment], launch[share.second_moment],
                                    launch[gradient], launch[weights], share.decayed},
                                   launch.arguments<StepArguments>().adam, launch[result].row<StepResult>());
            }});
}

}  // namespace

OptimizerOps::OptimizerOps(Plan& plan, Space state_space, int64_t slice)
    : plan_(plan),
      slice_(slice),
      arriving_gradients_(plan, Space::host, Purpose::workspace),
      leaving_weights_(plan, state_space, Purpose::workspace) {}

void OptimizerOps::accumulate_on_host(const std::string& name, Region& sums, const Region& gradient) {
  if (!sums) {
    sums = copy_across(plan_, "offload gradient of " + name, Purpose::gradients, gradient);
    return;
  }
  for_slices(gradient.count, slice_, [&](int64_t first, int64_t count) {
    const Region arrived = arriving_gradients_.next(DType::fp32, count);
    const Region sum = sums.slice(first, count);
    copy(plan_, "offload gradient of " + name, arrived, gradient.slice(first, count));
    add_to(plan_, "accumulate " + name, Stream::host, sum, arrived);
  });
}

void OptimizerOps::update(const std::string& name, const OptimizerShare& share, const Region& gradient,
                          const Region& result) {
  if (share.weights.space == share.master.space) return adamw(plan_, name, share, gradient, result);
  for_slices(share.master.count, slice_, [&](int64_t first, int64_t count) {
    const Region leaving = leaving_weights_.next(share.weights.type, count);
    const OptimizerShare part{.master = share.master.slice(first, count),
                              .first_moment = share.first_moment.slice(first, count),
                              .second_moment = share.second_moment.slice(first, count),
                              .weights = leaving,
                              .decayed = std::clamp<int64_t>(share.decayed - first, 0, count)};
    adamw(plan_, name, part, gradient.slice(first, count), result);
    copy(plan_, "return weights of " + name, share.weights.slice(first, count), leaving);
  });
}

}  // namespace shardwise
