#include "offload/transfer.h"

#include <utility>

#include "runtime/error.h"

namespace shardwise {

void copy(Plan& plan, std::string name, const Region& to, const Region& from) {
  expect(to.bytes() == from.bytes(), "a copy's two sides differ in size");
  const Stream across = to.space == Space::device ? Stream::to_device : Stream::to_host;
  plan.add({.name = std::move(name),
            .stream = to.space == from.space ? home_stream(to.space) : across,
            .reads = {from},
            .writes = {to},
            .cost = {.bytes = to.bytes()},
            .call = [=](const Launch& launch) { launch.kernels.copy(launch[to], launch[from]); }});
}

Region copy_across(Plan& plan, std::string name, Purpose purpose, const Region& from) {
  const Region to =
      plan.buffer(from.space == Space::device ? Space::host : Space::device, purpose, from.type, from.count);
  copy(plan, std::move(name), to, from);
  return to;
}

void convert(Plan& plan, std::string name, Stream stream, const Region& to, const Region& from) {
  plan.add({.name = std::move(name),
            .stream = stream,
            .reads = {from},
            .writes = {to},
            .cost = kernel_cost(stream, to.bytes() + from.bytes()),
            .call = [=](const Launch& launch) { launch.kernels.convert(launch[to], launch[from]); }});
}

void add_to(Plan& plan, std::string name, Stream stream, const Region& sum, const Region& term) {
  plan.add({.name = std::move(name),
            .stream = stream,
            .reads = {term, sum},
            .writes = {sum},
            .cost = {.bytes = 2 * sum.bytes() + term.bytes()},
            .call = [=](const Launch& launch) {
              launch.kernels.sum_parts(launch[sum], launch[term], launch[term], 0, /*accumulate=*/true);
            }});
}

void clear(Plan& plan, std::string name, const Region& region) {
  plan.add({.name = std::move(name),
            .stream = home_stream(region.space),
            .writes = {region},
            .cost = {.bytes = region.bytes()},
            .call = [=](const Launch& launch) { launch.kernels.zero(launch[region]); }});
}

Region zeroed_buffer(Plan& plan, std::string name, Space space, Purpose purpose, DType type, int64_t count) {
  const Region buffer = plan.buffer(space, purpose, type, count);
  clear(plan, std::move(name), buffer);
  return buffer;
}

Staging::Staging(Plan& plan, Space space, Purpose purpose)
    : plan_(plan), buffers_{plan.buffer(space, purpose, DType::byte, 0), plan.buffer(space, purpose, DType::byte, 0)} {}

Region Staging::next(DType type, int64_t count) { return plan_.reuse(buffers_[turn_++ % 2], type, count); }

}  // namespace shardwise
