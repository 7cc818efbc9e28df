#include "runtime/communicator.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "runtime/collectives/tree.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

class SingleRankCommunicator final : public Communicator {
 public:
  int rank() const override { return 0; }
  int ranks() const override { return 1; }
  std::vector<int> local_ranks() const override { return {0}; }
  void transfer(const Round& /*round*/) override { expect(false, "a plan for one rank has no collectives"); }
  [[noreturn]] void abort(int status) override { std::_Exit(status); }
};

template <class Combine>
int64_t all_reduce_number(Communicator& communicator, int64_t value, const Combine& combine) {
  return std::stoll(communicator.all_reduce_text(std::to_string(value), [&](const std::vector<std::string>& texts) {
    int64_t result = std::stoll(texts.front());
    for (size_t index = 1; index < texts.size(); ++index) result = combine(result, std::stoll(texts[index]));
    return std::to_string(result);
  }));
}

}  // namespace

void Communicator::count_sent(int peer, int64_t bytes) {
  const Hosts all = hosts();
  bytes_sent_ += bytes;
  if (all.of(peer) != all.of(rank())) bytes_leaving_ += bytes;
}

void Communicator::exchange(const Round& round) {
  if (round.sends.empty() && round.receives.empty()) return;
  transfer(round);
  for (const PeerBuffer& send : round.sends) count_sent(send.peer, std::ssize(send.bytes));
}

void Communicator::all_gather(const Tensor& whole, const Tensor& part) {
  const Tensor parts = whole.reshaped(ranks(), part.elements());
  if (parts.row(rank()) != part.data) std::memcpy(parts.row(rank()), part.data, part.bytes());
  all_to_all(parts, {part.data, part.type, ranks(), part.elements(), /*stride=*/0});
}

void Communicator::all_to_all(const Tensor& incoming, const Tensor& outgoing) {
  Round round;
  // Each rank starts with its own neighbour, so that no rank is everybody's first.
  for (int distance = 1; distance < ranks(); ++distance) {
    const int peer = (rank() + distance) % ranks();
    round.sends.emplace_back(peer, outgoing.row_range(peer, 1));
    round.receives.emplace_back(peer, incoming.row_range(peer, 1));
  }
  exchange(round);
  count_collective();
}

std::string Communicator::all_reduce_text(std::string text, const CombineTexts& combine) {
  if (text_failure_) std::rethrow_exception(text_failure_);
  if (ranks() == 1) return text;
  for (const TreeLevel& level : tree_levels(rank(), ranks())) {
    const auto swap = [&](const auto& bytes_of) {
      try {
        transfer_on_host(tree_round(level, bytes_of));
      } catch (...) {
        text_failure_ = std::current_exception();
        throw;
      }
    };
    lengths_.assign(level.sources.size(), text.size());
    swap([&](int index) { return std::as_writable_bytes(std::span(lengths_).subspan(index, 1)); });
    texts_.clear();
    for (const size_t length : lengths_) texts_.emplace_back(length, '\0');
    texts_[level.own] = text;
    swap([&](int index) { return std::as_writable_bytes(std::span(texts_[index])); });
    text = combine(texts_);
  }
  return text;
}

std::vector<std::string> Communicator::all_gather_text(const std::string& text) {
  const std::string joined = all_reduce_text(
      fmt::format("{}:{}", text.size(), text),
      [](const std::vector<std::string>& texts) { return std::accumulate(texts.begin(), texts.end(), std::string()); });
  std::vector<std::string> all;
  for (size_t next = 0; next < joined.size();) {
    const size_t colon = joined.find(':', next);
    next = colon + 1 + all.emplace_back(joined, colon + 1, std::stoull(joined.substr(next, colon - next))).size();
  }
  return all;
}

std::unique_ptr<Communicator> make_single_rank_communicator() { return std::make_unique<SingleRankCommunicator>(); }

void fail_together(Communicator& communicator, const std::function<void()>& work) {
  constexpr char input_mark = 'i';
  constexpr char shortfall_mark = 's';
  std::string failure;  // a mark for its kind, then the message
  try {
    work();
  } catch (const Shortfall& error) {
    failure = shortfall_mark + std::string(error.what());
  } catch (const SharedShortfall& error) {
    failure = shortfall_mark + std::string(error.what());
  } catch (const InputError& error) {
    failure = input_mark + std::string(error.what());
  } catch (const SharedError& error) {  // from work that a lone communicator does within
    failure = (error.bad_input() ? input_mark : ' ') + std::string(error.what());
  } catch (const std::exception& error) {
    failure = ' ' + std::string(error.what());
  }
  if (!failure.empty() && communicator.rank() > 0) failure += fmt::format(" (found by rank {})", communicator.rank());
  const std::string first = first_text(communicator, failure);
  if (first.starts_with(shortfall_mark)) throw SharedShortfall(first.substr(1));
  if (!first.empty()) throw SharedError(first.substr(1), first.front() == input_mark);
}

std::string first_text(Communicator& communicator, const std::string& text) {
  return communicator.all_reduce_text(text, [](const std::vector<std::string>& texts) {
    const auto first = std::ranges::find_if_not(texts, &std::string::empty);
    return first != texts.end() ? *first : "";
  });
}

std::string broadcast_text(Communicator& communicator, const std::string& text) {
  return first_text(communicator, communicator.rank() == 0 ? text : "");
}

int64_t all_reduce_max(Communicator& communicator, int64_t value) {
  return all_reduce_number(communicator, value, [](int64_t one, int64_t other) { return std::max(one, other); });
}

int64_t all_reduce_sum(Communicator& communicator, int64_t value) {
  return all_reduce_number(communicator, value, std::plus{});
}

}  // namespace shardwise
