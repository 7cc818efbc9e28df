#include "sharding/thread_ranks.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "runtime/error.h"

namespace shardwise {
namespace {

class Mailboxes {
 public:
  void transfer(int rank, const Round& round) {
    std::unique_lock lock(mutex_);
    for (const auto& [peer, bytes] : round.sends) {
      Queue& queue = queues_[{rank, peer}];
      queue.messages.emplace_back(bytes.begin(), bytes.end());
      queue.changed.notify_all();
    }
    for (const PeerBuffer& receive : round.receives) {
      Queue& from = queues_[{receive.peer, rank}];
      auto& queue = from.messages;
      from.changed.wait(lock, [&] { return !queue.empty() || failure; });
      if (queue.empty()) throw std::runtime_error("another rank failed");
      expect(queue.front().size() == receive.bytes.size(), "the ranks' collectives differ");
      std::ranges::copy(queue.front(), receive.bytes.begin());
      queue.pop_front();
    }
  }

  void fail() {
    const std::lock_guard lock(mutex_);
    if (!failure) failure = std::current_exception();
    for (auto& [ranks, queue] : queues_) queue.changed.notify_all();
  }

  bool are_empty() const {
    return std::ranges::all_of(queues_, [](const auto& entry) { return entry.second.messages.empty(); });
  }

  std::exception_ptr failure;

 private:
  struct Queue {
    std::deque<std::vector<std::byte>> messages;
    std::condition_variable changed;
  };

  std::mutex mutex_;
  std::map<std::pair<int, int>, Queue> queues_;  // by sender and receiver
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(Mailboxes& mailboxes, int rank, int ranks, Hosts hosts)
      : mailboxes_(mailboxes), rank_(rank), ranks_(ranks), hosts_(std::move(hosts)) {}

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }
  std::vector<int> local_ranks() const override { return hosts_.beside(rank_, ranks_); }
  Hosts hosts() const override { return hosts_; }
  void transfer(const Round& round) override { mailboxes_.transfer(rank_, round); }
  [[noreturn]] void abort(int /*status*/) override { throw std::logic_error("a rank aborted"); }

 private:
  Mailboxes& mailboxes_;
  int rank_;
  int ranks_;
  Hosts hosts_;
};

}  // namespace

void on_ranks(int ranks, const std::function<void(Communicator&)>& work, const Hosts& hosts) {
  Mailboxes mailboxes;
  std::vector<std::thread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::thread([&, rank] {
      ThreadCommunicator communicator(mailboxes, rank, ranks, hosts);
      try {
        work(communicator);
      } catch (...) {
        mailboxes.fail();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  if (mailboxes.failure) std::rethrow_exception(mailboxes.failure);
  expect(mailboxes.are_empty(), "a message was sent that no rank received");
}

}  // namespace shardwise
