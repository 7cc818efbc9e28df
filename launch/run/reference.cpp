#include "launch/run/reference.h"

#include <fcntl.h>

#include <sys/stat.h>
#include <bit>
#include <cmath>
#include <fstream>
#include <sstream>
#include <unordered_set>

#include "data/files/cache_folder.h"
#include "launch/spec/report.h"
#include "models/tuning/tuned_weights.h"
#include "runtime/io/text.h"
#include "runtime/sample_reader.h"

namespace shardwise {
namespace {

using Scores = std::array<float, 2>;
using ScoreTable = std::unordered_map<uint64_t, Scores>;

uint64_t hash_of_pair(const NamedTensors& inputs, int64_t first_row) {
  std::string bytes = std::to_string(first_row);
  for (const char* name : {"input_ids", "targets"}) bytes.append(inputs[name].row<char>(), inputs[name].bytes());
  return Hash::short_digest(bytes);
}

// A line of the cache has a pair's hash, the bits of its scores, and a checksum, so that a torn line is passed over.
std::string line_of(uint64_t pair, const Scores& scores) {
  const std::string text = fmt::format("{:016x} {:016x}", pair, std::bit_cast<uint64_t>(scores));
  return fmt::format("{} {:08x}\n", text, static_cast<uint32_t>(Hash::short_digest(text)));
}

// Of two lines for one pair, the first counts, so that a run keeps its scores when it resumes.
void read_lines(std::istream& lines, const std::function<void(uint64_t, const Scores&)>& take) {
  for (std::string line; std::getline(lines, line);) {
    uint64_t pair = 0;
    uint64_t bits = 0;
    std::istringstream(line) >> std::hex >> pair >> bits;
    if (line_of(pair, std::bit_cast<Scores>(bits)) == line + "\n") take(pair, std::bit_cast<Scores>(bits));
  }
}

void add_lines(ScoreTable& table, const std::string& text) {
  std::istringstream lines(text);
  read_lines(lines, [&](uint64_t pair, const Scores& scores) { table.emplace(pair, scores); });
}

// A stored adapter belongs to the reference, unless it is what an evaluation is to judge.
bool starts_as_reference(const RunSpec& spec) { return spec.mode == Mode::train && !spec.reference; }

Path scores_file(const RunSpec& spec) {
  const OpenModel& model = spec.model;
  const Strategy& strategy = spec.job->strategy;
  const bool is_fresh = !model.base;
  Json key = {model.description.config,
              model.base_hash,
              is_fresh ? model.base_note(spec.training.settings.seed).seed : 0,
              starts_as_reference(spec) ? spec.digests.adapter : "",
              spec.digests.reference,
              model.tuning.quantized,
              strategy.precision.type,
              strategy.precision.master_type,
              strategy.precision.tf32,
              spec.platform.hardware.describe(),
              model.description.bridged != nullptr,
              SHARDWISE_VERSION};
  if (model.source.adapter || spec.reference) key.push_back(model.tuning.lora.scale());
  if (strategy.reproducible) key.push_back({strategy.tile_tokens, strategy.shares_prefixes, strategy.attention_kernel});
  const std::string stated = spec.settings.data.cache_dir.value_or("");
  return (stated.empty() ? default_cache() : Path(stated)) / (Hash().add(json_text(key)).digest() + ".scores");
}

void load_reference(const RunSpec& spec, Engine& engine, Communicator& communicator) {
  const OpenModel& model = spec.model;
  const uint64_t seed = spec.training.settings.seed;
  const bool is_adapter = spec.reference && is_peft_folder(*spec.reference);
  std::optional<StoredWeights> other;
  StartingWeights weights;
  fail_together(communicator, [&] {
    if (spec.reference && !is_adapter) other.emplace(*spec.reference, model.description);
    TensorSources trained = is_adapter ? open_adapter_weights(*spec.reference, model.tuned) : TensorSources{};
    if (starts_as_reference(spec)) trained = model.trained;
    weights = model.starting_weights(
        seed, spec.platform.threads,
        model.tensors_of_parts(other ? &*other : model.base.get(), trained, seed, spec.platform.threads));
    if (other) weights.packed = nullptr;
  });
  engine.load(weights.values, weights.packed);
  // PyTorch reads from the folder that was opened last.
  if (other && model.description.bridged && model.source.base)
    fail_together(communicator, [&] { other.emplace(*model.source.base, model.description); });
}

struct MissingPair {
  const Samples* set;
  int64_t index;
  uint64_t hash;
};

class MissingPairs final : public Samples {
 public:
  explicit MissingPairs(std::span<const MissingPair> pairs) : pairs_(pairs) {}

  int64_t count() const override { return std::ssize(pairs_); }
  SampleShape shape(int64_t index) const override { return pairs_[index].set->shape(pairs_[index].index); }
  void read(int64_t index, const NamedTensors& inputs) const override {
    pairs_[index].set->read(pairs_[index].index, inputs);
  }

 private:
  std::span<const MissingPair> pairs_;
};

// Each distinct pair once.
std::vector<MissingPair> list_pairs(const std::vector<const Samples*>& sets, const Model& model) {
  std::vector<MissingPair> all;
  std::unordered_set<uint64_t> seen;
  SampleReader reader(model.inputs);
  for (const Samples* set : sets) {
    for (int64_t index = 0; index < set->count(); ++index) {
      const SampleShape shape = set->shape(index);
      const uint64_t hash = hash_of_pair(reader.read(*set, index, shape.tokens), shape.row_lengths.front());
      if (seen.insert(hash).second) all.push_back({set, index, hash});
    }
  }
  return all;
}

std::string cached_lines(const Path& path, const std::vector<MissingPair>& pairs) {
  std::unordered_set<uint64_t> wanted;
  for (const MissingPair& pair : pairs) wanted.insert(pair.hash);
  std::ifstream file(path);
  std::string lines;
  read_lines(file, [&](uint64_t pair, const Scores& scores) {
    if (wanted.erase(pair) > 0) lines += line_of(pair, scores);
  });
  if (file.is_open()) ::utimensat(AT_FDCWD, path.c_str(), nullptr, 0);  // The cache drops what goes unused.
  return lines;
}

// A cache that cannot be written only costs the next run its pass.
void append_lines(const Path& path, const std::string& lines) {
  if (!exists(path) && prepare_cache(path.parent_path())) write_note(path, "");
  std::ofstream(path, std::ios::app) << "\n" + lines;
}

// Returns all ranks' lines.
std::string score_pairs(std::span<const MissingPair> pairs, Engine& engine, Communicator& communicator,
                        const EvaluationProgress& on_progress) {
  const MissingPairs samples(pairs);
  const auto lines = std::make_shared<std::string>();
  engine.predict(samples, on_progress, [=](int64_t index, const Tensor& predictions) {
    const Scores scores{*predictions.row<float>(), *predictions.row<float>(predictions.rows - 1)};
    if (!std::isfinite(scores[0] + scores[1]))
      refuse("the reference model's log-probabilities are not finite. If it overflows in fp16, train in bf16 or fp32.");
    *lines += line_of(pairs[index].hash, scores);
  });
  std::string all;
  for (const std::string& some : communicator.all_gather_text(*lines)) all += some;
  return all;
}

class WithReference final : public Samples {
 public:
  WithReference(const Samples& samples, const ScoreTable& scores) : samples_(samples), scores_(scores) {}

  int64_t count() const override { return samples_.count(); }
  SampleShape shape(int64_t index) const override { return samples_.shape(index); }
  void read(int64_t index, const NamedTensors& inputs) const override {
    samples_.read(index, inputs);
    const int64_t second = shape(index).row_lengths.front();
    const Scores& scores = scores_.at(hash_of_pair(inputs, second));
    *inputs["label"].row<float>() = scores[0];
    *inputs["label"].row<float>(second) = scores[1];
  }

 private:
  const Samples& samples_;
  const ScoreTable& scores_;
};

}  // namespace

ReferenceScores::ReferenceScores(const RunSpec& spec, const std::vector<const Samples*>& sets, Engine& engine,
                                 Communicator& communicator, const Reporter& reporter) {
  const bool has_cache = communicator.rank() == 0;
  const Path path = has_cache ? scores_file(spec) : Path();
  std::vector<MissingPair> missing = compute_together(communicator, [&] { return list_pairs(sets, spec.job->model); });
  const int64_t pairs = std::ssize(missing);
  add_lines(scores_, broadcast_text(communicator, has_cache ? cached_lines(path, missing) : ""));
  std::erase_if(missing, [&](const MissingPair& pair) { return scores_.contains(pair.hash); });
  const int64_t cached = pairs - std::ssize(missing);
  reporter.message(report_row("reference", fmt::format("{} to score, {} found in the cache",
                                                       counted(std::ssize(missing), "pair"), format_count(cached))));
  if (missing.empty()) return;

  load_reference(spec, engine, communicator);
  has_loaded_start_ = starts_as_reference(spec);
  // An interrupted pass loses at most this many.
  const int64_t block = std::max<int64_t>(64, 4 * spec.job->batch_size());
  for (int64_t first = 0; first < std::ssize(missing); first += block) {
    const auto some = std::span(missing).subspan(first, std::min(block, std::ssize(missing) - first));
    const std::string lines = score_pairs(some, engine, communicator, [&](int64_t done, int64_t /*samples*/) {
      reporter.evaluating(cached + first + done, pairs);
    });
    add_lines(scores_, lines);
    if (has_cache) append_lines(path, lines);
  }
  reporter.end_of_work();
}

std::unique_ptr<const Samples> ReferenceScores::added_to(const Samples& samples) const {
  return std::make_unique<WithReference>(samples, scores_);
}

}  // namespace shardwise
