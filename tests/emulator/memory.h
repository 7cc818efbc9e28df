// Device and pinned memory, and who last used each byte of it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "emulator/clock.h"

namespace shardwise::emulator {

enum class Kind : uint8_t { pageable, pinned, device };
enum class Use : uint8_t { read, write };

// NaN in every floating-point type, and -1.
constexpr int poison = 0xff;

// Poisoned. Null when there is no room.
void* allocate(Kind kind, size_t bytes);
// `host` must cover every use of it.
void release(Kind kind, void* memory, const Clock& host);
int64_t free_device_bytes();
// The number of times that the program has asked for those.
int64_t& free_memory_readings();

Kind kind_of(const void* pointer);

// Throws if the bytes leave their allocation, or if a conflicting use of them is not ordered before this one.
void touch(const Operation& operation, Use use, Kind kind, const void* first, size_t bytes);

// Host code that reads or writes device memory dies of SIGSEGV, except while one of these lives.
class DeviceAccess {
 public:
  DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;
  ~DeviceAccess();

  // Every allocation that has not been freed lies here.
  std::byte* first;
  size_t bytes;
};

}  // namespace shardwise::emulator
