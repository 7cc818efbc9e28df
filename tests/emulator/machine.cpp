#include "emulator/machine.h"

#include <cstdlib>
#include <numeric>
#include <sstream>

#include "runtime/gpu.h"
#include "runtime/io/file.h"

namespace shardwise::emulator {
namespace {

int setting(const char* name, int fallback) {
  const std::string text = environment(name);
  return text.empty() ? fallback : std::stoi(text);
}

}  // namespace

std::vector<int> visible_gpus() {
  std::vector<int> all(setting("EMULATED_GPUS", 8));
  std::iota(all.begin(), all.end(), 0);
  const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe): nothing sets any
  if (chosen == nullptr) return all;
  std::vector<int> visible;
  std::istringstream numbers(chosen);
  for (int number = 0; numbers >> number && number >= 0 && number < std::ssize(all); numbers.ignore()) {
    visible.push_back(number);
  }
  return visible;
}

int capability() {
  static const int number = setting("EMULATED_SM", 80);
  return number;
}

int64_t memory_bytes() { return int64_t{setting("EMULATED_MIB", 16 << 10)} << 20; }

int64_t most_pinned_bytes() { return int64_t{setting("EMULATED_PINNED_MIB", INT32_MAX)} << 20; }

int64_t most_shared_bytes() {
  if (capability() == 75) return 64 << 10;
  if (capability() == 80) return 163 << 10;
  return (capability() == 90 || capability() == 100 ? 227 : 99) << 10;
}

bool has_defect(std::string_view name) { return environment("EMULATED_DEFECT") == name; }

int& current_gpu() {
  thread_local int gpu = -1;
  return gpu;
}

}  // namespace shardwise::emulator

// The linker takes this one, and leaves runtime/gpu.cpp in its library.
shardwise::CudaSource shardwise::installed_cuda() {
  return {[] { return std::string(); },
          []() -> const CudaModule& { return *shardwise_cuda_module(SHARDWISE_VERSION); }};
}
