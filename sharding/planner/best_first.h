// A best-first search, for costs that are expensive to know exactly.
#pragma once

#include <functional>
#include <queue>
#include <vector>

namespace shardwise {

// An entry stands for a candidate with a lower bound on its cost, and entries are ordered by that bound. Refining an
// entry may push it again with a tighter bound. So if an entry whose cost is exact comes first, no other can beat it,
// and most candidates are never looked at closely.
template <class Entry>
class BestFirst {
 public:
  void push(const Entry& entry) { queue_.push(entry); }

  // Hands the cheapest entry to `refine`, for as long as `is_worth_it` accepts it.
  void run(const std::function<bool(const Entry&)>& is_worth_it, const std::function<void(const Entry&)>& refine) {
    while (!queue_.empty() && is_worth_it(queue_.top())) {
      const Entry entry = queue_.top();
      queue_.pop();
      refine(entry);
    }
  }

 private:
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue_;
};

}  // namespace shardwise
