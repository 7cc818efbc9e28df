// `shardwise bench`: times each variant of a config on each number of ranks, within one job, and prints one table.
#include <algorithm>

#include "launch/commands/bench/table.h"
#include "launch/commands/commands.h"
#include "launch/config/shipped.h"
#include "launch/hardware/back_end.h"
#include "launch/inputs/data_sources.h"
#include "launch/spec/run_spec.h"
#include "runtime/error.h"
#include "runtime/first_ranks.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

using Files = std::vector<std::string>;

constexpr double seconds_worth_a_word = 120;

// A file is written for training, so bench passes over its data and its length. On the command line they are a request
// that bench would not meet.
Settings read_variant(const Files& files, const Variant& variant) {
  Settings settings(files, variant.assignments);
  for (const auto& [key, entry] : *settings.entries) {
    if (!entry.is_stated() || entry.origin != command_line_origin) continue;
    if (key == settings.max_steps.key() || key == settings.num_train_epochs.key())
      entry.reject("bench takes its number of steps from --steps.");
    const bool asks_for_random_tokens = key == settings.data.train.key() && entry.value == random_data_name;
    if (std::ranges::count(keys_that_bench_leaves_out, key) > 0 && !asks_for_random_tokens)
      entry.reject("bench reads no data, evaluates nothing and writes nothing. Leave it out, or use `train`.");
  }
  return settings;
}

// Refuses bad keys and values before anything is timed. It also settles each variant's device by the fewest ranks, so
// that a case with more ranks than GPUs is refused, and not timed on the CPU. Returns whether any variant has GPUs.
bool settle_devices(const Files& files, int fewest_ranks, Variants& variants, Communicator& all,
                    const Observer& observer) {
  bool has_gpus = false;
  for (Variant& variant : variants.all) {
    const Settings settings = compute_together(all, [&] { return read_variant(files, variant); });
    all.set_timeout(read_stall_timeout(settings));
    bool is_gpu = false;
    on_first_ranks(all, fewest_ranks, [&](Communicator& ranks) {
      const Hardware hardware = claim_hardware(settings, installed_cuda(), ranks);
      if (!hardware.warning.empty()) observer.on_warning(hardware.warning);
      is_gpu = hardware.gpu.has_value();
    });
    is_gpu = all_reduce_max(all, is_gpu ? 1 : 0) > 0;
    variant.assignments.emplace_back(is_gpu ? "device=cuda" : "device=cpu");
    has_gpus = has_gpus || is_gpu;
  }
  return has_gpus;
}

void fill_row(BenchRow& row, const Files& files, BenchContext& context, Communicator& all) {
  try {
    on_first_ranks(all, row.ranks, [&](Communicator& ranks) {
      const Settings settings = compute_together(ranks, [&] { return Settings(files, row.variant->assignments); });
      row.measurement = measure_case(settings, context, ranks);
    });
  } catch (const SharedShortfall& error) {
    row.status = BenchRow::Status::does_not_fit;
    row.message = error.what();
  } catch (const SharedError& error) {
    row.status = error.bad_input() ? BenchRow::Status::refused : BenchRow::Status::failed;
    row.message = error.what();
  }
}

double scaling_of(const BenchRow& row, const std::vector<BenchRow>& rows) {
  const auto speed = [](const BenchRow& one) {
    return one.measurement.tokens_per_second() / one.measurement.processors;
  };
  return speed(row) / speed(*std::ranges::find_if(rows, [&](const BenchRow& other) {
           return other.variant == row.variant && other.status == BenchRow::Status::measured;
         }));
}

// It shows nothing, and keeps each warning once, however many cases raise it.
Observer collecting_warnings(std::vector<std::string>& warnings) {
  return {.on_warning = [&warnings](const std::string& text) {
    if (std::ranges::count(warnings, text) == 0) warnings.push_back(text);
  }};
}

// A case that does not fit is a result. Any other that could not be measured is an error, once the rest have run.
void throw_failures(const std::vector<BenchRow>& rows, const BenchTable& table) {
  std::vector<std::string> messages;
  std::string text;
  bool bad_input = true;
  for (const BenchRow& row : rows) {
    if (row.status < BenchRow::Status::refused || std::ranges::count(messages, row.message) > 0) continue;
    messages.push_back(row.message);
    text += fmt::format("{}on {}: {}", text.empty() ? "" : "\n", table.name_of(row), row.message);
    bad_input = bad_input && row.status == BenchRow::Status::refused;
  }
  if (!text.empty()) throw SharedError(text, bad_input);
}

}  // namespace

void bench_command(const BenchOptions& options, const Caller& caller, Communicator& communicator, Console& console) {
  const Files files = compute_together(
      communicator, [&] { return with_shipped_configs(options.configs.files, /*writes_nothing=*/true); });
  const std::vector<int> counts = options.ranks.empty() ? std::vector{communicator.ranks()} : options.ranks;
  std::vector<std::string> warnings;
  const Observer quiet = collecting_warnings(warnings);
  Variants variants = compute_together(communicator, [&] { return expand_assignments(options.configs.assignments); });
  const BenchTable table(variants, settle_devices(files, counts.front(), variants, communicator, quiet));
  if (!options.json) {
    console.line(fmt::format("Timing {} on {}, after {} to warm up.\n\n{}", counted(options.steps, "step"),
                             caller.workload != nullptr ? "the program's samples" : "random tokens", warm_up_steps,
                             table.header()));
  }

  std::vector<BenchRow> rows;
  const auto warn_of_long_case = [&](double seconds) {
    if (options.json || seconds < seconds_worth_a_word) return;
    console.line(fmt::format("(The case of {} is predicted to take {}. See --steps.)", table.name_of(rows.back()),
                             format_duration(seconds)));
  };
  BenchContext context{{Command::bench, caller, options.hardware}, options.steps, quiet, warn_of_long_case};
  for (const Variant& variant : variants.all) {
    for (const int count : counts) {
      BenchRow& row = rows.emplace_back(BenchRow{.variant = &variant, .ranks = count});
      console.status(fmt::format("case {} of {}", rows.size(), variants.all.size() * counts.size()));
      fill_row(row, files, context, communicator);
      console.status("");
      if (communicator.rank() != 0) continue;
      if (row.status == BenchRow::Status::measured) row.scaling = scaling_of(row, rows);
      if (!options.json) console.line(table.line(row));
    }
  }

  fail_together(communicator, [&] {
    if (communicator.rank() != 0) return;
    if (options.json) {
      Json results = {{"configs", files}, {"steps", options.steps}, {"warnings", warnings}};
      for (const BenchRow& row : rows) results["cases"].push_back(table.json(row));
      console.line(ascii_json_text(results));
    } else {
      console.line(table.footer(rows));
      for (const std::string& warning : warnings) console.warning(warning);
    }
    console.check_written();
  });
  throw_failures(rows, table);
}

}  // namespace shardwise
