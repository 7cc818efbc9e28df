// The collectives between ranks. Every rank makes the same calls in the same order, from one thread at a time.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/tensor.h"

namespace shardwise {

struct Traffic {
  int64_t collectives = 0;
  int64_t bytes_sent = 0;

  bool operator==(const Traffic&) const = default;
  Traffic operator-(const Traffic& other) const {
    return {collectives - other.collectives, bytes_sent - other.bytes_sent};
  }
};

class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;
  // The ranks that share this one's memory and cores, itself included.
  virtual std::vector<int> local_ranks() const = 0;

  // For the comm stream. `whole` is every rank's `part` in rank order; a part may already lie in its place.
  virtual void all_gather(const Tensor& whole, const Tensor& part) = 0;
  // For the comm stream. Row r of `outgoing` goes to rank r, and row r of `incoming` comes from it.
  // A rank's own row is neither read nor written.
  virtual void all_to_all(const Tensor& incoming, const Tensor& outgoing) = 0;

  // For the launching thread, while no plan runs: every rank's text, in rank order. Not counted as traffic.
  virtual std::vector<std::string> all_gather_text(const std::string& text) = 0;

  // From now on, a call that has waited so long for another rank throws, and names it.
  virtual void set_timeout(std::chrono::duration<double> /*timeout*/) {}

  // Ends every rank, after a failure that the others cannot know of.
  [[noreturn]] virtual void abort(int status) = 0;

  Traffic traffic() const { return {collectives_, bytes_sent_}; }

 protected:
  void count_collective(int64_t bytes_sent) {
    ++collectives_;
    bytes_sent_ += bytes_sent;
  }

 private:
  std::atomic<int64_t> collectives_ = 0;
  std::atomic<int64_t> bytes_sent_ = 0;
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

// Returns rank 0's text.
std::string broadcast_text(Communicator& communicator, const std::string& text);
int64_t all_reduce_max(Communicator& communicator, int64_t value);

}  // namespace shardwise
