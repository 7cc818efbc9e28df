// NCCL over MPI. Every call waits for its peers, as any may, and first compares what each of them has asked for.
// There is no ncclCommAbort, which is unsafe on a blocking communicator, so a call of it fails to link.
#include <mpi.h>
#include <nccl.h>

#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <numeric>
#include <set>
#include <thread>
#include <vector>

#include "emulator/faults.h"
#include "emulator/machine.h"
#include "emulator/memory.h"
#include "emulator/streams.h"
#include "runtime/io/file.h"
#include "runtime/numerics/random.h"

struct ncclComm {  // NOLINT(readability-identifier-naming): nccl.h declares it
  int rank = 0;
  int ranks = 0;
  int gpu = 0;
  MPI_Comm mpi = MPI_COMM_NULL;
  std::set<std::pair<int, int>> routes{};  // that it has connected: a kind, and a peer or a size
  int64_t readings_at_last_route = 0;      // of the free memory
};

namespace shardwise::emulator {
namespace {

struct Message {
  size_t bytes() const {
    if (type == ncclUint8 || type == ncclInt8) return count;
    return count * (type == ncclFloat16 || type == ncclBfloat16 ? 2 : 4);
  }

  enum class Call : uint8_t { none, all_gather, send_and_receive } call = Call::none;
  ncclDataType_t type = ncclUint8;
  size_t count = 0;
};

// One send or receive.
struct Side {
  Message message;
  void* memory = nullptr;
};

// What one call, or one group, has this rank do with one other.
struct Pairing {
  std::vector<Side> sent, received;
};
using Pairings = std::map<int, Pairing>;  // by peer

struct Group {
  int depth = 0;
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  Pairings pairings;
} group;

void await(std::vector<MPI_Request>& requests) {
  for (int done = 0, polls = 0; done == 0; ++polls) {
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
    if (polls > 8) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  requests.clear();
}

// Element r goes to rank r, and is replaced by what that rank sent.
template <class Value>
std::vector<Value> exchanged(ncclComm& communicator, const std::vector<Value>& values) {
  std::vector<Value> theirs(values.size());
  std::vector<MPI_Request> requests(1);
  MPI_Ialltoall(values.data(), sizeof(Value), MPI_BYTE, theirs.data(), sizeof(Value), MPI_BYTE, communicator.mpi,
                requests.data());
  await(requests);
  return theirs;
}

uint64_t signature_of(const std::vector<Side>& sides) {
  uint64_t signature = 0;
  for (const auto& [message, memory] : sides)
    signature = child_key(child_key(signature, message.count), 256 * static_cast<int>(message.call) + message.type);
  return signature;
}

void check_match(ncclComm& communicator, const Pairings& pairings) {
  using Signatures = std::array<uint64_t, 2>;
  std::map<int, std::pair<Signatures, Signatures>> all;  // this rank's and the peer's
  std::vector<MPI_Request> requests;
  for (const auto& [peer, pairing] : pairings) {
    auto& [own, theirs] = all[peer];
    own = {signature_of(pairing.sent), signature_of(pairing.received)};
    MPI_Irecv(theirs.data(), 2, MPI_UINT64_T, peer, 1, communicator.mpi, &requests.emplace_back());
    MPI_Isend(own.data(), 2, MPI_UINT64_T, peer, 1, communicator.mpi, &requests.emplace_back());
  }
  await(requests);
  for (const auto& [peer, both] : all) {
    require(both.first[0] == both.second[1] && both.first[1] == both.second[0],
            "mismatched collectives: ranks {} and {} differ in the call, its type or its count", communicator.rank,
            peer);
  }
}

void check_apart(const Side& received, const Pairings& pairings) {
  const auto* to = static_cast<const std::byte*>(received.memory);
  for (const auto& [peer, pairing] : pairings) {
    for (const Side& sent : pairing.sent) {
      const auto* from = static_cast<const std::byte*>(sent.memory);
      require(to + received.message.bytes() <= from || from + sent.message.bytes() <= to,
              "a collective's two sides overlap, and it is not in place");
    }
  }
}

// NCCL takes memory for each direction to each peer, and for each algorithm of an all-gather, when it first uses that.
enum class Route : uint8_t { to_peer, from_peer, all_gather };
void connect(ncclComm& communicator, Route kind, int number) {
  if (communicator.routes.emplace(static_cast<int>(kind), number).second)
    communicator.readings_at_last_route = free_memory_readings();
}

void carry_out(ncclComm& communicator, cudaStream_t stream, const Pairings& pairings) {
  require(communicator.gpu == current_gpu(), "a communicator is used on another GPU than its own");
  const Operation operation = enqueue(stream, "a collective");
  check_match(communicator, pairings);
  for (const auto& [peer, pairing] : pairings) {
    for (const Side& side : pairing.sent) touch(operation, Use::read, Kind::device, side.memory, side.message.bytes());
    for (const Side& side : pairing.received) {
      touch(operation, Use::write, Kind::device, side.memory, side.message.bytes());
      check_apart(side, pairings);
    }
  }
  const DeviceAccess access;
  std::vector<MPI_Request> requests;
  for (const auto& [peer, pairing] : pairings) {
    for (const auto& [message, memory] : pairing.received)
      MPI_Irecv(memory, static_cast<int>(message.bytes()), MPI_BYTE, peer, 0, communicator.mpi,
                &requests.emplace_back());
    for (const auto& [message, memory] : pairing.sent)
      MPI_Isend(memory, static_cast<int>(message.bytes()), MPI_BYTE, peer, 0, communicator.mpi,
                &requests.emplace_back());
  }
  await(requests);
}

template <class Body>
ncclResult_t nccl_call(const Body& body) {
  return attempt(body) ? ncclSuccess : ncclInvalidUsage;
}

Pairing& grouped(ncclComm_t communicator, cudaStream_t stream, int peer) {
  require(group.depth > 0, "a send or a receive stands outside a group, where ranks can wait for each other forever");
  require(peer >= 0 && peer < communicator->ranks, "there is no rank {}", peer);
  if (group.communicator == nullptr) group = {group.depth, communicator, stream, {}};
  require(group.communicator == communicator && group.stream == stream, "a group has several communicators or streams");
  return group.pairings[peer];
}

// Only those ranks call it.
MPI_Comm first_mpi_ranks(int count) {
  MPI_Group all = MPI_GROUP_NULL;
  MPI_Group first = MPI_GROUP_NULL;
  MPI_Comm_group(MPI_COMM_WORLD, &all);
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  MPI_Group_incl(all, count, ranks.data(), &first);
  MPI_Comm communicator = MPI_COMM_NULL;
  constexpr int tag = 100;  // Open MPI 4 sends under it, so it must not be one of the program's
  MPI_Comm_create_group(MPI_COMM_WORLD, first, tag, &communicator);
  MPI_Group_free(&first);
  MPI_Group_free(&all);
  return communicator;
}

void add_only(std::vector<Side>& sides, const Side& side) {
  require(sides.empty(), "a group has several messages for one peer, on which NCCL before 2.29.2 may hang");
  sides.push_back(side);
}

}  // namespace
}  // namespace shardwise::emulator

using namespace shardwise::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}
const char* ncclGetErrorString(ncclResult_t /*result*/) { return "invalid usage"; }
const char* ncclGetLastError(ncclComm_t /*communicator*/) { return fault_message() != nullptr ? fault_message() : ""; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t /*communicator*/, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  // With a zero byte at its start, as a real one may have.
  fmt::format_to(id->internal + 1, "{}", std::chrono::steady_clock::now().time_since_epoch().count());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* result, int ranks, ncclUniqueId id, int rank) {
  while (has_defect("network")) std::this_thread::sleep_for(std::chrono::seconds(1));
  return nccl_call([&] {
    auto& communicator = *(*result = new ncclComm{.gpu = current_gpu()});
    communicator.mpi = first_mpi_ranks(ranks);
    MPI_Comm_rank(communicator.mpi, &communicator.rank);
    MPI_Comm_size(communicator.mpi, &communicator.ranks);
    require(rank == communicator.rank && ranks == communicator.ranks, "NCCL's ranks are not MPI's");
    for (const ncclUniqueId& other : exchanged(communicator, std::vector(ranks, id))) {
      require(id.internal[1] != 0 && std::memcmp(&id, &other, sizeof(id)) == 0, "the ranks do not have one id");
    }
    cudaDeviceProp properties{};
    cudaGetDeviceProperties(&properties, communicator.gpu);
    // NCCL compares the GPUs of ranks that it takes to be on one host.
    properties.uuid.bytes[0] ^= static_cast<char>(std::hash<std::string>()(shardwise::environment("NCCL_HOSTID")));
    std::set<std::string> gpus;
    for (const cudaUUID_t& uuid : exchanged(communicator, std::vector(ranks, properties.uuid))) {
      require(gpus.emplace(uuid.bytes, sizeof(uuid.bytes)).second, "Duplicate GPU detected");
    }
  });
}
ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  const std::unique_ptr<ncclComm> owned(communicator);
  return nccl_call([&] {
    require(free_memory_readings() == 0 || owned->readings_at_last_route < free_memory_readings(),
            "NCCL connects a route, and takes memory for it, after the free memory was last counted");
  });
}

ncclResult_t ncclAllGather(const void* part, void* whole, size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
  return nccl_call([&] {
    require(group.depth == 0, "an all-gather in a group is not emulated");
    const Message message{Message::Call::all_gather, type, count};
    connect(*communicator, Route::all_gather, message.bytes() > 16 << 10 ? 1 : 0);
    Pairings pairings;
    for (int peer = 0; peer < communicator->ranks; ++peer) {
      void* to = static_cast<std::byte*>(whole) + peer * message.bytes();
      const bool is_in_place = peer == communicator->rank && to == part;
      if (!is_in_place) pairings[peer] = {{{message, const_cast<void*>(part)}}, {{message, to}}};
    }
    carry_out(*communicator, stream, pairings);
  });
}

ncclResult_t ncclGroupStart() {
  return nccl_call([] { ++group.depth; });
}
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return nccl_call([&] {
    add_only(grouped(communicator, stream, peer).sent,
             {{Message::Call::send_and_receive, type, count}, const_cast<void*>(from)});
    connect(*communicator, Route::to_peer, peer);
  });
}
ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return nccl_call([&] {
    add_only(grouped(communicator, stream, peer).received, {{Message::Call::send_and_receive, type, count}, to});
    connect(*communicator, Route::from_peer, peer);
  });
}
ncclResult_t ncclGroupEnd() {
  return nccl_call([] {
    require(group.depth > 0, "a group ends that has not begun");
    if (--group.depth > 0) return;
    const Group ended = std::exchange(group, {});
    if (ended.communicator != nullptr) carry_out(*ended.communicator, ended.stream, ended.pairings);
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
