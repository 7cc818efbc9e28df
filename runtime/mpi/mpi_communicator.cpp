#include "runtime/mpi/mpi_communicator.h"

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <thread>

#include "runtime/error.h"
#include "runtime/file.h"

namespace shardwise {
namespace {

using namespace std::chrono_literals;

// MPI's own waits spin, and would take half of a core that computes. This one sleeps while nothing moves.
// Data moves only inside MPI calls, so a call that took long has made progress and is repeated at once.
void wait_politely(std::vector<MPI_Request>& requests) {
  constexpr auto sign_of_progress = 4us;
  constexpr auto longest_nap = 400us;
  constexpr int eager_polls = 16;
  auto nap = 10us;
  for (int idle_polls = 0;;) {
    const auto start = std::chrono::steady_clock::now();
    int done = 0;
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
    if (done != 0) break;
    const bool after_nap = idle_polls > eager_polls;  // a call with cold caches is slow without moving anything
    if (std::chrono::steady_clock::now() - start > sign_of_progress * (after_nap ? 8 : 1)) {
      idle_polls = 0;
      nap = 10us;
    } else if (++idle_polls > eager_polls) {
      std::this_thread::sleep_for(nap);
      nap = std::min(2 * nap, longest_nap);
    }
  }
  requests.clear();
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
    neighbours_.resize(count);
    MPI_Allgather(&rank_, 1, MPI_INT, neighbours_.data(), 1, MPI_INT, host);
    MPI_Comm_free(&host);
  }
  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;
  ~MpiCommunicator() override { MPI_Finalize(); }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }
  std::vector<int> neighbours() const override { return neighbours_; }

  void all_gather(const Tensor& whole, const Tensor& part) override {
    const Tensor parts = whole.reshaped(ranks_, part.elements());
    if (parts.row(rank_) != part.data) std::memcpy(parts.row(rank_), part.data, part.bytes());
    all_to_all(parts, {part.data, part.type, ranks_, part.elements(), /*stride=*/0});
  }

  void all_to_all(const Tensor& incoming, const Tensor& outgoing) override {
    int64_t sent = 0;
    const std::vector<MessagePiece> pieces = message_pieces(outgoing.columns * size_of(outgoing.type));
    // Each rank starts with its own neighbour, so that no rank is everybody's first.
    for (int distance = 1; distance < ranks_; ++distance) {
      const int from = (rank_ + ranks_ - distance) % ranks_;
      const int to = (rank_ + distance) % ranks_;
      for (const auto [offset, bytes] : pieces) {
        MPI_Irecv(incoming.row(from) + offset, bytes, MPI_BYTE, from, 0, MPI_COMM_WORLD, &requests_.emplace_back());
        MPI_Isend(outgoing.row(to) + offset, bytes, MPI_BYTE, to, 0, MPI_COMM_WORLD, &requests_.emplace_back());
        sent += bytes;
      }
    }
    wait_politely(requests_);
    count_collective(sent);
  }

  std::vector<std::string> share(const std::string& text) override {
    const int length = static_cast<int>(text.size());
    std::vector<int> lengths(ranks_);
    MPI_Iallgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, MPI_COMM_WORLD, &requests_.emplace_back());
    wait_politely(requests_);

    std::vector<int> offsets(ranks_);
    std::exclusive_scan(lengths.begin(), lengths.end(), offsets.begin(), 0);
    std::string joined(offsets.back() + lengths.back(), '\0');
    MPI_Iallgatherv(text.data(), length, MPI_CHAR, joined.data(), lengths.data(), offsets.data(), MPI_CHAR,
                    MPI_COMM_WORLD, &requests_.emplace_back());
    wait_politely(requests_);

    std::vector<std::string> texts(ranks_);
    for (int other = 0; other < ranks_; ++other) texts[other] = joined.substr(offsets[other], lengths[other]);
    return texts;
  }

  [[noreturn]] void abort(int status) override {
    MPI_Abort(MPI_COMM_WORLD, status);
    std::_Exit(status);
  }

 private:
  int rank_ = 0;
  int ranks_ = 1;
  std::vector<int> neighbours_;
  std::vector<MPI_Request> requests_;
};

// The variable by which a launcher says that it started several tasks, if any does.
std::string task_count_variable() {
  if (!environment("OMPI_COMM_WORLD_SIZE").empty()) return "";  // mpirun inside a Slurm step has its own count
  for (const char* name : {"SLURM_STEP_NUM_TASKS", "PMI_SIZE"}) {
    if (!environment(name).empty() && environment(name) != "1") return name;
  }
  return "";
}

}  // namespace

std::unique_ptr<Communicator> join_ranks() {
  const bool launched =
      !(environment("OMPI_COMM_WORLD_SIZE") + environment("PMIX_RANK") + environment("PMI_RANK")).empty();
  std::unique_ptr<Communicator> communicator =
      launched ? std::make_unique<MpiCommunicator>() : make_lone_communicator();
  const std::string variable = task_count_variable();
  if (communicator->ranks() == 1 && !variable.empty()) {
    refuse(
        "the launcher started {} tasks ({}), but MPI sees one, so each would train alone.\n"
        "Start them with `srun --mpi=pmix`, or with Open MPI's `mpirun`.",
        environment(variable.c_str()), variable);
  }
  return communicator;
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
