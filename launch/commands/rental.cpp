// `shardwise plan` over several cards and numbers of ranks: what fits, and what it is predicted to take and to cost.
#include <algorithm>
#include <cmath>

#include "launch/commands/commands.h"
#include "launch/hardware/hardware_file.h"
#include "launch/output/text_table.h"
#include "launch/run/calls.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// The largest misses in docs/performance.md: against other trainers' published speeds on GPUs, and measured on a CPU.
constexpr double gpu_error_factor = 1.5;
constexpr double cpu_error_factor = 1.2;

Json rental_row(const Settings& settings, const Caller& caller, const PlanCommandOptions& options, PlanOptions one,
                int cores) {
  Json row = {{"hardware", one.hardware}, {"ranks", one.ranks}, {"fits", false}};
  const double factor = open_hardware(one.hardware).machine.is_gpu ? gpu_error_factor : cpu_error_factor;
  try {
    const PlanResult result = plan(settings, caller, one, cores);
    const double speed = result.step_tokens / result.step_seconds.value_or(NAN);
    row.update({{"fits", true},
                {"strategy", result.strategy},
                {"device_bytes", result.device_bytes},
                {"host_bytes", result.host_bytes},
                {"predicted_tokens_per_s", {speed / factor, speed * factor}}});
    const double hours = options.tokens.value_or(result.step_tokens * static_cast<double>(result.steps)) / speed / 3600;
    if (hours == 0) return row;
    row["predicted_hours"] = {hours / factor, hours * factor};
    if (const auto price = options.prices.find(one.hardware); price != options.prices.end()) {
      const double cost = hours * price->second * one.ranks;
      row["predicted_cost"] = {cost / factor, cost * factor};
    }
  } catch (const Shortfall& error) {
    row["reason"] = error.what();
  } catch (const SharedShortfall& error) {
    row["reason"] = error.what();
  } catch (const InputError& error) {
    row.update({{"fits", nullptr}, {"reason", error.what()}});
  }
  return row;
}

// To two digits, since no more are known.
std::string range_in(const Json& row, const char* key, const char* otherwise) {
  if (!row.contains(key)) return otherwise;
  const auto rounded = [](double value) {
    if (value < 10) return fmt::format("{:.2g}", value);
    const double unit = std::pow(10.0, std::floor(std::log10(value)) - 1);
    return format_count(std::llround(std::round(value / unit) * unit));
  };
  return fmt::format("{} to {}", rounded(row[key][0]), rounded(row[key][1]));
}

std::string rental_text(const Json& rows) {
  TextRows table{{"hardware", "ranks", "fits", "device memory", "predicted tokens/s", "predicted hours",
                  "predicted cost", "strategy"}};
  for (const Json& row : rows) {
    std::vector<std::string>& cells =
        table.emplace_back(std::vector<std::string>{row["hardware"], json_text(row["ranks"])});
    if (row["fits"] == true) {
      cells.insert(cells.end(), {"yes", format_bytes(row["device_bytes"]), range_in(row, "predicted_tokens_per_s", ""),
                                 range_in(row, "predicted_hours", "needs --tokens"),
                                 range_in(row, "predicted_cost", "needs --price"), row["strategy"]});
    } else {
      const std::string reason = row["reason"];
      cells.insert(cells.end(), {row["fits"].is_null() ? "refused" : "no", reason.substr(0, reason.find('\n'))});
    }
  }
  return text_table(table) + fmt::format(
                                 "\n\nMemory is exact, and for one rank. Times are predicted, within the factor by "
                                 "which predictions have missed: {} on a GPU, and {} on a CPU.",
                                 gpu_error_factor, cpu_error_factor);
}

}  // namespace

void rental_command(const PlanCommandOptions& options, const Caller& caller, int cores, Console& console) {
  Settings stated = read_settings(options.configs, Command::plan, *make_single_rank_communicator());
  if (!options.plan.trace.empty())
    refuse("--trace is for one card and one number of ranks, without --tokens and --price.");
  std::vector<std::string> cards = options.hardware;
  if (cards.empty() && stated.machine.hardware.has_value()) cards = {*stated.machine.hardware};
  if (cards.empty()) refuse("a table of times needs --hardware, such as --hardware h100,a100-80gb.");
  for (const auto& [card, price] : options.prices) {
    if (std::ranges::count(cards, card) == 0)
      refuse("--price is for {}, but --hardware has only {}.", card, listed(cards, "and"));
  }
  const bool adds_planner = !stated.strategy.choice.is_stated() && !options.plan.evaluation;
  std::vector<Source> sources = stated.sources;
  if (adds_planner) sources.push_back(parse_assignment("strategy=auto"));
  const Settings settings(std::move(sources));

  Json rows = Json::array();
  for (const std::string& card : cards) {
    for (const int ranks : options.ranks) {
      PlanOptions one = options.plan;
      one.hardware = card;
      one.ranks = ranks;
      rows.push_back(rental_row(settings, caller, options, one, cores));
    }
  }
  if (std::all_of(rows.begin(), rows.end(), [](const Json& row) { return row["fits"].is_null(); }))
    throw InputError(rows[0]["reason"].get<std::string>());
  console.line(options.json ? ascii_json_text(rows) : rental_text(rows));
  if (adds_planner && !options.json)
    console.line("The planner has chosen these strategies. To train with them, add --strategy auto.");
  console.check_written();
}

}  // namespace shardwise
