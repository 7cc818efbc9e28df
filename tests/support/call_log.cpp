// Preloaded into the program, it adds a line to the file CALL_LOG for each file that is opened for reading.
#include <fcntl.h>

#include <cstdarg>
#include <cstdlib>
#include <fstream>

namespace {

void note(const char* call, const char* argument) {
  std::ofstream(std::getenv("CALL_LOG"), std::ios::app)  // NOLINT(concurrency-mt-unsafe): nothing sets any
      << call << ' ' << argument << '\n';
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0;
  va_end(rest);
  if ((flags & O_ACCMODE) == O_RDONLY) note("read", path);
  return ::openat(AT_FDCWD, path, flags, mode);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
