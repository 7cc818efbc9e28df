// The messages between ranks. Every rank makes matching calls in the same order, from one thread at a time.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/collectives/hosts.h"
#include "runtime/tensor.h"

namespace shardwise {

struct Traffic {
  int64_t collectives = 0;
  int64_t bytes_sent = 0;
  int64_t bytes_leaving = 0;  // the part of bytes_sent that went to other hosts

  bool operator==(const Traffic&) const = default;
  Traffic operator-(const Traffic& other) const {
    return {collectives - other.collectives, bytes_sent - other.bytes_sent, bytes_leaving - other.bytes_leaving};
  }
};

// One side of a message.
struct PeerBuffer {
  PeerBuffer(int its_peer, std::span<std::byte> its_bytes) : peer(its_peer), bytes(its_bytes) {}
  PeerBuffer(int its_peer, const Tensor& dense) : PeerBuffer(its_peer, std::span(dense.data, dense.bytes())) {}

  int peer;
  std::span<std::byte> bytes;
};

// Messages that travel at once. Messages between the same two ranks are matched in order.
struct Round {
  std::vector<PeerBuffer> sends{};
  std::vector<PeerBuffer> receives{};
  bool is_idle = false;  // this rank has no work until they arrive, so it may sleep long, and never times out
};

// Combines the texts of consecutive ranks into one. It must be associative.
using CombineTexts = std::function<std::string(const std::vector<std::string>&)>;

class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;
  // The ranks that share this one's memory and cores, itself included.
  virtual std::vector<int> local_ranks() const = 0;
  // By which collectives are routed.
  virtual Hosts hosts() const { return {}; }

  // The calls on tensors are for the comm stream, and count as traffic. runtime/collectives/ builds on exchange().
  void exchange(const Round& round);
  // Among all ranks, in one level. `whole` is every rank's `part` in rank order; a part may already lie in its place.
  virtual void all_gather(const Tensor& whole, const Tensor& part);
  // Row r of `outgoing` goes to rank r, and row r of `incoming` comes from it. A rank's own row is left out.
  void all_to_all(const Tensor& incoming, const Tensor& outgoing);

  // The calls on text are for the launching thread, while no plan runs. They return only after every rank has called
  // them.
  std::string all_reduce_text(std::string text, const CombineTexts& combine);
  // Every rank's text, in rank order.
  std::vector<std::string> all_gather_text(const std::string& text);

  // What a library provides: a round in the device's memory, and one in the host's.
  virtual void transfer(const Round& round) = 0;
  virtual void transfer_on_host(const Round& round) { transfer(round); }

  // From now on, a call that has waited so long throws, and names the ranks that have stalled.
  virtual void set_timeout(std::chrono::duration<double> /*timeout*/) {}

  // Ends every rank, after a failure that the others cannot know of.
  [[noreturn]] virtual void abort(int status) = 0;

  Traffic traffic() const { return {collectives_, bytes_sent_, bytes_leaving_}; }
  // A collective may take several rounds.
  void count_collective() { ++collectives_; }

 protected:
  void count_sent(int peer, int64_t bytes);

 private:
  std::atomic<int64_t> collectives_ = 0;
  std::atomic<int64_t> bytes_sent_ = 0;
  std::atomic<int64_t> bytes_leaving_ = 0;
  // A transfer that has timed out still points to these.
  std::vector<size_t> lengths_;
  std::vector<std::string> texts_;
  std::exception_ptr text_failure_;
};

// One rank, with no library behind it.
std::unique_ptr<Communicator> make_single_rank_communicator();

// Runs `work`, which makes no collective call. If it fails on any rank, all throw the first rank's SharedError.
void fail_together(Communicator& communicator, const std::function<void()>& work);

// The same for work that has a result.
template <class Work>
auto compute_together(Communicator& communicator, const Work& work) {
  std::unique_ptr<decltype(work())> result;
  fail_together(communicator, [&] { result = std::make_unique<decltype(work())>(work()); });
  return std::move(*result);
}

// Returns the text of the first rank that has one.
std::string first_text(Communicator& communicator, const std::string& text);
// Returns rank 0's text.
std::string broadcast_text(Communicator& communicator, const std::string& text);
int64_t all_reduce_max(Communicator& communicator, int64_t value);
int64_t all_reduce_sum(Communicator& communicator, int64_t value);

}  // namespace shardwise
