#include "launch/commands/arguments.h"

#include <set>
#include <sstream>

#include "launch/commands/key_flags.h"
#include "launch/commands/options.h"
#include "launch/commands/version.h"
#include "runtime/cpu/cores.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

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
      throw SharedError("name the configs, or give their keys as flags. See --help.", /*bad_input=*/true);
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
