// Linked into every test program, so that no test reaches the hub or leaves anything in the user's cache.
#include <cstdlib>

#include "support/folders.h"

namespace shardwise {
namespace {

const struct Offline {
  Offline() {
    ::setenv("SHARDWISE_CACHE", cache.path().c_str(), 1);  // NOLINT(concurrency-mt-unsafe): main has not begun
    ::setenv("HF_HUB_OFFLINE", "1", 1);                    // NOLINT(concurrency-mt-unsafe)
  }

  Scratch cache;
} offline;

}  // namespace
}  // namespace shardwise
