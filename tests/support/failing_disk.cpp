// Preloaded into the program, it fails, hangs or dies at a call that writes a checkpoint or uses the disk tier.
// FAULT is "CALL N ACTION": the Nth call of pread, pwrite, fsync, close, rename or any but pread, on a path with
// FAULT_PATH in it, gets the error with that number. With 0 the process is killed, and with -1 the call never returns.
// Only rank FAULT_RANK is affected, if that is set.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>

namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets any
  return value == nullptr ? "" : value;
}

bool fails(const std::string& call, const std::string& path) {
  static std::atomic<int> seen = 0;
  std::string wanted;
  int number = 0;
  int error = 0;
  std::istringstream(variable("FAULT")) >> wanted >> number >> error;
  const bool own = variable("FAULT_RANK").empty() || variable("FAULT_RANK") == variable("OMPI_COMM_WORLD_RANK");
  if (!own || (wanted != call && (wanted != "any" || call == "pread")) ||
      path.find(variable("FAULT_PATH")) == std::string::npos)
    return false;
  if (++seen != number) return false;
  if (error == 0) std::raise(SIGKILL);
  if (error == -1) {
    for (;;) ::pause();
  }
  errno = error;
  return true;
}

std::string path_of(int descriptor) {
  std::array<char, 4096> path{};
  return ::readlink(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), path.data(), path.size() - 1) > 0
             ? path.data()
             : "";
}

template <class Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ssize_t pread(int descriptor, void* bytes, size_t count, off_t offset) {
  return fails("pread", path_of(descriptor)) ? -1 : real<decltype(pread)>("pread")(descriptor, bytes, count, offset);
}
ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  return fails("pwrite", path_of(descriptor)) ? -1 : real<decltype(pwrite)>("pwrite")(descriptor, bytes, count, offset);
}
int fsync(int descriptor) {
  return fails("fsync", path_of(descriptor)) ? -1 : real<decltype(fsync)>("fsync")(descriptor);
}
int close(int descriptor) {
  const bool written = (::fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_WRONLY;
  return written && fails("close", path_of(descriptor)) ? -1 : real<decltype(close)>("close")(descriptor);
}
int rename(const char* from, const char* to) noexcept {  // NOLINT(bugprone-exception-escape)
  return fails("rename", from) ? -1 : real<decltype(rename)>("rename")(from, to);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
