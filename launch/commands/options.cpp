#include "launch/commands/options.h"

#include <cmath>

#include "data/rows/columns.h"
#include "launch/hardware/hardware_file.h"
#include "runtime/io/text.h"
#include "runtime/io/value_rules.h"

namespace shardwise {
namespace {

// A shell leaves the ~ in --output=~/file as it is, and so does a job script that quotes it.
std::string home_expanded(const std::string& path) { return with_home_expanded(path); }

void add_saved_model_options(CLI::App& command, SavedModelOptions& o) {
  command.add_option("--base", o.base, "The base of an adapter or a checkpoint, if it is not where that says")
      ->type_name("DIR")
      ->transform(home_expanded);
  command.add_option("--quantization", o.quantization, "Of the base (default: as it was trained)")
      ->check(CLI::IsMember({"none", "nf4"}));
  command.add_flag("--allow-other-base", o.allows_other_base,
                   "Apply an adapter to other weights than it was trained on");
  command
      .add_option("--ignore-weights", o.ignore_weights, "Pass over tensors in the folder that the model has no use for")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
}

double positive_number(const char* option, const std::string& text, const char* example) {
  const Json number = parse_json_or_text(text, option);
  if (number.is_number() && number > 0 && number < 1e18) return number;
  throw CLI::ValidationError(
      fmt::format("{} has {}, but it needs a number above 0, {}.", option, shown(text), example));
}

CLI::Option* add_hardware_option(CLI::App& command, auto& hardware, const char* purpose) {
  return command
      .add_option("--hardware", hardware,
                  fmt::format("A hardware file, or {}: {}", listed(built_in_hardware()), purpose))
      ->type_name("FILE")
      ->transform(home_expanded);
}

}  // namespace

void add_assignments(CLI::App& command, std::vector<std::string>& assignments) {
  command
      .add_option("--set", assignments,
                  "Override a key; the value is JSON, or else a string. --KEY VALUE does the same")
      ->type_name("KEY.PATH=VALUE")
      ->allow_extra_args(false);
}

void add_configs(CLI::App& command, Configs& configs) {
  command
      .add_option("configs", configs.files,
                  "JSON or YAML configs, or the names of shipped ones; later ones override earlier ones")
      ->type_name("FILE")
      ->transform(home_expanded);
  add_assignments(command, configs.assignments);
}

void add_options(CLI::App& command, PlanCommandOptions& o) {
  add_configs(command, o.configs);
  command.add_option("--ranks", o.ranks, "The ranks to plan for (default 1). Several, as in 1,8, give a table")
      ->check(CLI::Range(1, most_ranks))
      ->delimiter(',')
      ->allow_extra_args(false);
  add_hardware_option(command, o.hardware, "predict the time. Several give a table")
      ->delimiter(',')
      ->allow_extra_args(false);
  const auto read_tokens = [&o](const std::string& text) {
    const size_t unit = text.empty() ? std::string::npos : std::string_view("kmbt").find(lowercase(text).back());
    const double count = positive_number("--tokens", unit == std::string::npos ? text : text.substr(0, text.size() - 1),
                                         "such as 100M or 2B");
    o.tokens = count * (unit == std::string::npos ? 1 : std::pow(1e3, unit + 1));
  };
  command
      .add_option_function<std::string>("--tokens", read_tokens,
                                        "For the table: the tokens to train on, such as 100M (default: the run's)")
      ->type_name("COUNT");
  const auto read_prices = [&o](const std::vector<std::string>& pairs) {
    for (const std::string& pair : pairs) {
      const size_t equals = pair.rfind('=');
      if (equals == std::string::npos)
        throw CLI::ValidationError(fmt::format("--price is {}, but it must be such as h100=2.5.", shown(pair)));
      o.prices[home_expanded(pair.substr(0, equals))] =
          positive_number("--price", pair.substr(equals + 1), "such as h100=2.5");
    }
  };
  command
      .add_option_function<std::vector<std::string>>("--price", read_prices,
                                                     "For the table: what one card costs for an hour")
      ->type_name("CARD=PRICE")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_flag("--eval", o.plan.evaluation, "Plan an evaluation instead of training");
  const auto read_host_bytes = [&o](const std::string& text) {
    const ValueRule rule = rules::memory_size();
    const std::optional<Json> bytes = rule.canonical(parse_json_or_text(text, "--host-memory"));
    if (!bytes) throw CLI::ValidationError(fmt::format("--host-memory is {}, but {}", shown(text), rule.demand));
    o.plan.host_bytes = bytes->get<int64_t>();
  };
  command
      .add_option_function<std::string>("--host-memory", read_host_bytes,
                                        "The RAM of a whole host, which its ranks share, such as 64GiB")
      ->type_name("SIZE");
  command.add_option("--trace", o.plan.trace, "Write the predicted step as a Chrome trace")
      ->type_name("FILE")
      ->transform(home_expanded);
  command.add_flag("--json", o.json, "Print JSON");
}

void add_options(CLI::App& command, BenchOptions& o) {
  add_configs(command, o.configs);
  add_hardware_option(command, o.hardware, "for the MFU and the prediction");
  command
      .add_option("--ranks", o.ranks,
                  "The numbers of ranks to compare, such as 1,2,4,8 (default: 1, or all that mpirun has started)")
      ->check(CLI::Range(1, most_ranks))
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--steps", o.steps, "The steps to time in each case (default 10)")->check(CLI::Range(1, 1 << 20));
  command.add_flag("--json", o.json, "Print JSON");
}

void add_options(CLI::App& command, GenerateOptions& o) {
  command.add_option("--model", o.model, "A model, an adapter, a checkpoint or a run: a folder, or a hub name")
      ->required()
      ->type_name("DIR")
      ->transform(home_expanded);
  CLI::Option_group* input = command.add_option_group("Input");
  input->require_option(1);
  input->add_option("--prompt", o.prompt, "The text to continue");
  CLI::Option* file = input
                          ->add_option("--conversations", o.conversations,
                                       "JSON rows with messages, and perhaps tools; print each answer as a JSON line")
                          ->type_name("FILE")
                          ->transform(home_expanded);
  CLI::Option* chat = command.add_flag("--chat", o.chat, "The prompt is a user's turn; print the answer");
  command.add_option("--system", o.system, "With --chat: the system prompt")->needs(chat)->excludes(file);
  command.add_option("--max-new-tokens", o.max_new_tokens, "Stop after so many (default 100)")
      ->check(CLI::Range(1, 1 << 24));
  command
      .add_option("--temperature", o.temperature,
                  "0 takes the likeliest token (default 0, but 1 with --top-k or --top-p)")
      ->check(CLI::Range(0.0, 1000.0));
  command.add_option("--top-k", o.top_k, "Draw from so many of the likeliest tokens")->check(CLI::Range(1, 1 << 24));
  command.add_option("--top-p", o.top_p, "Draw from the likeliest tokens that have this probability together")
      ->check(CLI::Range(0.0, 1.0));
  command.add_option("--seed", o.seed, "Of the draws above temperature 0 (default 42)");
  add_saved_model_options(command, o.saved);
}

void add_options(CLI::App& command, TokenizeOptions& o) {
  command.add_option("--tokenizer", o.tokenizer, "A folder with tokenizer.json, a hub name, or bytes")
      ->required()
      ->type_name("DIR")
      ->transform(home_expanded);
  command.add_option("--output", o.output, "The shard to write, or with the ending .jsonl the rows")
      ->required()
      ->type_name("FILE")
      ->transform(home_expanded);
  command.add_option("--chat-template", o.chat_template, "chatml, llama3 or a Jinja file (default: the tokenizer's)")
      ->transform(home_expanded);
  std::vector<std::string> formats(row_format_names.begin(), row_format_names.end());
  formats.emplace_back(plain_text_name);
  command.add_option("--format", o.format, "The format of the rows (default: that of each file's first)")
      ->check(CLI::IsMember(formats));
  command.add_option("--ignore-field", o.ignore_fields, "Pass over a field that would change the loss")
      ->type_name("NAME")
      ->allow_extra_args(false);
  const auto add_columns = [&o](const std::vector<std::string>& pairs) {
    for (const std::string& pair : pairs) {
      const std::string ours = pair.substr(0, pair.find('='));
      if (ours.size() + 1 >= pair.size() || std::ranges::count(column_names, ours) == 0)
        throw CLI::ValidationError(fmt::format("--column is {}, but it must be such as prompt=question.", shown(pair)));
      o.columns[ours] = pair.substr(ours.size() + 1);
    }
  };
  command.add_option_function<std::vector<std::string>>("--column", add_columns, "The file's name for a field")
      ->type_name("OURS=THEIRS")
      ->allow_extra_args(false);
  const auto add_roles = [&o](const std::vector<std::string>& pairs) {
    for (const std::string& pair : pairs) {
      const size_t equals = pair.find('=');
      if (equals == std::string::npos || equals + 1 == pair.size())
        throw CLI::ValidationError(fmt::format("--role is {}, but it must be such as bot=assistant.", shown(pair)));
      o.roles[pair.substr(0, equals)] = pair.substr(equals + 1);
    }
  };
  command
      .add_option_function<std::vector<std::string>>("--role", add_roles, "What a role of the file's own stands for")
      ->type_name("THEIRS=OURS")
      ->allow_extra_args(false);
  command.add_option("inputs", o.inputs, "Text, JSON rows, tables, or folders from save_to_disk")
      ->required()
      ->type_name("FILE")
      ->transform(home_expanded);
}

void add_options(CLI::App& command, ExportOptions& o) {
  command.add_option("checkpoint", o.source, "Such as runs/tune/checkpoint-500, or an adapter's folder")
      ->transform(home_expanded)
      ->required();
  command.add_option("dir", o.output, "The folder to make")->transform(home_expanded)->required();
  command.add_flag("--merge", o.merge, "Write the base model with the LoRA adapter added in");
  command.add_option("--dtype", o.type, "Of the weights (default: that of final/, or of the base)")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
  add_saved_model_options(command, o.saved);
  command.add_flag("--trust-remote-code", o.saved.trusts_remote_code,
                   "Allow the Python code in the model's folder to run");
}

void add_options(CLI::App& command, CalibrateOptions& o) {
  add_assignments(command, o.assignments);
  command.add_option("--output", o.output, "The hardware file to write")
      ->required()
      ->type_name("FILE")
      ->transform(home_expanded);
  command.add_option("--nvme-path", o.nvme_path, "Measure the disk of this folder too")
      ->type_name("DIR")
      ->transform(home_expanded);
}

void add_options(CLI::App& command, ReportOptions& o) {
  command.add_option("runs", o.runs, "The output_dir of each run, or a folder of them")
      ->required()
      ->type_name("DIR")
      ->transform(home_expanded);
  command.add_option("--output", o.output, "Also write the charts to this HTML page")
      ->type_name("FILE")
      ->transform(home_expanded);
}

void add_options(CLI::App& command, CacheOptions& o) {
  command.add_flag("--clear", o.clears, "Remove all that no run is using");
  command.add_option("--dir", o.folder, "The cache, if a config has moved it with data.cache_dir")
      ->type_name("DIR")
      ->transform(home_expanded);
}

}  // namespace shardwise
