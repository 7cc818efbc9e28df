#include "launch/commands/mpirun.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

#include "launch/run/stop_signals.h"
#include "runtime/error.h"
#include "runtime/io/file.h"

namespace shardwise {
namespace {

constexpr int not_found_status = 127;

// A bundle or a conda environment has its own mpirun beside the program.
std::string own_mpirun() {
  const Path sibling = read_symlink(Path("/proc/self/exe")).parent_path() / "mpirun";
  return exists(sibling) ? sibling.string() : "mpirun";
}

std::vector<std::string> own_command() {
  std::vector<std::string> words;
  std::ifstream own("/proc/self/cmdline");
  for (std::string word; std::getline(own, word, '\0');) words.push_back(word);
  words.at(0) = read_symlink(Path("/proc/self/exe"));
  return words;
}

// Ranks are not bound, since each takes its own share of the cores. mpirun would report the status of a saved and
// stopped run, or of bad input, as a crash. Open MPI 4 can be told not to, and for 5 there is pass_on_errors().
std::vector<std::string> mpirun_command(const RankLaunch& launch, int ranks) {
  std::vector<std::string> words{launch.mpirun.empty() ? own_mpirun() : launch.mpirun, "-np", std::to_string(ranks)};
  words.insert(words.end(), {"--bind-to", "none", "--oversubscribe", "--mca", "orte_execute_quiet", "1"});
  if (::geteuid() == 0) words.emplace_back("--allow-run-as-root");
  words.insert(words.end(), {"-x", std::string(supervised_variable) + "=1"});
  for (const std::string& word : launch.command.empty() ? own_command() : launch.command) {
    if (word == ":")
      refuse("mpirun would take the argument : as the start of another program. Write it as ./: instead.");
    words.push_back(word);
  }
  return words;
}

// Copies mpirun's standard error, which has that of the ranks too, to ours. It leaves out Open MPI's boxed note that a
// rank has ended with a status other than 0, and its line for each signal.
void pass_on_errors(int descriptor) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(::fdopen(descriptor, "r"), std::fclose);
  std::string held;
  bool in_box = false;
  for (std::array<char, 4096> line{}; std::fgets(line.data(), line.size(), stream.get()) != nullptr;) {
    in_box ^= std::string_view(line.data()).starts_with("------------------------------");
    held += line.data();
    if (in_box) continue;
    if (held.find("one or more processes exited with non-zero status") == std::string::npos &&
        held.find(": Forwarding signal ") == std::string::npos)
      std::fputs(held.c_str(), stderr);
    held.clear();
  }
  std::fputs(held.c_str(), stderr);
}

// mpirun answers Ctrl-C by killing the ranks a second later. In a process group of its own, the terminal's signals
// do not reach it.
pid_t start(std::vector<std::string> words, const sigset_t& mask, int errors) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const pid_t child = ::fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "mpirun cannot be started");
  if (child > 0) return child;
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  ::dup2(errors, STDERR_FILENO);
  ::pthread_sigmask(SIG_SETMASK, &mask, nullptr);
  ::execvp(arguments.front(), arguments.data());
  ::_exit(not_found_status);
}

// Asks the ranks to save and stop. Returns false if some may not have started yet, and so may have missed that.
bool signal_ranks(pid_t mpirun, int ranks) {
  std::vector<pid_t> started;
  std::error_code gone;
  for (const Path& thread : std::filesystem::directory_iterator(fmt::format("/proc/{}/task", mpirun), gone)) {
    std::ifstream children(thread / "children");
    for (pid_t child = 0; children >> child;) {
      if (equivalent(Path(fmt::format("/proc/{}/exe", child)), "/proc/self/exe", gone)) started.push_back(child);
    }
  }
  const bool has_all = std::ssize(started) == ranks;
  for (const pid_t process : has_all ? started : std::vector{mpirun}) ::kill(process, SIGUSR1);
  return has_all;
}

}  // namespace

int run_under_mpirun(const RankLaunch& launch, int ranks, bool can_save, Console& console) {
  sigset_t awaited;
  sigset_t before;
  sigemptyset(&awaited);
  for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGUSR1, SIGTSTP}) sigaddset(&awaited, number);
  std::signal(SIGCHLD, SIG_DFL);
  ::pthread_sigmask(SIG_BLOCK, &awaited, &before);
  std::array<int, 2> errors{};
  if (::pipe2(errors.data(), O_CLOEXEC) != 0)
    throw std::system_error(errno, std::generic_category(), "mpirun cannot be started");
  const pid_t mpirun = start(mpirun_command(launch, ranks), before, errors[1]);
  ::close(errors[1]);
  std::jthread copier(pass_on_errors, errors[0]);

  int stop_signal = 0;
  int state = 0;
  bool must_repeat = false;
  while (::waitpid(mpirun, &state, WNOHANG) == 0) {
    // mpirun passes a signal only to the ranks that it has started so far, so a request to stop is repeated.
    constexpr timespec interval{.tv_sec = 0, .tv_nsec = 500'000'000};
    const int number = ::sigtimedwait(&awaited, nullptr, must_repeat ? &interval : nullptr);
    if (number < 0 && errno == EAGAIN) must_repeat = !signal_ranks(mpirun, ranks);
    if (number < 0 || number == SIGCHLD) continue;
    if (number == SIGTSTP) {  // Ctrl-Z; mpirun passes both signals on to the ranks
      ::kill(mpirun, SIGTSTP);
      ::raise(SIGSTOP);
      ::kill(mpirun, SIGCONT);
      continue;
    }
    const bool saves = can_save && (stop_signal == 0 || number != SIGINT);
    if (saves && stop_signal == 0)
      console.line("\nStopping after this step, to save. Press Ctrl-C again to quit at once.");
    must_repeat = saves && !signal_ranks(mpirun, ranks);
    if (!saves) ::kill(mpirun, SIGTERM);
    stop_signal = number;
  }
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  copier.join();

  const int status = WIFEXITED(state) ? WEXITSTATUS(state) : 128 + WTERMSIG(state);
  if (status == not_found_status) refuse("--ranks needs Open MPI's mpirun, and there is none on the PATH.");
  if (stop_signal != 0 && status != 0 && status != stopped_status) {
    if (can_save)
      console.line("Ended without saving. The same command resumes from the newest checkpoint, if there is one.");
    return 128 + stop_signal;
  }
  if (status <= 128) return status;
  if (status > 128 + SIGSYS)
    throw std::runtime_error(fmt::format("mpirun could not start the ranks, and ended with status {}.", status));
  throw std::runtime_error(fmt::format("a rank was killed by signal {}.{}", status - 128,
                                       status - 128 == SIGKILL ? " The system does that when memory runs out." : ""));
}

}  // namespace shardwise
