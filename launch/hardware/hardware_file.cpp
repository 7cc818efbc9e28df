#include "launch/hardware/hardware_file.h"

#include <algorithm>
#include <set>

#include "launch/config/hjson.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

const std::map<std::string, const char*>& built_in() {
  static const std::map<std::string, const char*> files{
#include "built_in_hardware.inc"
  };
  return files;
}

class Figures {
 public:
  Figures(const Json& object, std::string source) : object_(object), source_(std::move(source)) {}

  const Json& at(const std::string& key) {
    static const Json missing;
    known_.insert(key);
    return object_.contains(key) ? object_[key] : missing;
  }
  double number(const std::string& key, double least, double most, std::optional<double> fallback = {}) {
    const Json& value = at(key);
    if (value.is_null() && fallback) return *fallback;
    if (!value.is_number() || value < least || value > most)
      reject(key, fmt::format("it must be a number from {:g} to {:g}.", least, most));
    return value;
  }
  double rate(const std::string& key, std::optional<double> fallback = {}) { return number(key, 1, 1e20, fallback); }
  double latency(const std::string& key) { return number(key, 0, 10, 0); }
  std::optional<int64_t> bytes(const std::string& key) {
    return at(key).is_null() ? std::nullopt : std::optional(static_cast<int64_t>(number(key, 0, 1e18)));
  }

  [[noreturn]] void reject(const std::string& key, const std::string& rest) {
    refuse("{}{} is {}, but {}", source_, key, at(key).is_null() ? "missing" : shown(at(key)), rest);
  }
  void refuse_others() const {
    for (const auto& item : object_.items()) {
      if (item.key().starts_with('_') || known_.contains(item.key())) continue;
      refuse("{}{} is not a key of a hardware file. Did you mean {}?", source_, item.key(),
             nearest(item.key(), {known_.begin(), known_.end()}));
    }
  }

 private:
  const Json& object_;
  std::string source_;
  std::set<std::string> known_;
};

}  // namespace

std::optional<int64_t> HardwareFile::device_limit(int ranks) const {
  if (!device_bytes) return std::nullopt;
  return std::max<int64_t>(0, *device_bytes - reserved_bytes - (ranks > 1 ? nccl_reserved_bytes : 0));
}

HardwareFile read_hardware(const Json& figures, const std::string& source) {
  Figures file(figures, source + ": ");
  if (file.at("device") != "cpu" && file.at("device") != "cuda") file.reject("device", "it must be cpu or cuda.");
  if (!file.at("name").is_string()) file.reject("name", "it must say what machine this is.");
  HardwareFile hardware{.name = file.at("name"), .machine = {.is_gpu = file.at("device") == "cuda"}};
  Machine& machine = hardware.machine;
  machine.cores = static_cast<int>(file.number("cores", 1, 1 << 16));
  machine.ranks_per_host = static_cast<int>(file.number("ranks_per_host", 1, 1 << 16, INT32_MAX));
  const double sharers = machine.is_gpu ? 1 : machine.cores;

  if (!file.at("matrix_flops").is_object())
    file.reject("matrix_flops", R"(it must be an object such as {"fp32": 8.1e12}.)");
  Figures rates(file.at("matrix_flops"), source + ": matrix_flops.");
  const double matrix_share = file.number("matrix_efficiency", 1e-3, 1, 1);
  for (const DType type : {DType::fp32, DType::bf16, DType::fp16}) {
    const std::string name(name_of(type));
    if (type != DType::fp32 && rates.at(name).is_null()) continue;
    machine.flops_per_s[type] = rates.rate(name) * matrix_share / sharers;
  }
  if (!rates.at("tf32").is_null()) hardware.tf32_flops_per_s = rates.rate("tf32") * matrix_share / sharers;
  rates.refuse_others();

  const double share = file.number("bandwidth_efficiency", 1e-3, 1, 1);
  machine.memory_bytes_per_s = share * file.rate("memory_bandwidth") / sharers;
  machine.core_bytes_per_s = share * file.rate("host_memory_bandwidth") / machine.cores;
  machine.op_latency_s = file.latency("op_latency_s");
  machine.pass_latency_s = file.latency("pass_latency_s");
  machine.host_link = {share * file.rate("host_link_bandwidth"), file.latency("host_link_latency_s")};
  machine.interconnect = {share * file.rate("interconnect_bandwidth"), file.latency("interconnect_latency_s")};
  const bool one_host = machine.ranks_per_host == INT32_MAX;
  machine.network = {share * file.rate("network_bandwidth", one_host ? std::optional(1) : std::nullopt),
                     file.latency("network_latency_s")};

  hardware.device_bytes = file.bytes("memory_bytes");
  hardware.reserved_bytes = file.bytes("reserved_bytes").value_or(0);
  hardware.nccl_reserved_bytes = file.bytes("nccl_reserved_bytes").value_or(0);
  hardware.host_bytes = file.bytes("host_memory_bytes");
  file.refuse_others();
  return hardware;
}

HardwareFile open_hardware(const std::string& path_or_name) {
  std::error_code ignored;
  if (exists(Path(path_or_name), ignored))
    return read_hardware(read_json_object(path_or_name, parse_hjson), path_or_name);
  if (built_in().contains(path_or_name)) return read_hardware(Json::parse(built_in().at(path_or_name)), path_or_name);
  std::vector<std::string> names;
  for (const auto& [name, text] : built_in()) names.push_back(name);
  refuse("{}: there is no such hardware file. Name one that `shardwise calibrate` wrote, or {}.", path_or_name,
         listed(names));
}

HardwareFile nearest_hardware(const std::optional<Gpu>& gpu) {
  const std::map<int, const char*> by_capability{{0, "a100"},     {75, "t4"},   {80, "a100"},
                                                 {86, "rtx4090"}, {90, "h100"}, {120, "rtx4090"}};
  const char* name = gpu ? std::prev(by_capability.upper_bound(gpu->capability))->second : "cpu";
  return read_hardware(Json::parse(built_in().at(name)), name);
}

}  // namespace shardwise
