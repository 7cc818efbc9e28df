// Reads a run from configs that are given as text.
#pragma once

#include "launch/spec/run_spec.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {

using Words = std::vector<std::string>;

// A small fresh model, with `layers` on top, planned for two ranks.
inline std::unique_ptr<const RunSpec> spec_of(const Words& layers, const Words& assignments = {}) {
  const Scratch scratch;
  Words files{scratch.write("base.json", R"({"model": {"n_layer": 4, "n_embd": 24, "n_positions": 2048}})")};
  for (const std::string& layer : layers)
    files.push_back(scratch.write(fmt::format("layer{}.json", files.size()), layer));
  return read_planned_run({files, assignments}, {Command::plan}, 0, 2, 1);
}

inline Json resolved(const Words& layers, const Words& assignments = {}) {
  return spec_of(layers, assignments)->resolved.values;
}
inline std::string refusal(const std::string& layer, const Words& assignments = {}) {
  return refusal_of([&] { spec_of({layer}, assignments); });
}

}  // namespace shardwise
