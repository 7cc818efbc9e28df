#include "runtime/first_ranks.h"

#include <array>
#include <cstdlib>

#include "runtime/error.h"

namespace shardwise {
namespace {

// The ranks keep their numbers, so their messages can travel as those of the whole job.
class FirstRanks final : public Communicator {
 public:
  FirstRanks(Communicator& all, int count) : all_(all), count_(count) {
    const Hosts hosts = all.hosts();
    std::vector<uint64_t> labels(count);
    for (int rank = 0; rank < count; ++rank) labels[rank] = hosts.of(rank);
    hosts_ = Hosts(labels);
  }

  int rank() const override { return all_.rank(); }
  int ranks() const override { return count_; }
  std::vector<int> local_ranks() const override {
    std::vector<int> local = all_.local_ranks();
    std::erase_if(local, [&](int rank) { return rank >= count_; });
    return local;
  }
  Hosts hosts() const override { return hosts_; }
  void transfer(const Round& round) override { all_.transfer(round); }
  void transfer_on_host(const Round& round) override { all_.transfer_on_host(round); }
  void set_timeout(std::chrono::duration<double> timeout) override { all_.set_timeout(timeout); }
  [[noreturn]] void abort(int status) override {
    all_.abort(status);
    std::_Exit(status);
  }

 private:
  Communicator& all_;
  int count_;
  Hosts hosts_;
};

}  // namespace

void on_first_ranks(Communicator& all, int count, const std::function<void(Communicator&)>& work) {
  expect(count >= 1 && count <= all.ranks(), "the job has fewer ranks than the work asks for");
  std::exception_ptr failure;
  if (all.rank() < count) {
    FirstRanks first(all, count);
    try {
      work(first);
    } catch (const SharedError&) {
      failure = std::current_exception();
    }
  }
  std::array<std::byte, 1> signal{};
  Round wake_up{.is_idle = all.rank() >= count};
  if (wake_up.is_idle) wake_up.receives.emplace_back(0, signal);
  for (int rank = count; all.rank() == 0 && rank < all.ranks(); ++rank) wake_up.sends.emplace_back(rank, signal);
  if (count < all.ranks()) all.transfer_on_host(wake_up);
  fail_together(all, [&] {
    if (failure) std::rethrow_exception(failure);
  });
}

}  // namespace shardwise
