#include "launch/inputs/held_out.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_set>

#include "data/subset.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

using RowHashes = std::unordered_set<uint64_t>;

// Only the evaluation's hashes are held in memory, since the training set may be far larger.
RowHashes rows_in_both(const Datasets& train, const Datasets& eval) {
  RowHashes evaluated;
  RowHashes shared;
  for (const auto& set : eval) set->visit_rows([&](int64_t /*sample*/, uint64_t hash) { evaluated.insert(hash); });
  if (evaluated.empty()) return shared;
  for (const auto& set : train) {
    set->visit_rows([&](int64_t /*sample*/, uint64_t hash) {
      if (evaluated.contains(hash)) shared.insert(hash);
    });
  }
  return shared;
}

// Takes those rows out of the sets, and drops a set that has no others. Returns false for a row within a stream.
bool leave_out(Datasets& sets, const RowHashes& rows, const char* reason, bool may_drop_sets) {
  for (std::shared_ptr<const Dataset>& set : sets) {
    std::vector<int64_t> samples;
    set->visit_rows([&](int64_t sample, uint64_t hash) {
      if (rows.contains(hash)) samples.push_back(sample);
    });
    if (samples.empty()) continue;
    const bool is_all = std::ssize(samples) == set->count();
    if (samples.front() == Dataset::within_stream || (is_all && !may_drop_sets)) return false;
    set = is_all ? nullptr : without_samples(set, std::move(samples), reason);
  }
  std::erase(sets, nullptr);
  return !sets.empty();
}

void hold_out_fraction(const Settings& settings, Datasets& train, Datasets& eval) {
  const DataSettings& data = settings.data;
  double all = 0;
  for (const auto& set : train) all += static_cast<double>(set->count());
  const double fraction = data.eval_fraction.value_or(static_cast<double>(data.eval_samples.value_or(0)) / all);
  for (std::shared_ptr<const Dataset>& set : train) {
    const int64_t count = set->count();
    const int64_t held = std::max<int64_t>(1, std::llround(fraction * static_cast<double>(count)));
    if (held >= count)
      data.holding_key().reject(fmt::format("that leaves none of {} to train on.", counted(count, "sample")));
    Split split = hold_out(set, held, data.max_eval_samples.value_or(INT64_MAX), *settings.seed);
    set = std::move(split.rest);
    eval.push_back(std::move(split.held));
  }
  if (*data.eval_overlap == "keep") return;
  const RowHashes shared = rows_in_both(train, eval);
  const bool drops = *data.eval_overlap == "drop";
  if (drops ? leave_out(train, shared, "for being held out too", /*may_drop_sets=*/false)
            : leave_out(eval, shared, "for having a copy in the training set", /*may_drop_sets=*/true))
    return;
  data.holding_key().reject(
      "the rows repeat so often that none can be held out without a copy of it being trained on.\n"
      R"(Remove the copies, or to evaluate on them regardless set data.eval_overlap to "keep".)");
}

bool are_the_same(const Datasets& train, const Datasets& eval) {
  return std::ranges::equal(train, eval, [](const auto& one, const auto& other) {
    return one->count() == other->count() && one->fingerprint(Coverage::whole) == other->fingerprint(Coverage::whole);
  });
}

void separate_stated_sets(const Settings& settings, Datasets& train, const Datasets& eval, DataNotes& notes) {
  const DataSettings& data = settings.data;
  if (train.empty() || eval.empty() || *data.eval_overlap == "keep") return;
  // A copy of the whole training set is no leak into held-out data, but a way to ask for the training loss.
  const bool chooses_best =
      *settings.evaluation.load_best_model_at_end || settings.saving.strategy.value_or("") == "best";
  const bool is_copy = are_the_same(train, eval);
  if (is_copy && !chooses_best)
    return notes.warn("data.eval is a copy of the whole of data.train, so its loss is that of the training set.");
  const RowHashes shared = rows_in_both(train, eval);
  if (shared.empty() && !is_copy) return;
  Datasets rest = train;
  const bool can_drop = !is_copy && leave_out(rest, shared, "for being in data.eval too", /*may_drop_sets=*/false);
  if (can_drop && *data.eval_overlap == "drop") return void(train = std::move(rest));
  data.eval.reject(fmt::format(
      "{} in data.train too, so the evaluation would not be of held-out data.\nSet data.eval_overlap to {}\"keep\" to "
      "train on them regardless.",
      is_copy ? "all of its samples are"
              : fmt::format("{} of its rows {}", format_count(std::ssize(shared)), shared.size() == 1 ? "is" : "are"),
      can_drop ? R"("drop" to leave them out of the training, or to )" : ""));
}

bool has_target(const Dataset& set) {
  for (int64_t index = 0; index < set.count(); ++index) {
    if (set.shape(index).targets > 0) return true;
  }
  return false;
}

}  // namespace

void check_no_shared_file(const DataSettings& data, const std::vector<Path>& trained,
                          const std::vector<Path>& evaluated) {
  if (evaluated.empty() || *data.eval_overlap == "keep") return;
  std::set<Path> places;
  for (const Path& path : trained) places.insert(weakly_canonical(path));
  for (const Path& path : evaluated) {
    if (!places.contains(weakly_canonical(path))) continue;
    data.eval.reject(
        fmt::format("{} is in data.train too, so the evaluation would not be of held-out data.\n"
                    R"(Take it out of data.train, or to train on it regardless set data.eval_overlap to "keep".)",
                    path.string()));
  }
}

void choose_evaluation(const Settings& settings, Datasets& train, Datasets& eval, DataNotes& notes) {
  const DataSettings& data = settings.data;
  if (data.holds_out()) {
    if (train.empty()) return;
    hold_out_fraction(settings, train, eval);
    if (std::ranges::none_of(eval, [](const auto& set) { return has_target(*set); }))
      data.holding_key().reject(
          "none of the samples that it holds out has a target. Raise it, or data.max_eval_samples.");
    return;
  }
  for (std::shared_ptr<const Dataset>& set : eval) {
    if (set->count() <= data.max_eval_samples.value_or(INT64_MAX)) continue;
    std::shared_ptr<const Dataset> first = first_samples(set, *data.max_eval_samples);
    if (!has_target(*first) && has_target(*set))
      data.max_eval_samples.reject("none of so many first samples of data.eval has a target. Raise it.");
    set = std::move(first);
  }
  separate_stated_sets(settings, train, eval, notes);
}

}  // namespace shardwise
