#include "runtime/cpu/disk_file.h"

#include <random>

#include "runtime/cpu/cpu_device.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {

TEST_CASE("a disk file gives back what was written, at any offset and from any memory") {
  constexpr int64_t bytes = 7 << 20;
  const Scratch scratch;
  DiskFile disk(scratch.path(), bytes - 5);
  CHECK(is_empty(scratch.path()));
  const Arena arena = make_cpu_device(1)->allocate(Space::host, bytes + disk_page_bytes);
  std::vector<std::byte> expected(bytes);
  std::mt19937 random(1);
  for (int round = 0; round < 120; ++round) {
    // Each of the three numbers is a multiple of a page half of the time.
    const auto below = [&](int64_t limit) {
      const auto number = static_cast<int64_t>(random() % limit);
      return random() % 2 == 0 ? number : number / disk_page_bytes * disk_page_bytes;
    };
    const int64_t offset = below(bytes);
    const std::span memory(arena.memory.get() + below(disk_page_bytes),
                           below(round % 3 == 0 ? bytes - offset : std::min<int64_t>(bytes - offset, 9000)));
    CAPTURE(offset, memory.size());
    if (round % 2 == 0) {
      std::ranges::generate(memory, [value = random()]() mutable { return static_cast<std::byte>(value++ % 251); });
      std::ranges::copy(memory, expected.begin() + offset);
      disk.write(offset, memory);
    } else {
      disk.read(offset, memory);
      CHECK(std::ranges::equal(memory, std::span(expected).subspan(offset, memory.size())));
    }
  }
  const std::span all(arena.memory.get(), bytes);
  disk.read(0, all);
  CHECK(std::ranges::equal(all, expected));
}

TEST_CASE("a folder that cannot take a disk file is refused") {
  const Scratch scratch;
  check_mentions(refusal_of([&] { DiskFile(scratch / "missing", 1); }), {"nvme_path", "missing", "No such file"});
  check_mentions(refusal_of([&] { DiskFile(scratch.path(), int64_t{1} << 62); }), {"nvme_path", "cannot take"});
}

}  // namespace shardwise
