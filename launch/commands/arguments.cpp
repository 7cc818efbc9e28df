#include "launch/commands/arguments.h"

#include <CLI/CLI.hpp>
#include <cmath>
#include <set>
#include <sstream>

#include "data/rows/columns.h"
#include "launch/commands/commands.h"
#include "launch/commands/key_flags.h"
#include "launch/commands/version.h"
#include "launch/hardware/hardware_file.h"
#include "runtime/cpu/cores.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "runtime/io/value_rules.h"

namespace shardwise {
namespace {

constexpr int most_ranks = 1 << 14;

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

// The program's commands. Each shares its options between the parser, which fills them in, and its Invocation.
class Commands {
 public:
  explicit Commands(const Caller& caller)
      : caller_(caller),
        program_("Sharded data-parallel training. Start several ranks with --ranks, mpirun or srun.",
                 caller.workload != nullptr ? caller.workload->name : "shardwise") {
    program_.set_version_flag("--version", describe_build, "Show the version, the back ends and the libraries");
    program_.require_subcommand(0, 1);
    program_.footer(examples({"train smollm2_finetune --set data.train=chats.jsonl --ranks 2", "train --help"}));
    add_run_commands();
    add_model_commands();
    add_machine_commands();
  }

  std::optional<Invocation> parse(std::vector<std::string> arguments, Console& console) {
    try {
      arguments = with_flags_checked(arguments);
      program_.parse(std::vector(arguments.rbegin(), arguments.rend()));
    } catch (const InputError& error) {
      throw SharedError(error.what(), /*bad_input=*/true);
    } catch (const CLI::Success& done) {
      std::ostringstream text;
      program_.exit(done, text);
      console.line(text.str().substr(0, text.str().find_last_not_of('\n') + 1));
      return std::nullopt;
    } catch (const CLI::ParseError& error) {
      throw SharedError(
          fmt::format("{}\nRun `{} --help` for the commands and their arguments.", error.what(), program_.get_name()),
          true);
    }
    if (program_.get_subcommands().empty())
      throw SharedError(fmt::format("name a command: {}. See --help.", listed(command_names())), /*bad_input=*/true);
    const CLI::App& command = *program_.get_subcommands().front();
    if (takes_configs(command) && command.count("configs") + command.count("--set") == 0)
      throw SharedError("name a config, or give its keys as flags. See --help.", /*bad_input=*/true);
    return invocation_;
  }

 private:
  using Work = std::function<void(Communicator&, Console&)>;

  static bool takes_configs(const CLI::App& command) { return command.get_option_no_throw("configs") != nullptr; }

  std::vector<std::string> command_names() const {
    std::vector<std::string> names;
    for (const CLI::App* command : program_.get_subcommands(nullptr)) names.push_back(command->get_name());
    return names;
  }

  // Gives hints for a mistyped command or flag, which the parser would only call unexpected.
  std::vector<std::string> with_flags_checked(std::vector<std::string> arguments) const {
    if (arguments.empty() || arguments.front().starts_with('-')) return arguments;
    const std::string name = arguments.front();
    if (std::ranges::count(command_names(), name) == 0) {
      const std::string hint = did_you_mean(name, command_names());
      refuse("{} is no command.{}", shown(name),
             hint.empty() ? fmt::format(" Name {}. See --help.", listed(command_names())) : hint);
    }
    if (name == "run") return arguments;  // The script has flags of its own.
    const CLI::App& command = *program_.get_subcommand(name);
    std::vector<const CLI::App*> holders = command.get_subcommands(nullptr);  // its groups of options
    holders.push_back(&command);
    std::vector<std::string> options;
    for (const CLI::App* holder : holders) {
      for (const CLI::Option* option : holder->get_options()) {
        for (const std::string& flag : option->get_lnames()) options.push_back("--" + flag);
      }
    }
    if (takes_configs(command)) arguments = with_keys_as_assignments(arguments, options);
    // A prompt may well start with dashes.
    std::vector<std::string> flags;
    for (size_t at = 1; at < arguments.size(); ++at) {
      if (arguments[at - 1] != "--prompt" && arguments[at - 1] != "--system") flags.push_back(arguments[at]);
    }
    check_flags(flags, options, takes_configs(command));
    return arguments;
  }

  // The examples name shipped configs and models, which a program with its own model has no use for.
  std::string examples(const std::vector<const char*>& lines) const {
    std::string text = "Examples:";
    for (const char* line : lines) text += fmt::format("\n  shardwise {}", line);
    return caller_.workload == nullptr ? text : "";
  }

  static decltype(Invocation::run) to_the_end(const Work& work) {
    return [work](Communicator& communicator, Console& console) {
      work(communicator, console);
      return true;
    };
  }

  CLI::App& add(const char* name, const char* description, const std::vector<const char*>& its_examples,
                const Work& work) {
    CLI::App& command = *program_.add_subcommand(name, description);
    command.footer(examples(its_examples));
    command.callback([this, work] { invocation_.run = to_the_end(work); });
    return command;
  }

  CLI::App& with_ranks(CLI::App& command) {
    command.add_option("--ranks", invocation_.ranks, "Start so many ranks on this host, with mpirun")
        ->check(CLI::Range(1, most_ranks));
    return command;
  }

  // Rank 0 does the work of a command that needs one process, with all the cores of its host's ranks.
  static Work alone(const std::function<void(int cores, Console&)>& work) {
    return [work](Communicator& communicator, Console& console) {
      const int cores = share_cores(communicator).host_cores;
      fail_together(communicator, [&] {
        if (communicator.rank() == 0) work(cores, console);
      });
    };
  }

  void add_run_commands() {
    const auto configs = std::make_shared<Configs>();
    CLI::App& train = add(
        "train", "Train a model, and write it to final/ in output_dir",
        {"train smollm2_finetune --set data.train=chats.jsonl --ranks 2",
         "train recipe.yaml ds_config.json --learning_rate 1e-4", "train run.json --set lora.r=16 --set strategy=auto"},
        {});
    train.callback([this, configs] {
      invocation_.run = std::bind_front(train_command, *configs, caller_);
      invocation_.saves_on_signal = true;
    });
    add_configs(with_ranks(train), *configs);

    add_configs(with_ranks(add("eval", "Write the model's loss on data.eval to eval.json in output_dir",
                               {"eval run.json --set model.from=runs/tune/final --set data.eval=test.jsonl"},
                               [configs, caller = caller_](Communicator& all, Console& console) {
                                 eval_command(*configs, caller, all, console);
                               })),
                *configs);

    if (caller_.workload == nullptr) {
      CLI::App& run = add("run", "Start a Python script that calls shardwise.initialize, on several ranks",
                          {"run --ranks 8 train.py --epochs 3"}, {});
      with_ranks(run)
          .positionals_at_end()
          ->add_option("script", invocation_.script, "The script, and its own arguments")
          ->required();
    }

    const auto plan = std::make_shared<PlanCommandOptions>();
    add_options(add("plan", "Show a run's memory, traffic and time, without data or weights",
                    {"plan run.json --hardware h100 --ranks 8",
                     "plan run.json --hardware t4 --host-memory 32GiB --set strategy=auto",
                     "plan run.json --hardware h100,a100-80gb --ranks 1,8 --tokens 100M --price h100=2.5"},
                    alone([plan, caller = caller_](int cores, Console& console) {
                      plan_command(*plan, caller, cores, console);
                    })),
                *plan);

    const auto bench = std::make_shared<BenchOptions>();
    CLI::App& timing =
        add("bench",
            "Time a config on random tokens, on several numbers of ranks. A --set with several values compares them",
            {"bench run.json --ranks 1,2,4,8", "bench run.json --ranks 2 --set zero_optimization.stage=1,2,3"}, {});
    timing.callback([this, bench] {
      const std::set<int> counts(bench->ranks.begin(), bench->ranks.end());
      bench->ranks.assign(counts.begin(), counts.end());
      if (!counts.empty()) invocation_.ranks = *counts.rbegin();
      invocation_.takes_fewer_ranks = true;
      invocation_.run = to_the_end(std::bind_front(bench_command, *bench, caller_));
    });
    add_options(timing, *bench);
  }

  void add_model_commands() {
    if (caller_.workload == nullptr) {
      const auto generate = std::make_shared<GenerateOptions>();
      add_options(add("generate", "Continue a text with a model, on the CPU",
                      {R"(generate --model runs/tune/final --chat --prompt "What is ZeRO?")"},
                      alone([generate](int cores, Console& /*console*/) { generate_command(*generate, cores); })),
                  *generate);
      const auto tokenize = std::make_shared<TokenizeOptions>();
      add_options(add("tokenize", "Write text as an llm.c shard, or rows as ids and labels",
                      {"tokenize --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --output ids.jsonl chats.jsonl"},
                      alone([tokenize](int cores, Console& console) { tokenize_command(*tokenize, cores, console); })),
                  *tokenize);
    }
    const auto report = std::make_shared<ReportOptions>();
    add_options(add("report", "Compare runs, also while they train",
                    {"report runs/a runs/b", "report runs --output report.html"},
                    alone([report](int cores, Console& console) { report_command(*report, cores, console); })),
                *report);
    const auto exporting = std::make_shared<ExportOptions>();
    add_options(add("export", "Make a folder like final/ of a checkpoint, or merge an adapter",
                    {"export runs/tune/checkpoint-500 step-500", "export --merge runs/tune/final merged"},
                    alone([exporting, caller = caller_](int /*cores*/, Console& console) {
                      export_command(*exporting, caller, console);
                    })),
                *exporting);
  }

  void add_machine_commands() {
    const auto calibrate = std::make_shared<CalibrateOptions>();
    add_options(with_ranks(add(
                    "calibrate", "Measure this machine, for the planner's predictions",
                    {"calibrate --ranks 2 --output machine.json"},
                    [calibrate](Communicator& all, Console& console) { calibrate_command(*calibrate, all, console); })),
                *calibrate);

    const auto assignments = std::make_shared<std::vector<std::string>>();
    add_assignments(
        with_ranks(
            add("selftest", "Check the kernels, the collectives and training on this hardware", {"selftest --ranks 2"},
                [assignments](Communicator& all, Console& console) { selftest_command(*assignments, all, console); })),
        *assignments);

    const auto cache = std::make_shared<CacheOptions>();
    add_options(add("cache", "Show the size of the cache of tokenised files, or empty it", {"cache --clear"},
                    alone([cache](int /*cores*/, Console& console) { cache_command(*cache, console); })),
                *cache);

    const auto markdown = std::make_shared<bool>();
    add("schema", "Print the JSON Schema of a config, for an editor", {"schema > shardwise.schema.json"},
        alone([markdown](int /*cores*/, Console& console) { schema_command(*markdown, console); }))
        .add_flag("--markdown", *markdown, "Print the reference of keys instead");
  }

  Caller caller_;
  CLI::App program_;
  Invocation invocation_;
};

}  // namespace

std::optional<Invocation> parse_arguments(const std::vector<std::string>& arguments, const Caller& caller,
                                          Console& console) {
  return Commands(caller).parse(arguments, console);
}

}  // namespace shardwise
