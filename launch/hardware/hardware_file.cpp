#include "launch/hardware/hardware_file.h"

#include <algorithm>

#include "launch/config/hjson.h"
#include "runtime/error.h"
#include "runtime/io/json_reader.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

const std::map<std::string, const char*>& built_in() {
  static const std::map<std::string, const char*> files{
#include "built_in_hardware.inc"
  };
  return files;
}

}  // namespace

std::optional<int64_t> HardwareFile::device_limit(int ranks) const {
  if (!device_bytes) return std::nullopt;
  return std::max<int64_t>(0, *device_bytes - reserved_bytes - (ranks > 1 ? nccl_reserved_bytes : 0));
}

HardwareFile read_hardware(const Json& figures, const std::string& source) {
  JsonReader file(figures, source + ": ");
  const ValueRule any_rate = rules::between(1, 1e20);
  const auto rate = [&](const char* key) -> double { return file.get(key, any_rate); };
  const auto latency = [&](const char* key) -> double { return file.get(key, rules::between(0, 10), 0); };
  const auto efficiency = [&](const char* key) -> double { return file.get(key, rules::between(1e-3, 1), 1); };
  const auto bytes = [&](const char* key) { return file.find<int64_t>(key, rules::between(0, 1e18)); };

  const bool is_gpu = file.get("device", rules::choice({"cpu", "cuda"})) == "cuda";
  HardwareFile hardware{.name = file.get("name", rules::any_text()), .machine = {.is_gpu = is_gpu}};
  Machine& machine = hardware.machine;
  machine.cores = file.get("cores", rules::between(1, 1 << 16));
  const std::optional<int> ranks_per_host = file.find<int>("ranks_per_host", rules::between(1, 1 << 16));
  machine.ranks_per_host = ranks_per_host.value_or(INT32_MAX);
  const double sharers = is_gpu ? 1 : machine.cores;  // a CPU's figures are those of all its cores

  const ValueRule by_type = rules::any_object(R"(it must be an object such as {"fp32": 8.1e12}.)");
  const Json peaks = file.get("matrix_flops", by_type);
  hardware.matrix_efficiency = efficiency("matrix_efficiency");
  const auto read_rates = [&](const char* key, double share, std::map<DType, double>& rates) -> std::optional<double> {
    JsonReader flops(file.get(key, by_type, peaks), fmt::format("{}: {}.", source, key));
    rates[DType::fp32] = share / sharers * flops.get("fp32", any_rate).get<double>();
    for (const DType type : {DType::bf16, DType::fp16}) {
      if (const auto peak = flops.find<double>(std::string(name_of(type)), any_rate))
        rates[type] = share / sharers * *peak;
    }
    const std::optional<double> tf32 = flops.find<double>("tf32", any_rate);
    flops.refuse_unknown_keys("a hardware file");
    return tf32 ? std::optional(share / sharers * *tf32) : std::nullopt;
  };
  hardware.tf32_flops_per_s = read_rates("matrix_flops", hardware.matrix_efficiency, machine.flops_per_s);
  hardware.tf32_attention_flops_per_s = read_rates(
      "attention_flops", file.get("attention_efficiency", rules::between(1e-3, 1), hardware.matrix_efficiency),
      machine.attention_flops_per_s);
  machine.half_rate_rows = file.get("half_rate_rows", rules::between(0, 1e6), 0);
  machine.half_rate_length = file.get("half_rate_length", rules::between(0, 1e6), 0);

  const double share = efficiency("bandwidth_efficiency");
  machine.memory_bytes_per_s = share * rate("memory_bandwidth") / sharers;
  machine.core_bytes_per_s = share * rate("host_memory_bandwidth") / machine.cores;
  machine.op_latency_s = latency("op_latency_s");
  machine.pass_latency_s = latency("pass_latency_s");
  machine.host_link = {share * rate("host_link_bandwidth"), latency("host_link_latency_s")};
  machine.interconnect = {share * rate("interconnect_bandwidth"), latency("interconnect_latency_s")};
  // A file for a single host needs no network.
  const double network_rate = file.get("network_bandwidth", any_rate, ranks_per_host ? Json() : Json(1));
  machine.network = {share * network_rate, latency("network_latency_s")};
  // A file without a disk gets an ordinary NVMe drive.
  machine.disk_reads = {share * file.get("disk_read_bandwidth", any_rate, 3e9).get<double>(),
                        latency("disk_latency_s")};
  machine.disk_writes = {share * file.get("disk_write_bandwidth", any_rate, 2e9).get<double>(),
                         latency("disk_latency_s")};

  hardware.device_bytes = bytes("memory_bytes");
  hardware.reserved_bytes = bytes("reserved_bytes").value_or(0);
  hardware.nccl_reserved_bytes = bytes("nccl_reserved_bytes").value_or(0);
  hardware.host_bytes = bytes("host_memory_bytes");
  file.refuse_unknown_keys("a hardware file");
  return hardware;
}

HardwareFile open_hardware(const std::string& path_or_name) {
  std::error_code ignored;
  if (exists(Path(path_or_name), ignored))
    return read_hardware(read_json_object(path_or_name, parse_hjson), path_or_name);
  if (built_in().contains(path_or_name))
    return read_hardware(parse_own_json(built_in().at(path_or_name)), path_or_name);
  refuse("{}: there is no such hardware file. Name one that `shardwise calibrate` wrote, or {}.", path_or_name,
         listed(built_in_hardware()));
}

std::vector<std::string> built_in_hardware() {
  std::vector<std::string> names;
  for (const auto& [name, text] : built_in()) names.push_back(name);
  return names;
}

HardwareFile nearest_hardware(const std::optional<Gpu>& gpu) {
  const std::map<int, const char*> by_capability{{0, "a100"},  {75, "t4"},    {80, "a100"},    {86, "rtx4090"},
                                                 {90, "h100"}, {100, "b200"}, {120, "rtx5090"}};
  const char* name = gpu ? std::prev(by_capability.upper_bound(gpu->capability))->second : "cpu";
  // These differ much from the others of their generation.
  for (const auto& [card, file] :
       {std::pair{"NVIDIA L4", "l4"}, {"NVIDIA L40S", "l40s"}, {"NVIDIA A10", "a10"}, {"NVIDIA H200", "h200"}}) {
    if (gpu && gpu->name == card) name = file;
  }
  return read_hardware(parse_own_json(built_in().at(name)), name);
}

}  // namespace shardwise
