#include "launch/spec/offload_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

namespace shardwise {
namespace {

// None if nothing is offloaded.
std::optional<OffloadShares> read_offload(Config& config, const std::string& section) {
  const auto device = config.get<std::string>(section + "device");
  if (device == "none") return std::nullopt;
  const auto offloaded = config.get<double>(section + "ratio");
  const double on_disk = device == "nvme" ? config.get(section + "nvme_ratio", offloaded) : 0;
  if (on_disk > offloaded) {
    config.reject(section + "nvme_ratio",
                  fmt::format("it is a part of what is offloaded, and ratio makes that only {}.", offloaded));
  }
  return OffloadShares{offloaded, on_disk};
}

void add_offload_keys(Json& keys, const std::string& section, bool offloads, const OffloadShares& shares) {
  const bool nvme = offloads && shares.on_disk > 0;
  keys[section + "device"] = nvme ? "nvme" : (offloads ? "cpu" : "none");
  keys[section + "ratio"] = offloads ? Json(shares.offloaded) : Json();
  keys[section + "nvme_ratio"] = nvme ? Json(shares.on_disk) : Json();
}

}  // namespace

void read_offloads(Config& config, Strategy& strategy) {
  const std::optional<OffloadShares> optimizer = read_offload(config, optimizer_offload);
  const std::optional<OffloadShares> parameters = read_offload(config, parameter_offload);
  if (parameters && strategy.stage != 3) {
    config.reject(parameter_offload + std::string("device"),
                  fmt::format("at stage {} the parameters stay whole on the device.\n"
                              R"(Use stage 3, or set it to "none".)",
                              strategy.stage));
  }
  strategy.offload_optimizer = optimizer.has_value();
  strategy.offload_parameters = parameters.has_value();
  strategy.optimizer_shares = optimizer.value_or(OffloadShares{});
  strategy.parameter_shares = parameters.value_or(OffloadShares{});
}

Json offload_keys(const Strategy& strategy) {
  Json keys;
  add_offload_keys(keys, optimizer_offload, strategy.offload_optimizer, strategy.optimizer_shares);
  add_offload_keys(keys, parameter_offload, strategy.offload_parameters, strategy.parameter_shares);
  return keys;
}

std::optional<Path> read_nvme_path(Config& config, const Strategy& strategy, const SearchSpace& search_space) {
  std::vector<std::string> on_disk;  // the sections that say so
  if (strategy.optimizer_shares.on_disk > 0) on_disk.emplace_back(optimizer_offload);
  if (strategy.parameter_shares.on_disk > 0) on_disk.emplace_back(parameter_offload);
  const auto path_in = [&](const std::string& section) {
    return config.peek<std::string>(section + "nvme_path").value_or("");
  };
  std::vector<std::string> sections = on_disk;
  sections.insert(sections.end(), {optimizer_offload, parameter_offload});
  std::erase_if(sections, [&](const std::string& section) { return path_in(section).empty(); });
  if (sections.empty() && !on_disk.empty())
    config.reject(on_disk.front() + "device",
                  fmt::format("no folder on that disk is named. Set {}nvme_path.", on_disk.front()));
  if (sections.empty()) return std::nullopt;

  std::string path = path_in(sections.front());
  for (const std::string& section : on_disk) {
    if (path_in(section).empty() ||
        (Path(path_in(section)) / "").lexically_normal() == (Path(path) / "").lexically_normal())
      continue;
    config.reject(
        section + "nvme_path",
        fmt::format("the optimizer's is {}, and a rank keeps both in one file. Name one folder.", shown(path)));
  }
  const bool may_be_used = !on_disk.empty() || search_space.offload_optimizer || search_space.offload_parameters;
  for (const std::string& section : sections) {
    if (may_be_used && (path_in(section) == path || std::ranges::count(on_disk, section) > 0))
      config.get(section + "nvme_path", path);
  }
  return path;
}

}  // namespace shardwise
