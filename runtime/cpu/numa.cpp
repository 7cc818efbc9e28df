#include "runtime/cpu/numa.h"

#include <fmt/format.h>
#include <hwloc.h>

#include <memory>

#include "runtime/cpu/cores.h"

namespace shardwise {
namespace {

using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;

struct Bitmap {
  std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)> bits{hwloc_bitmap_alloc(), hwloc_bitmap_free};
};

Topology load_topology() {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) throw std::bad_alloc();
  Topology owned(topology, hwloc_topology_destroy);
  hwloc_topology_set_type_filter(topology, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  if (hwloc_topology_load(topology) != 0) owned.reset();
  return owned;
}

// The part of the host that a device is attached to. Null if that is all of it, or unknown.
hwloc_obj_t home_of(hwloc_topology_t topology, const std::string& pci_address) {
  hwloc_obj_t device = hwloc_get_pcidev_by_busidstring(topology, pci_address.c_str());
  if (device == nullptr) return nullptr;
  hwloc_obj_t home = hwloc_get_non_io_ancestor_obj(topology, device);
  return hwloc_bitmap_isequal(home->nodeset, hwloc_topology_get_topology_nodeset(topology)) != 0 ? nullptr : home;
}

// Without HWLOC_MEMBIND_STRICT, memory that the node cannot hold comes from the others.
bool prefer_memory_of(hwloc_topology_t topology, hwloc_obj_t home) {
  const Bitmap nodes;
  hwloc_membind_policy_t policy = HWLOC_MEMBIND_DEFAULT;
  constexpr int flags = HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET;
  return hwloc_get_membind(topology, nodes.bits.get(), &policy, flags) == 0 && policy == HWLOC_MEMBIND_FIRSTTOUCH &&
         hwloc_set_membind(topology, home->nodeset, HWLOC_MEMBIND_BIND, flags) == 0;
}

}  // namespace

std::string bind_near_gpu(const std::string& pci_address, int threads, Communicator& communicator) {
  const Topology topology = load_topology();
  hwloc_obj_t home = topology ? home_of(topology.get(), pci_address) : nullptr;
  const Bitmap before;
  const Bitmap near;
  bool bound = home != nullptr && hwloc_get_cpubind(topology.get(), before.bits.get(), HWLOC_CPUBIND_THREAD) == 0 &&
               hwloc_bitmap_and(near.bits.get(), before.bits.get(), home->cpuset) == 0 &&
               hwloc_set_cpubind(topology.get(), near.bits.get(), HWLOC_CPUBIND_PROCESS) == 0;

  // A rank's share of the cores depends on where all its neighbours are bound.
  const bool too_few = all_reduce_max(communicator, share_cores(communicator).threads < threads ? 1 : 0) > 0;
  if (bound && too_few) bound = hwloc_set_cpubind(topology.get(), before.bits.get(), HWLOC_CPUBIND_PROCESS) != 0;

  if (home == nullptr) return "";
  return fmt::format("the GPU is on NUMA node {}; threads {} bound there, and host memory {} it",
                     hwloc_bitmap_first(home->nodeset), bound ? "are" : "are not",
                     prefer_memory_of(topology.get(), home) ? "prefers" : "was not made to prefer");
}

}  // namespace shardwise
