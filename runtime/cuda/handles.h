// Owners of the CUDA runtime's handles.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>

namespace shardwise::cuda {

// A failure to destroy a handle is not reported, since it only follows an earlier failure that has been.
template <auto destroy>
struct Destroyer {
  void operator()(auto* handle) const { destroy(handle); }
};
template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<destroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;
using DeviceMemory = Owned<std::byte*, cudaFree>;
using PinnedMemory = Owned<std::byte*, cudaFreeHost>;

OwnedStream make_stream(bool urgent);
OwnedEvent make_event(bool timed = false);
DeviceMemory allocate_on_device(int64_t bytes);
// Throws PinningFailure if there is not enough.
PinnedMemory allocate_pinned(int64_t bytes);

}  // namespace shardwise::cuda
