#include "runtime/gpu.h"

#include <dlfcn.h>

#include <cstdlib>
#include <optional>

#include "runtime/error.h"
#include "runtime/io/file.h"

namespace shardwise {
namespace {

constexpr const char* module_name = "libshardwise_cuda.so";

std::optional<Path> module_path() {
  const Path folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  // In someone else's program, this code lies in the installed library.
  Dl_info own{};
  const Path library = ::dladdr(module_name, &own) != 0 ? Path(own.dli_fname).parent_path() : folder;
  for (const Path& path : {folder / module_name, folder.parent_path() / "lib/shardwise" / module_name,
                           library / "shardwise" / module_name}) {
    std::error_code ignored;
    if (path.is_absolute() && std::filesystem::exists(path, ignored)) return path;
  }
  return std::nullopt;
}

std::string missing_module() {
  return fmt::format("this copy of shardwise lacks {}, which a build with nvcc makes", module_name);
}

std::string obstacle_on_host() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe): nothing sets any
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) return "CUDA_VISIBLE_DEVICES hides every GPU";
  return ::dlopen("libcuda.so.1", RTLD_LAZY) == nullptr ? "there is no NVIDIA driver (libcuda.so.1)" : "";
}

bool expects_gpu() { return obstacle_on_host().empty(); }

std::string obstacle() {
  if (std::string on_host = obstacle_on_host(); !on_host.empty()) return on_host;
  return module_path() ? "" : missing_module();
}

const CudaModule& load() {
  const Path path = module_path().value_or("");
  if (path.empty()) throw std::runtime_error(missing_module());
  void* library = ::dlopen(path.c_str(), RTLD_NOW);  // never closed: CUDA's threads outlive every device
  void* entry = library != nullptr ? ::dlsym(library, "shardwise_cuda_module") : nullptr;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread
  if (entry == nullptr) throw std::runtime_error(fmt::format("{} does not load: {}", module_name, ::dlerror()));
  const CudaModule* module = reinterpret_cast<decltype(&shardwise_cuda_module)>(entry)(SHARDWISE_VERSION);
  if (module == nullptr) throw std::runtime_error(path.string() + " belongs to another version of shardwise");
  return *module;
}

}  // namespace

CudaSource installed_cuda() { return {obstacle, load, expects_gpu}; }

}  // namespace shardwise
