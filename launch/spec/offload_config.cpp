#include "launch/spec/offload_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

namespace shardwise {
namespace {

// None if nothing is offloaded.
std::optional<OffloadShares> read_offload(const OffloadSettings& offload) {
  if (*offload.device == "none") return std::nullopt;
  const double offloaded = *offload.ratio;
  const double on_disk = *offload.device == "nvme" ? offload.nvme_ratio.value_or(offloaded) : 0;
  if (on_disk > offloaded)
    offload.nvme_ratio.reject(
        fmt::format("it is a part of what is offloaded, and ratio makes that only {}.", offloaded));
  return OffloadShares{offloaded, on_disk};
}

void add_offload_keys(Json& keys, const std::string& section, bool offloads, const OffloadShares& shares) {
  const bool nvme = offloads && shares.on_disk > 0;
  keys[section + "device"] = nvme ? "nvme" : (offloads ? "cpu" : "none");
  keys[section + "ratio"] = offloads ? Json(shares.offloaded) : Json();
  keys[section + "nvme_ratio"] = nvme ? Json(shares.on_disk) : Json();
}

}  // namespace

void read_offloads(const StrategySettings& stated, Strategy& strategy) {
  const std::optional<OffloadShares> optimizer = read_offload(stated.offload_optimizer);
  const std::optional<OffloadShares> parameters = read_offload(stated.offload_param);
  if (parameters && strategy.stage != 3) {
    stated.offload_param.device.reject(
        fmt::format("at stage {} the parameters stay whole on the device.\n"
                    R"(Use stage 3, or set it to "none".)",
                    strategy.stage));
  }
  strategy.offload.optimizer = optimizer.has_value();
  strategy.offload.parameters = parameters.has_value();
  strategy.offload.optimizer_shares = optimizer.value_or(OffloadShares{});
  strategy.offload.parameter_shares = parameters.value_or(OffloadShares{});
}

Json offload_keys(const Strategy& strategy) {
  Json keys;
  add_offload_keys(keys, "zero_optimization.offload_optimizer.", strategy.offload.optimizer,
                   strategy.offload.optimizer_shares);
  add_offload_keys(keys, "zero_optimization.offload_param.", strategy.offload.parameters,
                   strategy.offload.parameter_shares);
  return keys;
}

std::optional<Path> read_nvme_path(const StrategySettings& stated, const Strategy& strategy) {
  std::vector<const OffloadSettings*> on_disk;
  if (strategy.offload.optimizer_shares.on_disk > 0) on_disk.push_back(&stated.offload_optimizer);
  if (strategy.offload.parameter_shares.on_disk > 0) on_disk.push_back(&stated.offload_param);
  std::vector<const OffloadSettings*> named = on_disk;
  named.insert(named.end(), {&stated.offload_optimizer, &stated.offload_param});
  std::erase_if(named, [](const OffloadSettings* offload) { return offload->nvme_path.value_or("").empty(); });
  if (named.empty() && !on_disk.empty()) {
    on_disk.front()->device.reject(
        fmt::format("no folder on that disk is named. Set {}.", on_disk.front()->nvme_path.key()));
  }
  if (named.empty()) return std::nullopt;

  const std::string& path = *named.front()->nvme_path;
  for (const OffloadSettings* offload : on_disk) {
    const Path own = offload->nvme_path.value_or("");
    if (own.empty() || (own / "").lexically_normal() == (Path(path) / "").lexically_normal()) continue;
    offload->nvme_path.reject(
        fmt::format("the optimizer's is {}, and a rank keeps both in one file. Name one folder.", shown(path)));
  }
  return path;
}

}  // namespace shardwise
