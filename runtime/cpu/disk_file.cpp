// Transfers bypass the page cache with O_DIRECT, which takes only whole, aligned pages. A few threads keep the disk's
// queue filled.
#include "runtime/cpu/disk_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <system_error>
#include <vector>

#include "runtime/cpu/thread_pool.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "runtime/tensor.h"

namespace shardwise {
namespace {

constexpr int64_t disk_chunk_bytes = 2 << 20;
constexpr int64_t disk_threads = 4;

bool is_whole_pages(int64_t offset, std::span<const std::byte> memory) {
  return (offset | reinterpret_cast<uintptr_t>(memory.data()) | memory.size()) % disk_page_bytes == 0;
}

// Aligned memory for the pages that a range of the file touches.
class PagesAround {
 public:
  PagesAround(int64_t offset, int64_t count)
      : skipped_(offset % disk_page_bytes), count_(count), pages_(divide_up(skipped_ + count, disk_page_bytes)) {}

  int64_t skipped() const { return skipped_; }
  std::span<std::byte> all() { return std::as_writable_bytes(std::span(pages_)); }
  std::span<std::byte> range() { return all().subspan(skipped_, count_); }

 private:
  struct alignas(disk_page_bytes) Page {
    std::array<std::byte, disk_page_bytes> bytes;
  };

  int64_t skipped_;
  int64_t count_;
  std::vector<Page> pages_;
};

File nameless_file_in(const Path& folder) {
  try {
    return File::nameless(folder);
  } catch (const std::system_error& error) {
    refuse("nvme_path {} cannot be written: {}.", folder.string(), error.code().message());
  }
}

std::runtime_error disk_failure(const char* action, const Path& folder, const std::system_error& error) {
  return std::runtime_error(
      fmt::format("a {} of the run's state in nvme_path {} failed: {}.\n"
                  "Checkpoints do not depend on that file, and the same command resumes from the newest.",
                  action, folder.string(), error.code().message()));
}

}  // namespace

DiskFile::DiskFile(Path folder, int64_t bytes)
    : folder_(std::move(folder)), file_(nameless_file_in(folder_)), bytes_(round_up(bytes, disk_page_bytes)) {
  if (const int error = ::posix_fallocate(file_.descriptor(), 0, bytes_); error != 0) {
    refuse("nvme_path {} cannot take a rank's {}: {}.", folder_.string(), format_bytes(bytes_),
           std::generic_category().message(error));
  }
  struct statfs system{};
  if (::fstatfs(file_.descriptor(), &system) == 0 && system.f_type == TMPFS_MAGIC) {
    warning_ = fmt::format("nvme_path {} is a tmpfs, which lies in RAM.", folder_.string());
  } else if (::fcntl(file_.descriptor(), F_SETFL, O_DIRECT) != 0) {
    warning_ =
        fmt::format("nvme_path {} has no direct I/O, so its file goes through the page cache.", folder_.string());
  }
}

void DiskFile::read_pages(int64_t offset, std::span<std::byte> to) const {
  try {
    file_.read_at(offset, to);
  } catch (const std::system_error& error) {
    throw disk_failure("read", folder_, error);
  }
}

void DiskFile::write_pages(int64_t offset, std::span<const std::byte> from) const {
  try {
    file_.write_at(offset, from);
  } catch (const std::system_error& error) {
    throw disk_failure("write", folder_, error);
  }
}

// Calls transfer(bytes done, bytes). Chunks end at the ends of pages, so no two threads share a page.
template <class Transfer>
void DiskFile::in_chunks(int64_t offset, int64_t count, const Transfer& transfer) const {
  expect(offset >= 0 && offset + count <= bytes_, "a transfer reaches outside the disk's file");
  const int64_t skipped = offset % disk_page_bytes;
  const int64_t chunks = divide_up(skipped + count, disk_chunk_bytes);
  ThreadPool(static_cast<int>(std::min(chunks, disk_threads))).run(chunks, [&](int64_t chunk, int /*thread*/) {
    const int64_t done = std::max<int64_t>(0, chunk * disk_chunk_bytes - skipped);
    transfer(done, std::min(count, (chunk + 1) * disk_chunk_bytes - skipped) - done);
  });
}

void DiskFile::read(int64_t offset, std::span<std::byte> to) {
  in_chunks(offset, std::ssize(to), [&](int64_t done, int64_t count) {
    const std::span chunk = to.subspan(done, count);
    if (is_whole_pages(offset + done, chunk)) return read_pages(offset + done, chunk);
    PagesAround pages(offset + done, count);
    read_pages(offset + done - pages.skipped(), pages.all());
    std::ranges::copy(pages.range(), chunk.begin());
  });
}

// The rest of a page is written back as it was, so a read of those bytes may run meanwhile.
void DiskFile::write(int64_t offset, std::span<const std::byte> from) {
  in_chunks(offset, std::ssize(from), [&](int64_t done, int64_t count) {
    const std::span chunk = from.subspan(done, count);
    if (is_whole_pages(offset + done, chunk)) return write_pages(offset + done, chunk);
    PagesAround pages(offset + done, count);
    const int64_t first = offset + done - pages.skipped();
    const int64_t last = first + std::ssize(pages.all()) - disk_page_bytes;
    if (pages.skipped() > 0) read_pages(first, pages.all().first(disk_page_bytes));
    if ((pages.skipped() + count) % disk_page_bytes > 0) read_pages(last, pages.all().last(disk_page_bytes));
    std::ranges::copy(chunk, pages.range().begin());
    write_pages(first, pages.all());
  });
}

}  // namespace shardwise
