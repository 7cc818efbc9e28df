#include "sharding/thread_ranks.h"

#include <condition_variable>
#include <cstring>
#include <mutex>
#include <numeric>
#include <thread>

#include "runtime/error.h"

namespace shardwise {
namespace {

class Meeting {
 public:
  explicit Meeting(int ranks) : tensors(ranks), texts(ranks) {}

  void meet() {
    std::unique_lock lock(mutex_);
    const int64_t round = round_;
    if (++arrived_ == tensors.size()) {
      arrived_ = 0;
      ++round_;
      changed_.notify_all();
    }
    changed_.wait(lock, [&] { return round_ != round || failure; });
    if (round_ == round) throw std::runtime_error("another rank failed");
  }

  void fail() {
    const std::lock_guard lock(mutex_);
    if (!failure) failure = std::current_exception();
    changed_.notify_all();
  }

  std::vector<Tensor> tensors;
  std::vector<std::string> texts;
  std::exception_ptr failure;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  size_t arrived_ = 0;
  int64_t round_ = 0;
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(Meeting& meeting, int rank) : meeting_(meeting), rank_(rank) {}

  int rank() const override { return rank_; }
  int ranks() const override { return static_cast<int>(meeting_.tensors.size()); }
  std::vector<int> local_ranks() const override { return {rank_}; }

  void all_gather(const Tensor& whole, const Tensor& part) override {
    const Tensor parts = whole.reshaped(ranks(), part.elements());
    if (parts.row(rank_) != part.data) std::memcpy(parts.row(rank_), part.data, part.bytes());
    all_to_all(parts, {part.data, part.type, ranks(), part.elements(), 0});
  }

  void all_to_all(const Tensor& incoming, const Tensor& outgoing) override {
    const int64_t bytes = incoming.columns * size_of(incoming.type);
    meeting_.tensors[rank_] = outgoing;
    meeting_.meet();
    for (int other = 0; other < ranks(); ++other) {
      const Tensor theirs = meeting_.tensors[other].row_range(rank_, 1);
      expect(theirs.bytes() == bytes, "the ranks' collectives differ");
      if (other != rank_) std::memcpy(incoming.row(other), theirs.data, bytes);
    }
    meeting_.meet();
    count_collective((ranks() - 1) * bytes);
  }

  std::vector<std::string> all_gather_text(const std::string& text) override {
    meeting_.texts[rank_] = text;
    meeting_.meet();
    std::vector<std::string> all = meeting_.texts;
    meeting_.meet();
    return all;
  }

  [[noreturn]] void abort(int /*status*/) override { throw std::logic_error("a rank aborted"); }

 private:
  Meeting& meeting_;
  int rank_;
};

}  // namespace

void on_ranks(int ranks, const std::function<void(Communicator&)>& work) {
  Meeting meeting(ranks);
  std::vector<std::thread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::thread([&, rank] {
      ThreadCommunicator communicator(meeting, rank);
      try {
        work(communicator);
      } catch (...) {
        meeting.fail();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  if (meeting.failure) std::rethrow_exception(meeting.failure);
}

}  // namespace shardwise
