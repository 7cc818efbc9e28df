#include "runtime/communicator.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/error.h"

namespace shardwise {
namespace {

class SingleRankCommunicator final : public Communicator {
 public:
  int rank() const override { return 0; }
  int ranks() const override { return 1; }
  std::vector<int> local_ranks() const override { return {0}; }
  void all_gather(const Tensor& /*whole*/, const Tensor& /*part*/) override { unplanned(); }
  void all_to_all(const Tensor& /*incoming*/, const Tensor& /*outgoing*/) override { unplanned(); }
  std::vector<std::string> all_gather_text(const std::string& text) override { return {text}; }
  [[noreturn]] void abort(int status) override { std::_Exit(status); }

 private:
  static void unplanned() { expect(false, "a plan for one rank has no collectives"); }
};

}  // namespace

std::unique_ptr<Communicator> make_single_rank_communicator() { return std::make_unique<SingleRankCommunicator>(); }

void fail_together(Communicator& communicator, const std::function<void()>& work) {
  constexpr char input_mark = 'i';
  std::string failure;  // a mark for its kind, then the message
  try {
    work();
  } catch (const InputError& error) {
    failure = input_mark + std::string(error.what());
  } catch (const SharedError& error) {  // from work that a lone communicator does within
    failure = (error.bad_input() ? input_mark : ' ') + std::string(error.what());
  } catch (const std::exception& error) {
    failure = ' ' + std::string(error.what());
  }
  const std::vector<std::string> failures = communicator.all_gather_text(failure);
  const auto first = std::ranges::find_if_not(failures, &std::string::empty);
  if (first == failures.end()) return;
  std::string message = first->substr(1);
  if (first != failures.begin()) message += fmt::format(" (found by rank {})", first - failures.begin());
  throw SharedError(message, first->front() == input_mark);
}

std::string broadcast_text(Communicator& communicator, const std::string& text) {
  return communicator.all_gather_text(communicator.rank() == 0 ? text : "").front();
}

int64_t all_reduce_max(Communicator& communicator, int64_t value) {
  for (const std::string& text : communicator.all_gather_text(std::to_string(value))) {
    value = std::max<int64_t>(value, std::stoll(text));
  }
  return value;
}

}  // namespace shardwise
