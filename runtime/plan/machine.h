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
  // On a CPU, the next three rates are for one core, and all streams share the cores.
  bool is_gpu = false;
  std::map<DType, double> flops_per_s{};            // of the types that it can compute in
  std::map<DType, double> attention_flops_per_s{};  // A missing type takes its rate from flops_per_s.
  double memory_bytes_per_s = 1;
  // Small work is slower. A matrix multiplication reaches half its rate at half_rate_rows rows, and attention at a
  // sequence length of half_rate_length.
  double half_rate_rows = 0;
  double half_rate_length = 0;
  double op_latency_s = 0;
  double pass_latency_s = 0;  // of a unit's pass, which launches many kernels

  int cores = 1;                // of a host
  double core_bytes_per_s = 1;  // of one core, through the host's memory
  Link host_link{};             // of one rank, each way
  Link interconnect{};          // of one rank, to the other ranks on its host
  Link network{};               // of one host, to the other hosts
  Link disk_reads{};            // of one host's disk. Transfers that run at once share its time
  Link disk_writes{};
  int ranks_per_host = INT32_MAX;
};

}  // namespace shardwise
