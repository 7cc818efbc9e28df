// One run of a plan, predicted or measured, as a Chrome trace: a track for each stream, and memory over time.
#pragma once

#include <string>
#include <vector>

#include "runtime/io/file.h"
#include "runtime/plan/plan.h"

namespace shardwise {

// In seconds, from an arbitrary origin.
struct Span {
  double start = 0;
  double end = 0;
};

// `spans` has an entry for each op. The plan must have no loop.
void write_timeline(const Path& path, const std::string& title, const Plan& plan, const std::vector<Span>& spans);

}  // namespace shardwise
