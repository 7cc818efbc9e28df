// Describes what has been decided about a run and what it will take, for people and as JSON.
#pragma once

#include <optional>
#include <string>

#include "launch/spec/run_spec.h"
#include "sharding/engine.h"

namespace shardwise {

// A line of the table that start-up prints.
std::string report_row(std::string_view label, std::string_view text);

// The rows for the model, the data, the device, the precision, the batch, the learning rate and the strategy.
// `kernel_architecture` is what a GPU's kernels were compiled for, which is known only once it has been opened.
std::string describe_run(const RunSpec& spec, int kernel_architecture = 80);

// "the fields id and source"
std::string describe_ignored_fields(const DataNotes& notes);

// All that the planner chooses, in one line.
std::string describe_choice(const Strategy& strategy);

// The arenas of the largest rank, purpose by purpose, with bars.
std::string memory_table(const MemoryUse& memory);
// "device 1.20 GiB + host 3.00 GiB"
std::string arena_sizes(const MemoryUse& memory);
// A clause that starts with a comma, or nothing if the plan is small.
std::string describe_plan_bytes(const Forecast& forecast);
// The model FLOPs utilisation: the share of the hardware file's peak that a speed stands for. None without such a file.
std::optional<double> mfu_at(const Job& job, const Platform& platform, double tokens_per_second);
// " (45% MFU)", or nothing.
std::string describe_mfu(const RunSpec& spec, double tokens_per_second);
std::string describe_traffic(const Job& job, const Forecast& forecast);
// With the bytes that are written in a day, by which a drive wears out.
std::string describe_disk_traffic(const RunSpec& spec, const DiskTraffic& traffic);

// The tokens of a usual step over all ranks, or of a wave in an evaluation.
double tokens_of(const Job& job);
Json plan_json(const RunSpec& spec, const Forecast& forecast);

}  // namespace shardwise
