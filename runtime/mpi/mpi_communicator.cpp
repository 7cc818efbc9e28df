#include "runtime/mpi/mpi_communicator.h"

#include <mpi.h>
#include <xxhash.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <thread>

#include "runtime/error.h"
#include "runtime/io/file.h"
#include "runtime/io/text.h"
#include "runtime/io/waiting_time.h"

namespace shardwise {
namespace {

using namespace std::chrono_literals;
using Seconds = std::chrono::duration<double>;

constexpr int data_tag = 0;
constexpr int roll_call_tag = 1;

// MPI's own waits spin, and would take half of a core that computes. This one sleeps while nothing moves.
// Data moves only inside MPI calls, so a call that took long has made progress and is repeated at once.
// False if `gives_up`, which is told the time waited so far, ends the wait before the requests are done.
bool wait_politely(std::vector<MPI_Request>& requests, const std::function<bool(Seconds)>& gives_up) {
  WaitingTime waited;
  constexpr auto sign_of_progress = 4us;
  constexpr auto longest_nap = 400us;
  constexpr int eager_polls = 16;
  auto nap = 10us;
  for (int idle_polls = 0;;) {
    const auto start = std::chrono::steady_clock::now();
    int done = 0;
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
    if (done != 0) return true;
    if (gives_up(waited.so_far())) return false;
    const bool after_nap = idle_polls > eager_polls;  // a call with cold caches is slow without moving anything
    if (std::chrono::steady_clock::now() - start > sign_of_progress * (after_nap ? 8 : 1)) {
      idle_polls = 0;
      nap = 10us;
    } else if (++idle_polls > eager_polls) {
      std::this_thread::sleep_for(nap);
      nap = std::min(2 * nap, longest_nap);
    }
  }
}

bool roll_call_has_begun() {
  int arrived = 0;
  MPI_Iprobe(MPI_ANY_SOURCE, roll_call_tag, MPI_COMM_WORLD, &arrived, MPI_STATUS_IGNORE);
  return arrived != 0;
}

// Finds the ranks that have stalled. The peers of an unfinished round need not be among them, since they may be waiting
// for a third rank. So a rank that gives up tells all others, and each of them that is waiting gives up in turn.
// Returns the ranks that are not heard from within `limit`.
std::vector<int> absent_from_roll_call(int rank, int ranks, Seconds limit) {
  std::vector<MPI_Request> answers(ranks, MPI_REQUEST_NULL);
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer == rank) continue;
    MPI_Irecv(nullptr, 0, MPI_BYTE, peer, roll_call_tag, MPI_COMM_WORLD, &answers[peer]);
    MPI_Request call = MPI_REQUEST_NULL;
    MPI_Isend(nullptr, 0, MPI_BYTE, peer, roll_call_tag, MPI_COMM_WORLD, &call);
    MPI_Request_free(&call);
  }
  wait_politely(answers, [&](Seconds waited) { return waited > limit; });
  std::vector<int> absent;
  for (int peer = 0; peer < ranks; ++peer) {
    int answered = 0;
    MPI_Test(&answers[peer], &answered, MPI_STATUS_IGNORE);
    if (answered == 0) absent.push_back(peer);
  }
  return absent;
}

// MPI's default error handler ends the job, so no call's status is looked at.
class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator() {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
    if (provided < MPI_THREAD_SERIALIZED) throw std::runtime_error("this MPI library lacks MPI_THREAD_SERIALIZED.");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);

    MPI_Comm host = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host);
    int count = 0;
    MPI_Comm_size(host, &count);
    local_ranks_.resize(count);
    MPI_Allgather(&rank_, 1, MPI_INT, local_ranks_.data(), 1, MPI_INT, host);
    MPI_Comm_free(&host);

    const std::string stated = environment("SHARDWISE_HOST_ID");
    const uint64_t label = stated.empty() ? local_ranks_.front() : XXH64(stated.data(), stated.size(), 0);
    std::vector<uint64_t> labels(ranks_);
    MPI_Allgather(&label, 1, MPI_UINT64_T, labels.data(), 1, MPI_UINT64_T, MPI_COMM_WORLD);
    hosts_ = Hosts(labels);
  }
  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;
  ~MpiCommunicator() override { MPI_Finalize(); }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }
  std::vector<int> local_ranks() const override { return local_ranks_; }
  Hosts hosts() const override { return hosts_; }

  void transfer(const Round& round) override {
    if (!stall_.empty()) throw std::runtime_error(stall_);
    requests_.clear();
    for (const auto& [peer, memory] : round.receives) {
      for (const auto [offset, bytes] : message_pieces(std::ssize(memory))) {
        MPI_Irecv(memory.data() + offset, bytes, MPI_BYTE, peer, data_tag, MPI_COMM_WORLD, &requests_.emplace_back());
      }
    }
    for (const auto& [peer, memory] : round.sends) {
      for (const auto [offset, bytes] : message_pieces(std::ssize(memory))) {
        MPI_Isend(memory.data() + offset, bytes, MPI_BYTE, peer, data_tag, MPI_COMM_WORLD, &requests_.emplace_back());
      }
    }
    // Short waits, which are nearly all, do not pay for the probe.
    const auto stalled = [&](Seconds waited) {
      if (round.is_idle) std::this_thread::sleep_for(20ms);
      return (waited > timeout_ && !round.is_idle) || (waited > 50ms && roll_call_has_begun());
    };
    if (!wait_politely(requests_, stalled)) give_up();
  }

  void set_timeout(Seconds timeout) override { timeout_ = timeout; }

  [[noreturn]] void abort(int status) override {
    MPI_Abort(MPI_COMM_WORLD, status);
    std::_Exit(status);
  }

 private:
  [[noreturn]] void give_up() {
    std::vector<std::string> silent;
    for (const int peer : absent_from_roll_call(rank_, ranks_, std::min<Seconds>(timeout_ / 3, 10s))) {
      if (silent.size() < 8) silent.push_back(fmt::format("rank {}", peer));
    }
    // A stalled rank that wakes up finds all others present, and must not blame them.
    const std::string cause = silent.empty() ? "a rank gave up after" : "no answer from " + listed(silent) + " in";
    stall_ = fmt::format("{} {:g} s (stall_timeout). The same command resumes from the newest checkpoint.", cause,
                         timeout_.count());
    throw std::runtime_error(stall_);
  }

  int rank_ = 0;
  int ranks_ = 1;
  std::vector<int> local_ranks_;
  Hosts hosts_;
  std::vector<MPI_Request> requests_;
  Seconds timeout_ = Seconds::max();
  std::string stall_;
};

// The variable by which a launcher says that it started several tasks, if any does.
std::string task_count_variable() {
  if (!environment("OMPI_COMM_WORLD_SIZE").empty()) return "";  // mpirun inside a Slurm step has its own count
  const auto several = [](const char* name) { return !environment(name).empty() && environment(name) != "1"; };
  for (const char* name : {"SLURM_STEP_NUM_TASKS", "PMI_SIZE"}) {
    if (several(name)) return name;
  }
  // torchrun, accelerate and deepspeed set both. A cluster may set WORLD_SIZE alone, for a whole container.
  return several("WORLD_SIZE") && !environment("LOCAL_RANK").empty() ? "WORLD_SIZE" : "";
}

}  // namespace

bool started_by_launcher() {
  return !(environment("OMPI_COMM_WORLD_SIZE") + environment("PMIX_RANK") + environment("PMI_RANK")).empty();
}

std::unique_ptr<Communicator> join_ranks() {
  std::unique_ptr<Communicator> communicator =
      started_by_launcher() ? std::make_unique<MpiCommunicator>() : make_single_rank_communicator();
  const std::string variable = task_count_variable();
  if (communicator->ranks() == 1 && !variable.empty()) {
    refuse(
        "the launcher started {} tasks ({}), but MPI sees one, so each would train alone.\n"
        "Start them with `srun --mpi=pmix`, or with Open MPI's `mpirun`{}.",
        environment(variable.c_str()), variable, variable == "WORLD_SIZE" ? ", in place of torchrun or deepspeed" : "");
  }
  return communicator;
}

std::string mpi_version() {
  std::string text(MPI_MAX_LIBRARY_VERSION_STRING, '\0');
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return text.substr(0, text.find_first_of(std::string_view(",\n\0", 3)));
}

std::vector<MessagePiece> message_pieces(int64_t bytes) {
  constexpr int64_t longest = 1 << 30;
  std::vector<MessagePiece> pieces;
  for (int64_t offset = 0; offset < bytes; offset += longest) {
    pieces.push_back({offset, static_cast<int>(std::min(longest, bytes - offset))});
  }
  return pieces;
}

}  // namespace shardwise
