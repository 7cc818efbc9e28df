// The library's seam to PyTorch, implemented by calls to shardwise._bridge.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "models/bridge/bridge.h"

namespace shardwise {

// Calls `build` with a ModuleRequest as JSON. That returns an object with the methods of _bridge/module.py.
// Create it while holding the GIL. Every later call takes the GIL by itself.
std::unique_ptr<Bridge> make_python_bridge(nanobind::object build);

// Adds `view`, which makes a tensor of PyTorch's from an address.
void bind_views(nanobind::module_& module);

}  // namespace shardwise
