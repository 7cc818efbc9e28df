#include "runtime/cuda/nccl_communicator.h"

#include <nccl.h>

#include <algorithm>
#include <condition_variable>
#include <thread>

#include "runtime/cuda/calls.h"
#include "runtime/cuda/deadline.h"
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
  std::ranges::copy(ranks.all_gather_text(std::string(id.internal, sizeof(id.internal))).front(), id.internal);
  return id;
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
  std::vector<std::string> all_gather_text(const std::string& text) override { return ranks_.all_gather_text(text); }
  [[noreturn]] void abort(int status) override {
    ranks_.abort(status);
    std::_Exit(status);
  }

  void all_gather(const Tensor& whole, const Tensor& part) override {
    call(part.bytes(), [&] {
      check_nccl(ncclAllGather(part.data, whole.data, part.bytes(), ncclUint8, nccl_, connection_.stream), "a gather");
    });
  }

  void all_to_all(const Tensor& incoming, const Tensor& outgoing) override {
    const int64_t bytes = outgoing.columns * size_of(outgoing.type);
    call(bytes, [&] {
      check_nccl(ncclGroupStart(), "an exchange");
      for (int peer = 0; peer < ranks(); ++peer) {
        if (peer == rank()) continue;
        check_nccl(ncclSend(outgoing.row(peer), bytes, ncclUint8, peer, nccl_, connection_.stream), "an exchange");
        check_nccl(ncclRecv(incoming.row(peer), bytes, ncclUint8, peer, nccl_, connection_.stream), "an exchange");
      }
      check_nccl(ncclGroupEnd(), "an exchange");
    });
  }

  // NCCL connects, and allocates its buffers, when an operation is first used.
  void warm_up() {
    constexpr int64_t part_bytes = 256 << 10;
    const DeviceMemory memory = allocate_on_device(2 * part_bytes * ranks());
    const Tensor both = Tensor::dense(memory.get(), DType::byte, 2 * ranks(), part_bytes);
    check(cudaMemsetAsync(both.data, 0, both.bytes(), connection_.stream), "clearing memory");
    all_gather(both.row_range(0, ranks()), both.row_range(rank(), 1));
    all_to_all(both.row_range(ranks(), ranks()), both.row_range(0, ranks()));
    check(cudaStreamSynchronize(connection_.stream), "the first collectives");
    deadline_.set_message(
        fmt::format("a collective has not finished in {:g} s (stall_timeout), so another rank or a link has stalled.",
                    connection_.timeout.count()));
  }

 private:
  template <class Calls>
  void call(int64_t bytes_to_each, const Calls& calls) {
    const std::lock_guard lock(calling_);
    deadline_.restart();
    calls();
    count_collective((ranks() - 1) * bytes_to_each);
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
