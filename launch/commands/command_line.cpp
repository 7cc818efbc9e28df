#include "launch/commands/command_line.h"

#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <set>
#include <sstream>

#include "data/rows/columns.h"
#include "launch/commands/commands.h"
#include "launch/commands/mpirun.h"
#include "launch/commands/version.h"
#include "launch/config/shipped.h"
#include "launch/hardware/hardware_file.h"
#include "launch/run/stop_signals.h"
#include "runtime/cpu/cores.h"
#include "runtime/error.h"
#include "runtime/gpu.h"
#include "runtime/io/text.h"
#include "runtime/io/value_rules.h"
#include "runtime/mpi/mpi_communicator.h"

namespace shardwise {
namespace {

constexpr int failure_status = 1;
constexpr int bad_input_status = 2;
constexpr int most_ranks = 1 << 14;

void add_saved_model_options(CLI::App& command, SavedModelRequest& request) {
  command.add_option("--base", request.base, "The base of an adapter or a checkpoint, if it is not where that says")
      ->type_name("DIR");
  command.add_option("--quantization", request.quantization, "Of the base (default: as it was trained)")
      ->check(CLI::IsMember({"none", "nf4"}));
  command.add_flag("--allow-other-base", request.allows_other_base,
                   "Apply an adapter to other weights than it was trained on");
  command
      .add_option("--ignore-weights", request.ignore_weights,
                  "Pass over tensors in the folder that the model has no use for")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
}

void add_export_command(CLI::App& program, Request& request) {
  CLI::App* command =
      program.add_subcommand("export", "Make a folder like final/ of a checkpoint, or merge an adapter");
  command->callback([&request] { request.command = Command::export_model; });
  command
      ->add_option("checkpoint", request.exporting.source, "Such as runs/tune/checkpoint-500, or an adapter's folder")
      ->required();
  command->add_option("dir", request.output, "The folder to make")->required();
  command->add_flag("--merge", request.exporting.merge, "Write the base model with the LoRA adapter added in");
  command->add_option("--dtype", request.exporting.type, "Of the weights (default: that of final/, or of the base)")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
  add_saved_model_options(*command, request.saved_model);
}

void add_hardware_option(CLI::App& command, Request& request, const char* purpose) {
  command
      .add_option("--hardware", request.hardware,
                  fmt::format("A hardware file, or {}: {}", listed(built_in_hardware()), purpose))
      ->type_name("FILE");
}

void add_bench_options(CLI::App& command, BenchRequest& request) {
  command
      .add_option("--ranks", request.ranks,
                  "The numbers of ranks to compare, such as 1,2,4,8 (default: 1, or all that mpirun has started)")
      ->check(CLI::Range(1, most_ranks))
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--steps", request.steps, "The steps to time in each case (default 10)")
      ->check(CLI::Range(1, 1 << 20));
  command.add_flag("--json", request.json, "Print JSON");
  command.footer("A --set with several values, such as zero_optimization.stage=1,2,3, compares them.");
}

void add_plan_options(CLI::App& command, PlanRequest& request) {
  command.add_flag("--eval", request.evaluation, "Plan an evaluation instead of training");
  const auto read_host_bytes = [&request](const std::string& text) {
    const ValueRule rule = rules::memory_size();
    const std::optional<Json> bytes = rule.canonical(parse_json_or_text(text, "--host-memory"));
    if (!bytes) throw CLI::ValidationError(fmt::format("--host-memory is {}, but {}", shown(text), rule.demand));
    request.host_bytes = bytes->get<int64_t>();
  };
  command
      .add_option_function<std::string>("--host-memory", read_host_bytes,
                                        "The RAM of a whole host, which its ranks share, such as 64GiB")
      ->type_name("SIZE");
  command.add_option("--trace", request.trace, "Write the predicted step as a Chrome trace")->type_name("FILE");
  command.add_flag("--json", request.json, "Print JSON");
}

void add_text_commands(CLI::App& program, Request& request) {
  CLI::App* generate = program.add_subcommand("generate", "Continue a text with a model, on the CPU");
  generate->callback([&request] { request.command = Command::generate; });
  generate
      ->add_option("--model", request.generate.model, "A model, an adapter or a checkpoint: a folder, or a hub name")
      ->required()
      ->type_name("DIR");
  generate->add_option("--prompt", request.generate.prompt, "The text to continue")->required();
  CLI::Option* chat =
      generate->add_flag("--chat", request.generate.chat, "The prompt is a user's turn; print the answer");
  generate->add_option("--system", request.generate.system, "With --chat: the system prompt")->needs(chat);
  generate->add_option("--max-new-tokens", request.generate.max_new_tokens, "Stop after so many (default 100)")
      ->check(CLI::Range(1, 1 << 24));
  generate
      ->add_option("--temperature", request.generate.temperature,
                   "0 takes the likeliest token (default 0, but 1 with --top-k or --top-p)")
      ->check(CLI::Range(0.0, 1000.0));
  generate->add_option("--top-k", request.generate.top_k, "Draw from so many of the likeliest tokens")
      ->check(CLI::Range(1, 1 << 24));
  generate
      ->add_option("--top-p", request.generate.top_p,
                   "Draw from the likeliest tokens that have this probability together")
      ->check(CLI::Range(0.0, 1.0));
  generate->add_option("--seed", request.generate.seed, "Of the draws above temperature 0 (default 42)");
  add_saved_model_options(*generate, request.saved_model);

  CLI::App* tokenize = program.add_subcommand("tokenize", "Write text as an llm.c shard, or rows as ids and labels");
  tokenize->callback([&request] { request.command = Command::tokenize; });
  tokenize->add_option("--tokenizer", request.tokenize.tokenizer, "A folder with tokenizer.json, a hub name, or bytes")
      ->required()
      ->type_name("DIR");
  tokenize->add_option("--output", request.output, "The shard to write, or with the ending .jsonl the rows")
      ->required()
      ->type_name("FILE");
  tokenize->add_option("--chat-template", request.tokenize.chat_template,
                       "chatml, llama3 or a Jinja file (default: the tokenizer's)");
  std::vector<std::string> formats(row_format_names.begin(), row_format_names.end());
  formats.emplace_back(plain_text_name);
  tokenize
      ->add_option("--format", request.tokenize.format, "The format of the rows (default: that of each file's first)")
      ->check(CLI::IsMember(formats));
  tokenize->add_option("--ignore-field", request.tokenize.ignore_fields, "Pass over a field that would change the loss")
      ->type_name("NAME")
      ->allow_extra_args(false);
  const auto add_columns = [&request](const std::vector<std::string>& pairs) {
    for (const std::string& pair : pairs) {
      const std::string ours = pair.substr(0, pair.find('='));
      if (ours.size() + 1 >= pair.size() || std::ranges::count(column_names, ours) == 0)
        throw CLI::ValidationError(fmt::format("--column is {}, but it must be such as prompt=question.", shown(pair)));
      request.tokenize.columns[ours] = pair.substr(ours.size() + 1);
    }
  };
  tokenize->add_option_function<std::vector<std::string>>("--column", add_columns, "The file's name for a field")
      ->type_name("OURS=THEIRS")
      ->allow_extra_args(false);
  const auto add_roles = [&request](const std::vector<std::string>& pairs) {
    for (const std::string& pair : pairs) {
      const size_t equals = pair.find('=');
      if (equals == std::string::npos || equals + 1 == pair.size())
        throw CLI::ValidationError(fmt::format("--role is {}, but it must be such as bot=assistant.", shown(pair)));
      request.tokenize.roles[pair.substr(0, equals)] = pair.substr(equals + 1);
    }
  };
  tokenize
      ->add_option_function<std::vector<std::string>>("--role", add_roles, "What a role of the file's own stands for")
      ->type_name("THEIRS=OURS")
      ->allow_extra_args(false);
  tokenize->add_option("inputs", request.tokenize.inputs, "Text, JSON rows, tables, or folders from save_to_disk")
      ->required()
      ->type_name("FILE");
}

// A shell leaves the ~ in --output=~/file as it is, and so does a job script that quotes it.
void expand_homes(Request& request) {
  for (std::string* path : {&request.hardware, &request.plan.trace, &request.tokenize.tokenizer,
                            &request.tokenize.chat_template, &request.generate.model, &request.exporting.source,
                            &request.saved_model.base, &request.output, &request.nvme_path, &request.cache.folder})
    *path = with_home_expanded(*path);
  for (std::vector<std::string>* paths : {&request.files, &request.tokenize.inputs})
    std::ranges::transform(*paths, paths->begin(), with_home_expanded);
}

// None after --help or --version.
std::optional<Request> parse_arguments(const std::vector<std::string>& arguments, const Workload* workload,
                                       Console& console) {
  Request request{.workload = workload};
  CLI::App program("Sharded data-parallel training. Start several ranks with --ranks, mpirun or srun.",
                   workload != nullptr ? workload->name : "shardwise");
  program.set_version_flag("--version", describe_build, "Show the version, the back ends and the libraries");
  program.require_subcommand(0, 1);
  const auto add_command = [&](Command command, const char* name, const char* description) {
    CLI::App* parser = program.add_subcommand(name, description);
    if (command != Command::selftest && command != Command::calibrate) {
      parser
          ->add_option("configs", request.files,
                       "JSON configs, or the names of shipped ones; later ones override earlier ones")
          ->required()
          ->type_name("FILE");
    }
    parser->add_option("--set", request.assignments, "Override a key; the value is JSON, or else a string")
        ->type_name("KEY.PATH=VALUE")
        ->allow_extra_args(false);
    if (command != Command::bench) {
      parser
          ->add_option("--ranks", request.ranks,
                       command == Command::plan ? "The ranks to plan for (default 1)"
                                                : "Start so many ranks on this host, with mpirun")
          ->check(CLI::Range(1, most_ranks));
    }
    parser->callback([&request, command] { request.command = command; });
    return parser;
  };
  add_command(Command::train, "train", "Train a model, and write it to final/ in output_dir");
  add_command(Command::eval, "eval", "Write the model's loss on data.eval to eval.json in output_dir");
  CLI::App* plan = add_command(Command::plan, "plan", "Show a run's memory, traffic and time, without data or weights");
  add_hardware_option(*plan, request, "predict the time");
  add_plan_options(*plan, request.plan);
  CLI::App* bench = add_command(Command::bench, "bench", "Time a config on random tokens, on several numbers of ranks");
  add_hardware_option(*bench, request, "for the MFU and the prediction");
  add_bench_options(*bench, request.bench);
  if (workload == nullptr) add_text_commands(program, request);
  add_export_command(program, request);
  CLI::App* calibrate =
      add_command(Command::calibrate, "calibrate", "Measure this machine, for the planner's predictions");
  calibrate->add_option("--output", request.output, "The hardware file to write")->required()->type_name("FILE");
  calibrate->add_option("--nvme-path", request.nvme_path, "Measure the disk of this folder too")->type_name("DIR");
  add_command(Command::selftest, "selftest", "Check the kernels, the collectives and training on this hardware");
  CLI::App* cache = program.add_subcommand("cache", "Show the size of the cache of tokenised files, or empty it");
  cache->callback([&request] { request.command = Command::cache; });
  cache->add_flag("--clear", request.cache.clears, "Remove all that no run is using");
  cache->add_option("--dir", request.cache.folder, "The cache, if a config has moved it with data.cache_dir")
      ->type_name("DIR");
  CLI::App* schema = program.add_subcommand("schema", "Print the JSON Schema of a config, for an editor");
  schema->callback([&request] { request.command = Command::schema; });
  schema->add_flag("--markdown", request.markdown, "Print the reference of keys instead");

  try {
    program.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::Success& done) {
    std::ostringstream text;
    program.exit(done, text);
    console.line(text.str().substr(0, text.str().find_last_not_of('\n') + 1));
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw SharedError(
        fmt::format("{}\nRun `{} --help` for the commands and their arguments.", error.what(), program.get_name()),
        true);
  }
  if (program.get_subcommands().empty()) {
    std::vector<std::string> names;
    for (const CLI::App* command : program.get_subcommands([](CLI::App* /*any*/) { return true; }))
      names.push_back(command->get_name());
    throw SharedError(fmt::format("name a command: {}. See --help.", listed(names)), /*bad_input=*/true);
  }
  expand_homes(request);
  const std::set<int> counts(request.bench.ranks.begin(), request.bench.ranks.end());
  request.bench.ranks.assign(counts.begin(), counts.end());
  if (!counts.empty()) request.ranks = *counts.rbegin();
  return request;
}

int status_of(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? bad_input_status : failure_status;
}

// Rank 0 does the work of a command that needs one process, with all the cores of its host's ranks.
void run_on_rank_0(void (*command)(const Request&, int, Console&), const Request& request, Communicator& communicator,
                   Console& console) {
  const int cores = share_cores(communicator).host_cores;
  fail_together(communicator, [&] {
    if (communicator.rank() == 0) command(request, cores, console);
    // What these two print is their result.
    if (request.command == Command::plan || request.command == Command::schema) console.check_written();
  });
}

Ending run_command(const Request& request, Communicator& communicator, Console& console) {
  const auto alone = [&](auto* command) { run_on_rank_0(command, request, communicator, console); };
  // clang-format off
  switch (request.command) {
    case Command::train:        return train_command(request, communicator, console);
    case Command::eval:         eval_command(request, communicator, console); break;
    case Command::bench:        bench_command(request, communicator, console); break;
    case Command::selftest:     selftest_command(request, communicator, console); break;
    case Command::calibrate:    calibrate_command(request, communicator, console); break;
    case Command::plan:         alone(plan_command); break;
    case Command::tokenize:     alone(tokenize_command); break;
    case Command::generate:     alone(generate_command); break;
    case Command::export_model: alone(export_command); break;
    case Command::cache:        alone(cache_command); break;
    case Command::schema:       alone(schema_command); break;
  }
  // clang-format on
  return Ending::done;
}

// Whether --ranks asks for more processes than this one. Under a launcher, it must agree with what that has started.
bool must_start_ranks(const Request& request, const Communicator& communicator) {
  if (request.command == Command::plan || request.ranks.value_or(communicator.ranks()) == communicator.ranks())
    return false;
  if (!started_by_launcher()) return true;
  if (request.command == Command::bench && request.ranks < communicator.ranks()) return false;
  throw SharedError(fmt::format("--ranks is {}, but mpirun or srun has already started {}. Leave out one of the two.",
                                request.ranks.value_or(1), counted(communicator.ranks(), "rank")),
                    /*bad_input=*/true);
}

int run(const std::vector<std::string>& arguments, const Workload* workload, Communicator& communicator) {
  Console console(communicator.rank() == 0);
  try {
    std::optional<Request> request = parse_arguments(arguments, workload, console);
    if (!request) return 0;
    if (must_start_ranks(*request, communicator))
      return run_under_mpirun(request->ranks.value_or(1), request->command == Command::train, console);
    const bool writes_nothing = request->command == Command::plan || request->command == Command::bench;
    fail_together(communicator, [&] { request->files = with_shipped_configs(request->files, writes_nothing); });
    if (run_command(*request, communicator, console) == Ending::done) return 0;
    communicator.all_gather_text("");  // as below
    return stopped_status;
  } catch (const SharedError& error) {
    console.error(error.what());
    communicator.all_gather_text("");  // mpirun ends all ranks when one exits, so none may before the message is out
    return error.bad_input() ? bad_input_status : failure_status;
  } catch (const std::exception& error) {
    console.status("");
    Console(true).error(communicator.ranks() > 1 ? fmt::format("rank {}: {}", communicator.rank(), error.what())
                                                 : error.what());
    communicator.abort(status_of(error));
  }
  return failure_status;
}

}  // namespace

int run_command_line(const std::vector<std::string>& arguments, const Workload* workload,
                     std::unique_ptr<Communicator>& communicator) {
  // A file that took the place of a closed standard stream would get the console's output.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
  // A closed pager, or a limit on file sizes, must not end a run without a word.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // By default CUDA has eight hardware queues, and streams that share one wait for each other. NCCL's come on top of
  // our eight. This is set before MPI starts its threads.
  if (!communicator) ::setenv(cuda_queues_variable, "32", /*replace=*/0);  // NOLINT(concurrency-mt-unsafe)
  try {
    if (!communicator) communicator = join_ranks();
    return run(arguments, workload, *communicator);
  } catch (const std::exception& error) {
    const std::string task = environment("SLURM_PROCID");
    Console(task.empty() || task == "0").error(error.what());
    return status_of(error);
  }
}

}  // namespace shardwise
