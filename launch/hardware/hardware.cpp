#include "launch/hardware/hardware.h"

#include <algorithm>
#include <map>

#include "runtime/cpu/cpu_kernels.h"
#include "runtime/cuda/workspace.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

constexpr int oldest_capability = 75;

// A launcher that shows each rank one GPU has made the choice. Throws why there is none for this rank.
Gpu own_gpu(const std::vector<Gpu>& visible, const Communicator& communicator) {
  const std::vector<int> local_ranks = communicator.local_ranks();
  if (visible.size() != 1 && visible.size() < local_ranks.size()) {
    throw std::runtime_error(fmt::format("a host has {} for {}, and each rank needs its own",
                                         counted(std::ssize(visible), "visible GPU"),
                                         counted(std::ssize(local_ranks), "rank")));
  }
  const Gpu& gpu =
      visible[visible.size() == 1 ? 0 : std::ranges::find(local_ranks, communicator.rank()) - local_ranks.begin()];
  if (gpu.capability < oldest_capability) {
    throw std::runtime_error(fmt::format("the {} is sm_{}, and shardwise needs sm_{} or later", gpu.name,
                                         gpu.capability, oldest_capability));
  }
  return gpu;
}

// Returns why this rank has no GPU, or nothing if it has one.
std::string claim(Hardware& hardware, const CudaSource& cuda, const Communicator& communicator) {
  if (std::string obstacle = cuda.obstacle(); !obstacle.empty()) return obstacle;
  try {
    hardware.module = &cuda.load();
    hardware.gpu = own_gpu(hardware.module->gpus(), communicator);
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

// Returns why the ranks cannot all have a GPU, or nothing if they can.
std::string first_obstacle(const std::vector<Json>& claims) {
  std::map<std::string, size_t> owners;
  for (size_t rank = 0; rank < claims.size(); ++rank) {
    const std::string obstacle = claims[rank].at("obstacle");
    if (!obstacle.empty()) return rank == 0 ? obstacle : fmt::format("for rank {}, {}", rank, obstacle);
    if (const auto [owner, is_new] = owners.emplace(claims[rank].at("uuid"), rank); !is_new) {
      return fmt::format("ranks {} and {} see the same single GPU, and each rank needs its own", owner->second, rank);
    }
  }
  return "";
}

Hardware cpu_only(std::string reason) {
  const InstructionSet cpu = inspect_cpu();
  return {.cpu = cpu, .cpu_name = cpu.name(), .bf16_matmul = cpu.bf16_matmul, .reason = std::move(reason)};
}

}  // namespace

bool Hardware::has_tf32(DType type) const {
  if (gpu) return type == DType::fp32 && bf16_matmul;  // TF32 came with bf16, in sm_80
  return cpu.arithmetic(type, /*tf32=*/true) != cpu.arithmetic(type, /*tf32=*/false);
}

int64_t Hardware::workspace_bytes(const KernelNeeds& needs, int threads) const {
  return gpu ? cuda::workspace_bytes(needs) : cpu_workspace_bytes(needs, threads);
}

std::string Hardware::describe() const {
  if (!gpu) return fmt::format("cpu ({})", cpu_name);
  if (module == nullptr) return gpu->name.empty() ? "cuda" : fmt::format("cuda ({})", gpu->name);
  return fmt::format("cuda ({}, sm_{}, {})", gpu->name, gpu->capability, format_bytes(gpu->bytes));
}

Hardware claim_hardware(const Settings& settings, const CudaSource& cuda, Communicator& communicator) {
  const std::string wanted = *settings.machine.device;
  Hardware hardware;
  Json own = {{"wanted", wanted}};
  fail_together(communicator, [&] {
    hardware.cpu = inspect_cpu();
    own["obstacle"] = wanted == "cpu" ? "" : claim(hardware, cuda, communicator);
    own["expects_gpu"] = wanted != "cpu" && cuda.expects_gpu();
    // NCCL lets ranks share a GPU if it takes them to be on different hosts.
    own["uuid"] = hardware.gpu.value_or(Gpu{}).uuid + environment("NCCL_HOSTID");
    own["bf16"] = hardware.gpu.value_or(Gpu{}).bf16_matmul();
  });
  std::vector<Json> claims;
  for (const std::string& text : communicator.all_gather_text(json_text(own))) {
    claims.push_back(parse_own_json(text));
  }

  const std::string obstacle = wanted == "cpu" ? "" : first_obstacle(claims);
  fail_together(communicator, [&] {
    if (claims.front().at("wanted") != wanted) {
      settings.machine.device.reject(
          fmt::format("rank 0 has {}. Give every rank the same configs.", shown(claims.front().at("wanted"))));
    }
    if (wanted == "cuda" && !obstacle.empty()) {
      settings.machine.device.reject(fmt::format("{}.\nFix that, or set device to \"cpu\".", obstacle));
    }
  });
  if (wanted == "cpu" || !obstacle.empty()) {
    hardware = cpu_only(obstacle);
    if (std::ranges::any_of(claims, [](const Json& theirs) { return theirs.at("expects_gpu") == true; })) {
      hardware.warning = fmt::format(
          "there is an NVIDIA driver, but this runs on the CPU, since {}.\n"
          R"(Set device to "cuda" to make that an error, or to "cpu" to silence this warning.)",
          obstacle);
    }
    return hardware;
  }
  hardware.bf16_matmul = std::ranges::all_of(claims, [](const Json& theirs) { return theirs.at("bf16") == true; });
  if (wanted == "auto") hardware.reason = "every rank has a GPU";
  return hardware;
}

Hardware planned_hardware(const Settings& settings, const CudaSource& cuda, const std::optional<HardwareFile>& file) {
  const std::string wanted = *settings.machine.device;
  if (file) {
    const Machine& machine = file->machine;
    const char* device = machine.is_gpu ? "cuda" : "cpu";
    if (wanted != "auto" && wanted != device)
      settings.machine.device.reject(fmt::format("the hardware file is that of {}.", file->name));
    // A CPU without bf16 instructions converts to fp32 to multiply, and so gains nothing from bf16.
    const bool bf16 =
        machine.flops_per_s.contains(DType::bf16) &&
        (machine.is_gpu || machine.flops_per_s.at(DType::bf16) > 1.25 * machine.flops_per_s.at(DType::fp32));
    return {.cpu = {.bf16_matmul = bf16},
            .cpu_name = file->name,
            .gpu = machine.is_gpu ? std::optional(Gpu{.name = file->name}) : std::nullopt,
            .bf16_matmul = bf16};
  }
  const std::string obstacle = wanted == "auto" ? cuda.obstacle() : "";
  if (wanted == "cpu" || !obstacle.empty()) return cpu_only(obstacle);
  return {.gpu = Gpu{}, .bf16_matmul = true, .reason = wanted == "auto" ? "this host has an NVIDIA driver" : ""};
}

}  // namespace shardwise
