// What the simulator knows of the hardware. Rates are those that work really reaches, not peaks.
#pragma once

#include <cstdint>
#include <map>

#include "runtime/tensor.h"

namespace shardwise {

struct Link {
  double bytes_per_s = 1;
  double latency_s = 0;
};

struct Machine {
  // A CPU's first three rates are those of one core, and all its streams share the cores.
  bool is_gpu = false;
  std::map<DType, double> flops_per_s{};            // of the types that it can compute in
  std::map<DType, double> attention_flops_per_s{};  // the same where a type is missing
  double memory_bytes_per_s = 1;
  // Small work is slower. Matrix multiplications of so many rows, and attention in rows so long, reach half their rate.
  double half_rate_rows = 0;
  double half_rate_length = 0;
  double op_latency_s = 0;
  double pass_latency_s = 0;  // of a unit's pass, which launches many kernels

  int cores = 1;                // of a host
  double core_bytes_per_s = 1;  // of one core, through the host's memory
  Link host_link{};             // of one rank, each way
  Link interconnect{};          // of one rank, to those on its host
  Link network{};               // of one host, to the others
  Link disk_reads{};            // of one host's disk. Transfers that run at once share its time
  Link disk_writes{};
  int ranks_per_host = INT32_MAX;
};

}  // namespace shardwise
