#if __has_include(<catch2/catch_all.hpp>)
#include <catch2/catch_session.hpp>
#else
#define CATCH_CONFIG_RUNNER
#include <catch2/catch.hpp>
#endif

#include <cstdlib>

#include "support/folders.h"

// No test reaches the hub, or leaves anything in the user's cache.
int main(int count, char** arguments) {  // NOLINT(bugprone-exception-escape): without a folder no test can run
  const shardwise::Scratch cache;
  ::setenv("SHARDWISE_CACHE", cache.path().c_str(), 1);  // NOLINT(concurrency-mt-unsafe): one thread
  ::setenv("HF_HUB_OFFLINE", "1", 1);                    // NOLINT(concurrency-mt-unsafe)
  return Catch::Session().run(count, arguments);
}
