// Direct preference optimisation (DPO). A sample is a pair of rows, and the input "label" has each row's summed
// cross-entropy under the reference model. The head predicts that same sum under its own weights.
#include <algorithm>

#include "models/objectives/logits_head.h"
#include "models/objectives/objectives.h"
#include "models/objectives/row_scores.h"
#include "runtime/error.h"
#include "runtime/sample_reader.h"

namespace shardwise {
namespace {

constexpr auto sft_term = static_cast<size_t>(PreferenceTerm::sft);
// The logits' gradient is found before its weight is known. This stand-in keeps small probabilities within fp16.
constexpr float provisional_weight = 1024;

// Between the TargetList and the RowFacts in the prepared tensors.
struct EntryRows {
  explicit EntryRows(const MicroBatch& batch)
      : offsets(batch.prepared[TargetList::tensors]), rows(batch.prepared[TargetList::tensors + 1]) {}

  Tensor offsets;  // [rows + 1, 1] int32: each row's first entry
  Tensor rows;     // [entries, 1] int32
};

// A target's weight depends on all the targets of its pair. So the head takes as many whole pairs as fit a chunk of
// logits, and only a pair that is larger than a chunk computes its logits twice.
class PreferenceHead final : public LogitsHead {
 public:
  PreferenceHead(Traits traits, const LogitsShape& its_shape, const SampleLoss& loss, bool has_sft)
      : LogitsHead(std::move(traits), its_shape), loss_(loss), has_sft_(has_sft) {}

  std::vector<Tensor> carve_prepared(Carver& memory, const MicroBatchSize& size) const override {
    std::vector<Tensor> all = TargetList::carve(memory, size, /*merges=*/false);
    all.push_back(memory.take(DType::int32, size.rows + 1, 1));
    all.push_back(memory.take(DType::int32, all.front().rows, 1));
    RowFacts::carve(all, memory, size);
    return all;
  }

  void prepare(const MicroBatch& batch) const override {
    TargetList(batch).fill(batch);
    const RowFacts known(batch);
    known.fill(batch);
    const EntryRows entries(batch);
    const std::span<int32_t> offsets = numbers_in(entries.offsets);
    const int32_t* targets = batch.inputs[targets_name].row<int32_t>();
    offsets[0] = 0;
    for (int32_t row = 0; row < known.facts.rows; ++row) {
      const auto count =
          static_cast<int32_t>(std::count_if(targets + batch.row_offsets[row], targets + batch.row_offsets[row + 1],
                                             [](int32_t target) { return target != no_target; }));
      offsets[row + 1] = offsets[row] + count;
      known.facts.row<float>(row)[1] = static_cast<float>(std::max(1, count));
      std::fill_n(entries.rows.row<int32_t>(offsets[row]), count, row);
    }
    std::ranges::fill(numbers_in(entries.rows).subspan(offsets.back()), known.facts.rows - 1);
    for (size_t pair = 0; pair < batch.sample_rows.size(); ++pair) {
      expect(batch.sample_rows[pair] == std::ssize(offsets.first(2 * pair)) &&
                 offsets[2 * pair] == entries_before(batch, pair),
             "a sample of DPO is no pair of rows, or its shape miscounts its masked tokens");
    }
  }

  std::shared_ptr<const Unit> tuned(UnitTuner& tuner) const override {
    const LogitsShape its_shape = tuned_shape(tuner);
    return std::make_shared<PreferenceHead>(tuner.unit, its_shape, loss_, has_sft_);
  }

  void lay_out(Storage& storage) const override { carve_all(storage); }
  void forward(Pass& pass) const override { run(pass); }
  void backward(Pass& pass) const override { run(pass); }

 private:
  struct AllTensors : Tensors {
    RowScores scores;
    Tensor factors;  // [chunk, 1] fp32
  };

  AllTensors carve_all(Storage& storage) const {
    const Tensors t = carve(storage);
    return {t, RowScores(storage, 1), storage.scratch.take(DType::fp32, t.logits.rows, 1)};
  }

  static int64_t entries_before(const MicroBatch& batch, size_t pair) {
    return batch.row_offsets[batch.sample_rows[pair]] - batch.masked_before[pair];
  }

  void run(Pass& pass) const {
    const AllTensors t = carve_all(pass.storage);
    const Tensor in = pick_targets(pass, t);
    normalize(pass, t, in);
    const size_t pairs = pass.batch.sample_rows.size() - 1;
    // The list's padding goes with the last pair.
    const auto start_of = [&](size_t pair) { return pair == pairs ? in.rows : entries_before(pass.batch, pair); };
    for (size_t first = 0, end = 1; first < pairs; first = end++) {
      while (end < pairs && start_of(end + 1) - start_of(first) <= t.logits.rows) ++end;
      run_pairs(pass, t, static_cast<int64_t>(first), static_cast<int64_t>(end - first),
                {start_of(first), start_of(end) - start_of(first)});
    }
    t.scores.report(pass, loss_, sft_term + (has_sft_ ? 1 : 0));
    if (pass.storage.phase == Phase::backward) to_input_gradient(pass, t, in);
  }

  // `entries` are those of the pairs, and may be more than a chunk.
  void run_pairs(Pass& pass, const AllTensors& t, int64_t first, int64_t pairs, Chunk entries) const {
    const bool backward = pass.storage.phase == Phase::backward;
    const bool keeps_logits = backward && entries.count <= t.logits.rows;
    std::vector<Chunk> chunks;
    for (int64_t done = 0; done < entries.count; done += t.logits.rows)
      chunks.push_back({entries.first + done, std::min(t.logits.rows, entries.count - done)});
    Tensor gradient;
    for (const Chunk chunk : chunks)
      gradient = to_losses(pass, t, chunk, keeps_logits ? std::optional(provisional_weight) : std::nullopt);

    const EntryRows lists(pass.batch);
    SampleLoss loss = loss_;
    loss.gradient = pass.loss_weight / provisional_weight;
    loss.sft_gradient = has_sft_ ? pass.terms[sft_term].gradient / provisional_weight : 0;
    const SampleScores scored = t.scores.of(pass.batch, loss, first, pairs);
    pass.kernels.sum_rows(scored.scores, t.losses, {lists.offsets.row_range(2 * first, 2 * pairs + 1)});
    pass.kernels.score_samples(scored, loss);
    if (!backward) return;

    for (const Chunk chunk : chunks) {
      if (!keeps_logits) gradient = to_losses(pass, t, chunk, provisional_weight);
      const Tensor factors = t.factors.row_range(0, chunk.count);
      pass.kernels.embed(factors, t.scores.of(pass.batch, loss).gradient,
                         lists.rows.row_range(chunk.first, chunk.count),
                         /*accumulate=*/false);
      from_logits(pass, t, chunk, gradient, factors);
    }
  }

  SampleLoss loss_;
  bool has_sft_;
};

class Preference final : public Objective {
 public:
  Preference(const LogitsHead& head, const SampleLoss& loss, double sft_weight)
      : traits_(head.traits()), shape_(head.shape()), loss_(loss), sft_weight_(sft_weight) {
    traits_.output_width = 1;
  }

  std::string name() const override { return dpo_task; }
  std::vector<Input> inputs() const override { return {{targets_name}, {label_name, DType::fp32}}; }
  // They have TRL's names, in the order of PreferenceTerm. A sample counts its chosen row's targets.
  std::vector<LossTerm> terms() const override {
    std::vector<LossTerm> all{{"loss", Divisor::samples}};
    for (const char* metric : {"rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins",
                               "logps/chosen", "logps/rejected"})
      all.push_back({metric, Divisor::samples, /*weight=*/0});
    if (sft_weight_ != 0) all.push_back({"sft_loss", Divisor::targets, sft_weight_});
    return all;
  }
  std::shared_ptr<const Unit> make_head(Model& /*model*/) const override {
    return std::make_shared<PreferenceHead>(traits_, shape_, loss_, sft_weight_ != 0);
  }

 private:
  Unit::Traits traits_;
  LogitsShape shape_;
  SampleLoss loss_;
  double sft_weight_;
};

}  // namespace

std::shared_ptr<const Objective> make_preference(const LogitsHead& head, const SampleLoss& loss, double sft_weight) {
  return std::make_shared<Preference>(head, loss, sft_weight);
}

}  // namespace shardwise
