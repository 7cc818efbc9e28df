#include "e2e/program.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <sstream>

#include "support/back_end.h"
#include "support/catch.h"

namespace shardwise {
namespace {

// Open MPI spends half of a short run on listing the PCI devices, and on shared memory for its ranks' addresses.
// A run on a real GPU needs that list, to find the GPU's NUMA node.
Words quick_start() {
  if (tests_gpu() && !program_is_emulated()) return {};
  return {"HWLOC_PLUGINS_PATH=", "HWLOC_COMPONENTS=-linuxio", "PMIX_MCA_gds=hash"};
}

// With more ranks than GPUs, ranks share them. NCCL allows that if it takes them to be on different hosts, and then
// sends through sockets.
Words sharing_gpus(int ranks) {
  if (!tests_gpu() || ranks <= test_gpus()) return {};
  return {"bash", "-c", R"sh(
    rank=$OMPI_COMM_WORLD_RANK
    IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES-$(seq -s , 0 $((TEST_GPUS - 1)))}"
    CUDA_VISIBLE_DEVICES=${gpus[rank % TEST_GPUS]} NCCL_HOSTID=host$rank NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 exec "$0" "$@"
  )sh"};
}

std::string program() { return built_path("TEST_PROGRAM", PROGRAM); }

}  // namespace

Exit run_process(const Words& command) {
  const Scratch scratch;
  const Path log = scratch / "log";
  Words words = Words{"timeout",
                      "--kill-after=10",
                      "120",
                      "env",
                      "--chdir",
                      fixtures(),
                      "OMPI_ALLOW_RUN_AS_ROOT=1",
                      "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"} +
                quick_start() + (tests_gpu() ? Words{} : Words{"CUDA_VISIBLE_DEVICES="}) + command;
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions{};
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, 1, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, 1, 2);
  pid_t process = 0;
  const int error = posix_spawnp(&process, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  REQUIRE(error == 0);
  int status = 0;
  ::waitpid(process, &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, text_of(log)};
}

Words launcher(int ranks, const Words& mpirun_flags) {
  if (ranks == 0) return {program()};
  // Skipping the search for network adapters, and the wait before ending a failed job, saves a second a run.
  return Words{built_path("TEST_MPIRUN", MPIRUN),
               "--oversubscribe",
               "--mca",
               "pml",
               "ob1",
               "--mca",
               "odls_base_sigkill_timeout",
               "0"} +
         mpirun_flags + Words{"-np", std::to_string(ranks)} + sharing_gpus(ranks) + Words{program()};
}

Words launcher_with_odd_rank(const std::string& prelude, const Words& mpirun_flags, int ranks, int odd) {
  Words command = launcher(ranks, mpirun_flags);
  command.pop_back();
  return command + Words{"sh", "-c",
                         R"(if [ "$OMPI_COMM_WORLD_RANK" = )" + std::to_string(odd) + " ]; then " + prelude +
                             R"(; fi; exec "$0" "$@")",
                         program()};
}

Words launcher_on_hosts(const std::string& hosts) {
  Words command = launcher(static_cast<int>(hosts.size()));
  command.pop_back();
  return command + Words{"bash", "-c",
                         "all=" + hosts + R"(; SHARDWISE_HOST_ID=${all:OMPI_COMM_WORLD_RANK:1} exec "$0" "$@")",
                         program()};
}

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void require_success(const Exit& exit) {
  INFO(exit.output);
  REQUIRE(exit.status == 0);
}

void check_refused(const Exit& exit, std::initializer_list<std::string> parts) {
  INFO(exit.output);
  CHECK(exit.status == 2);
  CHECK(occurrences(exit.output, "error: ") == 1);
  check_mentions(exit.output, parts);
}

ProgramRun::ProgramRun(int ranks, const Words& arguments, const Words& assignments)
    : ProgramRun(launcher(ranks), arguments, assignments) {}

ProgramRun::ProgramRun(const Words& launch, const Words& arguments, const Words& assignments) {
  Words command = launch + arguments + Words{"--set", "output_dir=" + folder.string()};
  for (const std::string& assignment : assignments) command = command + Words{"--set", assignment};
  exit = run_process(command);
}

std::vector<Json> ProgramRun::metrics() const {
  require_success(exit);
  return lines_of(folder / "metrics.jsonl");
}

Json ProgramRun::json(const char* name) const {
  require_success(exit);
  return read_json_object(folder / name);
}

SavedTensors ProgramRun::weights() const {
  require_success(exit);
  return load_tensors(folder / "final");
}

std::vector<Json> lines_of(const Path& path) {
  std::vector<Json> lines;
  std::istringstream text(text_of(path));
  for (std::string line; std::getline(text, line);) lines.push_back(parse_own_json(line));
  return lines;
}

int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

}  // namespace shardwise
