// The options of each command, as the parser fills them in.
#pragma once

#include <CLI/CLI.hpp>

#include "launch/commands/commands.h"

namespace shardwise {

constexpr int most_ranks = 1 << 14;

void add_assignments(CLI::App& command, std::vector<std::string>& assignments);
void add_configs(CLI::App& command, Configs& configs);
void add_options(CLI::App& command, PlanCommandOptions& o);
void add_options(CLI::App& command, BenchOptions& o);
void add_options(CLI::App& command, GenerateOptions& o);
void add_options(CLI::App& command, TokenizeOptions& o);
void add_options(CLI::App& command, ExportOptions& o);
void add_options(CLI::App& command, CalibrateOptions& o);
void add_options(CLI::App& command, ReportOptions& o);
void add_options(CLI::App& command, CacheOptions& o);

}  // namespace shardwise
