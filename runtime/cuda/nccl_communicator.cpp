#include "runtime/cuda/nccl_communicator.h"

#include <nccl.h>

#include <algorithm>
#include <condition_variable>
#include <map>
#include <thread>

#include "runtime/collectives/collectives.h"
#include "runtime/collectives/tree.h"
#include "runtime/cuda/calls.h"
#include "runtime/cuda/deadline.h"
#include "runtime/cuda/handles.h"
#include "runtime/error.h"

namespace shardwise::cuda {
namespace {

using namespace std::chrono_literals;

void check_nccl(ncclResult_t result, const char* doing) {
  if (result == ncclSuccess) return;
  throw std::runtime_error(fmt::format("{} failed in NCCL: {}. {}\nNCCL_DEBUG=INFO makes NCCL say more.", doing,
                                       ncclGetErrorString(result), ncclGetLastError(nullptr)));
}

ncclUniqueId shared_id(Communicator& ranks) {
  ncclUniqueId id{};
  fail_together(ranks, [&] {
    if (ranks.rank() == 0) check_nccl(ncclGetUniqueId(&id), "starting up");
  });
  std::ranges::copy(broadcast_text(ranks, std::string(id.internal, sizeof(id.internal))), id.internal);
  return id;
}

// Before 2.29.2, NCCL may hang on a group that has several messages for one peer, as a round between unequal hosts has.
// So the k-th message to or from each peer goes into the k-th group, which both sides agree on.
std::vector<Round> with_one_message_a_peer(const Round& round) {
  std::vector<Round> groups;
  for (const auto side : {&Round::sends, &Round::receives}) {
    std::map<int, size_t> earlier;  // by peer
    for (const PeerBuffer& message : round.*side) {
      const size_t group = earlier[message.peer]++;
      if (group == groups.size()) groups.emplace_back();
      (groups[group].*side).push_back(message);
    }
  }
  return groups;
}

// Everything travels as bytes: NCCL adds nothing up, so no order of its own can reach a result.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Communicator& ranks, const Connection& connection)
      : ranks_(ranks),
        connection_(connection),
        deadline_(
            ranks.rank(), connection.timeout,
            fmt::format("NCCL has not connected the ranks in {:g} s (stall_timeout). It may have picked the wrong "
                        "network interface.\nName the right one in NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows what "
                        "NCCL tries.",
                        connection.timeout.count())) {
    check_nccl(ncclCommInitRank(&nccl_, ranks.ranks(), shared_id(ranks), ranks.rank()), "joining the ranks");
    watchdog_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  }
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  ~NcclCommunicator() override {
    watchdog_ = {};
    cudaStreamSynchronize(connection_.stream);  // here, where the deadline still holds
    // After a failure the peers may never come, and even ncclCommAbort can hang. The process is about to end anyway.
    if (std::uncaught_exceptions() == 0) ncclCommDestroy(nccl_);
  }

  int rank() const override { return ranks_.rank(); }
  int ranks() const override { return ranks_.ranks(); }
  std::vector<int> local_ranks() const override { return ranks_.local_ranks(); }
  Hosts hosts() const override { return ranks_.hosts(); }
  void transfer_on_host(const Round& round) override { ranks_.transfer_on_host(round); }
  [[noreturn]] void abort(int status) override {
    ranks_.abort(status);
    std::_Exit(status);
  }

  void all_gather(const Tensor& whole, const Tensor& part) override {
    call([&] {
      check_nccl(ncclAllGather(part.data, whole.data, part.bytes(), ncclUint8, nccl_, connection_.stream), "a gather");
    });
    for (int peer = 0; peer < ranks(); ++peer) {
      if (peer != rank()) count_sent(peer, part.bytes());
    }
    count_collective();
  }

  void transfer(const Round& round) override {
    for (const Round& group : with_one_message_a_peer(round)) {
      call([&] {
        check_nccl(ncclGroupStart(), "an exchange");
        for (const auto& [peer, bytes] : group.sends)
          check_nccl(ncclSend(bytes.data(), bytes.size(), ncclUint8, peer, nccl_, connection_.stream), "an exchange");
        for (const auto& [peer, bytes] : group.receives)
          check_nccl(ncclRecv(bytes.data(), bytes.size(), ncclUint8, peer, nccl_, connection_.stream), "an exchange");
        check_nccl(ncclGroupEnd(), "an exchange");
      });
    }
  }

  // NCCL connects two ranks, and allocates their buffers, when they first exchange. So this goes along the routes
  // that most steps take, and not between all pairs. A job's own follow once its strategy is known.
  void warm_up() {
    const int64_t part_bytes = std::min<int64_t>(256 << 10, round_up((64 << 20) / ranks(), 256));
    const DeviceMemory memory = allocate_on_device(part_bytes * ranks());
    const Tensor parts = Tensor::dense(memory.get(), DType::byte, ranks(), part_bytes);
    check(cudaMemsetAsync(parts.data, 0, parts.bytes(), connection_.stream), "clearing memory");
    if (hosts().count() == 1) all_gather(parts, parts.row_range(rank(), 1));
    for (const Round& round : gather_rounds(Team(hosts().in_order(ranks()), hosts(), rank()), parts)) exchange(round);
    for (const TreeLevel& level : tree_levels(rank(), ranks())) exchange(tree_round(level, parts));
    check(cudaStreamSynchronize(connection_.stream), "the first collectives");
    deadline_.set_message(
        fmt::format("a collective has not finished in {:g} s (stall_timeout), so another rank or a link has stalled.",
                    connection_.timeout.count()));
  }

 private:
  template <class Calls>
  void call(const Calls& calls) {
    const std::lock_guard lock(calling_);
    deadline_.restart();
    calls();
  }

  // Puts the deadline off while no collective is outstanding. A fault of the GPU is the launching thread's to report.
  void watch(const std::stop_token& stop) {
    try {
      cudaSetDevice(connection_.gpu);  // the GPU is open already, so this fails only after such a fault
      std::mutex mutex;
      std::unique_lock lock(mutex);
      std::condition_variable_any timer;
      while (!timer.wait_for(lock, stop, 200ms, [&] { return stop.stop_requested(); })) {
        ncclResult_t state = ncclSuccess;
        check_nccl(ncclCommGetAsyncError(nccl_, &state), "asking for errors");
        check_nccl(state, "a collective");
        const std::unique_lock between_calls(calling_, std::try_to_lock);
        if (between_calls && cudaStreamQuery(connection_.stream) == cudaSuccess) deadline_.restart();
      }
    } catch (const std::exception& error) {
      exit_with_error(rank(), error.what());
    }
  }

  Communicator& ranks_;
  Connection connection_;
  Deadline deadline_;
  ncclComm_t nccl_ = nullptr;
  std::mutex calling_;
  std::jthread watchdog_;
};

}  // namespace

std::unique_ptr<Communicator> make_nccl_communicator(Communicator& ranks, const Connection& connection) {
  auto communicator = std::make_unique<NcclCommunicator>(ranks, connection);
  communicator->warm_up();
  return communicator;
}

}  // namespace shardwise::cuda
