#include "offload/gradient_store.h"

#include "runtime/plan/step_arguments.h"

namespace shardwise {
namespace {

ArrivingGradient part_of(const ArrivingGradient& whole, int64_t first, int64_t count, Stream stream) {
  return {whole.name, whole.values.slice(first, count), stream, sliced(whole.runs, first, count), whole.draw};
}

}  // namespace

GradientStore::GradientStore(Plan& plan, DiskStaging& disk, int64_t slice)
    : plan_(plan),
      disk_(disk),
      slice_(slice),
      leaving_(plan, Space::device, Purpose::workspace),
      entering_(plan, Space::device, Purpose::workspace),
      arriving_(plan, Space::host, Purpose::workspace) {}

void GradientStore::round(const ArrivingGradient& gradient, const Region& to) {
  plan_.add(
      {.name = "round gradient of " + gradient.name,
       .stream = gradient.stream,
       .reads = {gradient.values},
       .writes = {to},
       .cost = kernel_cost(gradient.stream, gradient.values.bytes() + to.bytes()),
       .call = [=](const Launch& launch) {
         // The optimizer uses child 0 of the step's key, so gradients start at 1.
         const uint64_t key = child_key(launch.arguments<StepArguments>().rounding_key, 1 + gradient.draw.at(launch));
         for (const TensorRun& run : gradient.runs) {
           launch.kernels.round_stochastically(launch[to.slice(run.offset, run.count)],
                                               launch[gradient.values.slice(run.offset, run.count)], run.noise(key));
         }
       }});
}

Region GradientStore::store(const ArrivingGradient& gradient, Space space, DType type) {
  if (space == Space::device && type == DType::fp32) return gradient.values;
  const Region stored = plan_.buffer(space, Purpose::gradients, type, gradient.values.count);
  const std::string name = "offload gradient of " + gradient.name;
  if (type == DType::fp32) {
    disk_.copy(name, stored, gradient.values);
  } else if (space == Space::device) {
    round(gradient, stored);
  } else {
    // Rounding before the copy halves its bytes. The rounding runs on the copy's stream, so that the backward pass
    // never waits for a staging buffer.
    for_slices(stored.count, slice_, [&](int64_t first, int64_t count) {
      const Region rounded = leaving_.next(type, count);
      round(part_of(gradient, first, count, Stream::to_host), rounded);
      disk_.copy(name, stored.slice(first, count), rounded);
    });
  }
  return stored;
}

void GradientStore::add(const Region& stored, const ArrivingGradient& gradient,
                        const std::function<void(const Region&)>& on_sum) {
  if (stored.space != Space::device) {
    const bool on_disk = stored.space == Space::disk;
    return for_slices(stored.count, on_disk ? disk_.slice() : slice_, [&](int64_t first, int64_t count) {
      add_on_host(stored.slice(first, count), part_of(gradient, first, count, Stream::host), on_sum);
    });
  }
  add_to(plan_, "accumulate " + gradient.name, gradient.stream, gradient.values, stored);
  on_sum(gradient.values);
  round(gradient, stored);
}

void GradientStore::add_on_host(const Region& stored, const ArrivingGradient& gradient,
                                const std::function<void(const Region&)>& on_sum) {
  const bool on_disk = stored.space == Space::disk;
  ArrivingGradient arrived = gradient;
  arrived.values = on_disk ? disk_.next(DType::fp32, stored.count) : arriving_.next(DType::fp32, stored.count);
  copy(plan_, "offload gradient of " + gradient.name, arrived.values, gradient.values);
  const Region earlier = on_disk ? disk_.next(stored.type, stored.count) : stored;
  if (on_disk) disk_.copy("read gradient of " + gradient.name, earlier, stored);

  const bool rounds = stored.type != DType::fp32;
  const Region sum = rounds ? arrived.values : earlier;
  add_to(plan_, "accumulate " + gradient.name, Stream::host, sum, rounds ? earlier : arrived.values);
  on_sum(sum);
  if (rounds) round(arrived, earlier);
  if (on_disk) disk_.copy("write gradient of " + gradient.name, stored, earlier);
}

Region GradientStore::fetch(const std::string& name, const Region& stored) {
  if (stored.space == Space::device && stored.type == DType::fp32) return stored;
  const Region sum = plan_.buffer(Space::device, Purpose::gradients, DType::fp32, stored.count);
  if (stored.type == DType::fp32) {
    disk_.copy("fetch gradient of " + name, sum, stored);
  } else if (stored.space == Space::device) {
    convert(plan_, "widen gradient of " + name, Stream::compute, sum, stored);
  } else {
    for_slices(sum.count, slice_, [&](int64_t first, int64_t count) {
      const Region entered = entering_.next(stored.type, count);
      disk_.copy("fetch gradient of " + name, entered, stored.slice(first, count));
      convert(plan_, "widen gradient of " + name, Stream::to_device, sum.slice(first, count), entered);
    });
  }
  return sum;
}

}  // namespace shardwise
