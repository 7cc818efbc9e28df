#include "launch/commands/command_line.h"

#include <fcntl.h>
#include <unistd.h>

#include "launch/commands/arguments.h"
#include "launch/run/process_setup.h"
#include "launch/run/stop_signals.h"
#include "runtime/error.h"
#include "runtime/io/file.h"
#include "runtime/io/text.h"
#include "runtime/mpi/mpi_communicator.h"

namespace shardwise {
namespace {

constexpr int failure_status = 1;
constexpr int bad_input_status = 2;

int status_of(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? bad_input_status : failure_status;
}

// Whether --ranks asks for more processes than this one. Under a launcher, it must agree with what that has started.
bool must_start_ranks(const Invocation& invocation, const Communicator& communicator) {
  if (invocation.ranks.value_or(communicator.ranks()) == communicator.ranks()) return false;
  if (!started_by_launcher()) return true;
  if (invocation.takes_fewer_ranks && invocation.ranks < communicator.ranks()) return false;
  throw SharedError(fmt::format("--ranks is {}, but mpirun or srun has already started {}. Leave out one of the two.",
                                invocation.ranks.value_or(1), counted(communicator.ranks(), "rank")),
                    /*bad_input=*/true);
}

int run_script(const Invocation& invocation, const RankLaunch& launch, Console& console) {
  const auto reject = [](const std::string& text) { throw SharedError(text, /*bad_input=*/true); };
  if (launch.python.empty())
    reject("`run` needs the Python package. Install it with `pip install '.[torch]'`, and use its shardwise command.");
  if (started_by_launcher()) reject("mpirun or srun has already started the ranks, so give it `python SCRIPT`.");
  if (std::error_code ignored; !exists(Path(invocation.script.front()), ignored))
    reject(fmt::format("{}: there is no such script.", invocation.script.front()));
  RankLaunch ranks{launch.mpirun, {launch.python, "--"}};
  ranks.command.insert(ranks.command.end(), invocation.script.begin(), invocation.script.end());
  return run_under_mpirun(ranks, invocation.ranks.value_or(1), /*can_save=*/false, console);
}

int run(const std::vector<std::string>& arguments, const Caller& caller, Communicator& communicator,
        const RankLaunch& launch) {
  Console console(communicator.rank() == 0);
  try {
    const std::optional<Invocation> invocation = parse_arguments(arguments, caller, console);
    if (!invocation) return 0;
    if (!invocation->script.empty()) return run_script(*invocation, launch, console);
    if (must_start_ranks(*invocation, communicator))
      return run_under_mpirun(launch, invocation->ranks.value_or(1), invocation->saves_on_signal, console);
    if (invocation->run(communicator, console)) return 0;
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

int run_command_line(const std::vector<std::string>& arguments, const Caller& caller,
                     std::unique_ptr<Communicator>& communicator, const RankLaunch& launch) {
  // A file that took the place of a closed standard stream would get the console's output.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
  ignore_output_signals();
  try {
    if (!communicator) communicator = start_ranks();
    return run(arguments, caller, *communicator, launch);
  } catch (const std::exception& error) {
    const std::string task = environment("SLURM_PROCID");
    Console(task.empty() || task == "0").error(error.what());
    return status_of(error);
  }
}

}  // namespace shardwise
