#include "runtime/plan/timeline.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "runtime/io/json.h"

namespace shardwise {
namespace {

using Bytes = std::array<int64_t, purpose_count>;

// A buffer counts from the start of its first op to the end of its last.
std::map<double, Bytes> memory_changes(const Plan& plan, const std::vector<Span>& spans, Space space,
                                       const Span& whole) {
  std::vector<Span> lifetimes(plan.buffers.size(), {INFINITY, -INFINITY});
  for (size_t index = 0; index < plan.ops.size(); ++index) {
    for (const std::vector<Region>* regions : {&plan.ops[index].reads, &plan.ops[index].writes}) {
      for (const Region& region : *regions) {
        Span& lifetime = lifetimes[region.buffer];
        lifetime = {std::min(lifetime.start, spans[index].start), std::max(lifetime.end, spans[index].end)};
      }
    }
  }
  std::map<double, Bytes> changes{{whole.start, {}}, {whole.end, {}}};
  for (size_t index = 0; index < plan.buffers.size(); ++index) {
    const Buffer& buffer = plan.buffers[index];
    if (buffer.space != space || (!buffer.persistent && buffer.first_op < 0)) continue;
    changes[buffer.persistent ? whole.start : lifetimes[index].start][index_of(buffer.purpose)] += buffer.bytes;
    if (!buffer.persistent) changes[lifetimes[index].end][index_of(buffer.purpose)] -= buffer.bytes;
  }
  return changes;
}

}  // namespace

void write_timeline(const Path& path, const std::string& title, const Plan& plan, const std::vector<Span>& spans) {
  const Span whole{std::ranges::min(spans, {}, &Span::start).start, std::ranges::max(spans, {}, &Span::end).end};
  // Whole nanoseconds, so that no rounding makes neighbours on a track overlap.
  const auto nanoseconds = [&](double seconds) { return std::round((seconds - whole.start) * 1e9); };
  const NewFile file(path);
  Appender text(file.file());
  std::string separator = R"({"displayTimeUnit": "ms", "traceEvents": [)";
  const auto add = [&](Json event) {
    event["pid"] = 1;
    const std::string line = std::exchange(separator, ",") + "\n" + json_text(event);
    text.add(line.data(), line.size());
  };

  add({{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", title}}}});
  constexpr std::array<const char*, stream_count> streams{"compute", "comm",  "to_device", "to_host",
                                                          "host",    "input", "from_disk", "to_disk"};
  for (size_t stream = 0; stream < streams.size(); ++stream) {
    add({{"ph", "M"}, {"name", "thread_name"}, {"tid", stream + 1}, {"args", {{"name", streams.at(stream)}}}});
  }
  for (size_t index = 0; index < plan.ops.size(); ++index) {
    const Op& op = plan.ops[index];
    const double start = nanoseconds(spans[index].start);
    add({{"ph", "X"},
         {"name", op.name},
         {"tid", index_of(op.stream) + 1},
         {"ts", start / 1000},
         {"dur", std::max(0.0, nanoseconds(spans[index].end) - start - 2) / 1000},
         {"args", {{"flops", op.cost.flops}, {"bytes", op.cost.bytes}, {"bytes_sent", op.cost.network.sent}}}});
  }
  for (const Space space : all_spaces) {
    if (std::ranges::count(plan.buffers, space, &Buffer::space) == 0) continue;
    const std::string name = std::string(name_of(space)) + " bytes";
    Bytes live{};
    for (const auto& [time, change] : memory_changes(plan, spans, space, whole)) {
      Json values;
      for (size_t purpose = 0; purpose < purpose_count; ++purpose) {
        values[std::string(name_of(static_cast<Purpose>(purpose)))] = live[purpose] += change[purpose];
      }
      add({{"ph", "C"}, {"name", name}, {"ts", nanoseconds(time) / 1000}, {"args", values}});
    }
  }
  text.add("\n]}\n", 4);
  text.flush();
  file.publish();
}

}  // namespace shardwise
