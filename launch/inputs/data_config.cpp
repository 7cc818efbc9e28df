#include "launch/inputs/data_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "data/files/cache.h"
#include "data/files/glob.h"
#include "data/files/tokenize.h"
#include "data/mixture.h"
#include "data/open.h"
#include "data/own_samples.h"
#include "data/random_tokens.h"
#include "data/subset.h"
#include "launch/inputs/data_sources.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "runtime/numerics/random.h"

namespace shardwise {
namespace {

constexpr int64_t usual_stream_length = 1024;
constexpr int64_t random_training_samples = 1 << 20;
constexpr int64_t random_evaluation_samples = 256;

// One of data.train and data.eval.
struct Side {
  Side(Config& config, const std::string& its_key, bool is_opened)
      : key(its_key), sources(read_sources(config, its_key)), opens(is_opened) {}

  std::vector<Path> all_files() const {
    std::vector<Path> all;
    for (const std::vector<Path>& some : files) all.insert(all.end(), some.begin(), some.end());
    return all;
  }
  bool is_found() const {
    return std::ranges::equal(sources, files, [](const DataSource& source, const std::vector<Path>& found) {
      return source.is_random() || !found.empty();
    });
  }

  std::string key;
  std::vector<DataSource> sources;
  bool opens;
  std::vector<std::vector<Path>> files;  // by source
  Datasets sets;                         // likewise, once they are open
};
using Sides = std::array<Side, 2>;  // for training and for evaluation

std::vector<Path> files_of(const Config& config, const Side& side, const DataSource& source, bool needed) {
  using Names = std::vector<std::string>;
  try {
    return find_files(source.entries,
                      side.key == "data.train" ? Names{"train"} : Names{"validation", "valid", "dev", "eval", "test"});
  } catch (const InputError& error) {
    if (needed) config.reject(side.key, error.what());
    return {};
  }
}

DataOptions options_for(const DataSource& source, DataOptions options) {
  options.columns = source.columns;
  return options;
}

// data.sequence_length, and TRL's max_length.
struct LengthLimit {
  LengthLimit(Config& config, const ModelDescription& model)
      : stated(config.find<int64_t>("data.sequence_length")),
        row_tokens(config.peek<int64_t>("max_length")),
        last_is_only_target(model.objective == Objective::causal_lm) {
    config.note_use("max_length");
    const std::string context = fmt::format("the model's context is {} tokens.", model.context);
    if (stated > model.context) config.reject("data.sequence_length", context);
    if (row_tokens > model.context + (last_is_only_target ? 1 : 0)) config.reject("max_length", context);
    if (stated && row_tokens && stated != row_tokens && stated != of_rows())
      config.reject_both("max_length", "data.sequence_length");
  }

  std::optional<int64_t> of_rows() const { return row_tokens && last_is_only_target ? *row_tokens - 1 : row_tokens; }

  std::optional<int64_t> stated;
  std::optional<int64_t> row_tokens;
  bool last_is_only_target;
};

// A format of rows is refused unless some file has them, and is never passed over in silence.
void check_format_applies(const Config& config, const Sides& sides, const DataOptions& options) {
  if (options.format.value_or(RowFormat::text) == RowFormat::text || options.format == RowFormat::answer) return;
  std::vector<Path> others;
  bool applies = false;
  for (const Side& side : sides) {
    for (const std::vector<Path>& files : side.files) {
      if (files.empty()) continue;
      holds_records(files.front(), options) ? void(applies = true) : others.push_back(files.front());
    }
  }
  if (others.empty()) return;
  if (!applies) config.reject("data.format", fmt::format("{} holds no JSON rows.", others.front().string()));
  options.notes->warn(
      fmt::format("{} holds no JSON rows, so data.format does not apply to it.", others.front().string()));
}

void warn_of_shared_files(const Sides& sides, DataNotes& notes) {
  const std::vector<Path> evaluated = sides[1].all_files();
  if (evaluated.empty()) return;
  std::set<Path> trained;
  for (const Path& path : sides[0].all_files()) trained.insert(weakly_canonical(path));
  const auto shared =
      std::ranges::find_if(evaluated, [&](const Path& path) { return trained.contains(weakly_canonical(path)); });
  if (shared != evaluated.end())
    notes.warn(fmt::format("{} is in both data.train and data.eval, so the evaluation is not of held-out data.",
                           shared->string()));
}

// Holds out data.eval_fraction of each training set, and caps each evaluation set.
void choose_evaluation(Config& config, std::optional<double> fraction, bool has_eval, Datasets& train, Datasets& eval) {
  const int64_t most = has_eval ? config.find<int64_t>("data.max_eval_samples").value_or(INT64_MAX) : INT64_MAX;
  for (std::shared_ptr<const Dataset>& set : eval) {
    if (set->count() > most) set = first_samples(set, most);
  }
  if (!fraction) return;
  for (std::shared_ptr<const Dataset>& set : train) {
    const int64_t count = set->count();
    const int64_t held = std::max<int64_t>(1, std::llround(*fraction * static_cast<double>(count)));
    if (held >= count)
      config.reject("data.eval_fraction", fmt::format("that leaves none of {} to train on.", counted(count, "sample")));
    Split split = hold_out(set, held, most, config.get<uint64_t>("seed"));
    set = std::move(split.rest);
    eval.push_back(std::move(split.held));
  }
}

std::shared_ptr<const Dataset> as_one_set(const Datasets& sets, const std::vector<DataSource>& sources = {}) {
  if (sets.size() < 2) return sets.empty() ? nullptr : sets.front();
  std::vector<double> weights;
  for (const DataSource& source : sources) {
    if (source.weight) weights.push_back(*source.weight);
  }
  return weights.empty() ? std::make_shared<JoinedSet>(sets) : std::make_shared<Mixture>(sets, weights);
}

void name_evaluation_sets(const Side& side, Data& data) {
  for (size_t index = 0; index < side.sources.size() && !side.sources[index].name.empty(); ++index) {
    data.eval_names.push_back(side.sources[index].name);
    if (!side.sets.empty())
      data.eval_ends.push_back((index > 0 ? data.eval_ends.back() : 0) + side.sets[index]->count());
  }
}

struct KindsOfSet {
  bool stream = false;
  bool rows = false;
};

// Finds each source's files. It looks at their first rows only if it `asks_kinds`.
KindsOfSet find_sources(const Config& config, Sides& sides, const DataOptions& options, Command command,
                        bool asks_kinds) {
  KindsOfSet kinds;
  for (Side& side : sides) {
    for (const DataSource& source : side.sources) {
      if (source.is_random()) {
        if (std::error_code ignored; command != Command::bench && exists(Path(random_data_name), ignored))
          config.reject(
              side.key,
              "that stands for random tokens, and a file here has the same name. For the file, write ./random.");
        side.files.emplace_back();
        kinds.stream = true;
        continue;
      }
      const std::vector<Path>& files =
          side.files.emplace_back(files_of(config, side, source, /*needed=*/side.opens && command != Command::plan));
      const Path first = files.empty() ? Path(source.entries.front()) : files.front();
      if (asks_kinds) (holds_rows(first, options_for(source, options)) ? kinds.rows : kinds.stream) = true;
    }
  }
  return kinds;
}

std::shared_ptr<const Dataset> random_set(Config& config, const DataOptions& options, size_t source) {
  const uint64_t key = child_key(root_key(config.get<uint64_t>("seed"), Draw::tokens), options.for_training ? 0 : 1);
  return std::make_shared<RandomTokens>(
      RandomTokens::Options{.count = options.for_training ? random_training_samples : random_evaluation_samples,
                            .length = options.sequence_length,
                            .vocabulary = options.vocabulary,
                            .key = child_key(key, source),
                            .has_answer = options.format == RowFormat::answer});
}

// Returns their longest sample.
int64_t open_sources(Config& config, Sides& sides, DataOptions options) {
  int64_t longest = 0;
  for (Side& side : sides) {
    options.for_training = &side == sides.data();
    for (size_t index = 0; side.opens && side.is_found() && index < side.sources.size(); ++index) {
      const DataSource& source = side.sources[index];
      side.sets.push_back(source.is_random() ? random_set(config, options, index)
                                             : open_dataset(side.files[index], options_for(source, options)));
      longest = std::max(longest, side.sets.back()->longest_sample());
    }
  }
  return longest;
}

void finish_text_tools(TextTools& text, const Config& config, const Data& data, Command command) {
  const bool shows_sample = data.shown_set() != nullptr && data.shown_set()->is_worth_showing();
  const bool will_write = command == Command::train;
  if (shows_sample || (will_write && config.peek<std::string>("data.tokenizer"))) text.load_tokenizer_if_possible();
  text.finish_reading(will_write);
}

// Checks that the command has the set that it needs.
void check_sources(const Config& config, const Sides& sides, bool holds_out, Command command) {
  if (holds_out && !sides[1].sources.empty()) config.reject("data.eval_fraction", "data.eval is set too. Keep one.");
  const Side& required = sides[sides[0].opens ? 0 : 1];
  if (command != Command::plan && required.sources.empty())
    config.reject(required.key, "it must name the files to read.");
}

}  // namespace

int64_t Data::longest_sample() const {
  const int64_t longest = std::max(train ? train->longest_sample() : 0, eval ? eval->longest_sample() : 0);
  return is_open && longest > 0 ? longest : sequence_length;
}

Data open_files(Config& config, const DataRequest& request, std::optional<RowFormat> format) {
  const ModelDescription& model = request.model;
  const Command command = request.command;
  Data data{.shuffle = config.get<bool>("data.shuffle")};
  auto text = std::make_unique<TextTools>(config, model);
  const Path cache = config.find<std::string>("data.cache_dir").value_or("");
  TextFiles texts;
  DataOptions options{.vocabulary = model.vocabulary,
                      .format = format,
                      .ignore_fields = texts_at(config, "data.ignore_fields"),
                      .tokenizer = [&]() -> const Tokenizer& { return text->tokenizer(config); },
                      .chat = [&]() -> const ChatTemplate& {
                        return text->chat(config, request.earlier, cache.empty() ? default_cache() : cache);
                      },
                      .cache = cache,
                      .threads = request.threads,
                      .on_progress = request.on_progress,
                      .token_types = model.token_types,
                      .texts = &texts,
                      .notes = &data.notes};
  const auto fraction = config.find<double>("data.eval_fraction");
  const LengthLimit limit(config, model);
  const bool plans = command == Command::plan;
  Sides sides{Side(config, "data.train", command != Command::eval || fraction), Side(config, "data.eval", true)};
  check_sources(config, sides, fraction.has_value(), command);
  data.has_eval = fraction || !sides[1].sources.empty();
  const KindsOfSet kinds =
      find_sources(config, sides, options, command, !limit.stated || (plans && request.needs_lengths));
  check_format_applies(config, sides, options);
  if (command != Command::eval) warn_of_shared_files(sides, data.notes);

  // A stream takes the sequence length that it is given. Rows are cut there, and may all be shorter.
  const bool rows_decide = !limit.stated && kinds.rows && !kinds.stream;
  const int64_t of_streams = std::min(model.context, limit.row_tokens.value_or(usual_stream_length));
  options.sequence_length = limit.stated.value_or(
      kinds.rows ? limit.of_rows().value_or(rows_decide ? model.context : of_streams) : of_streams);
  const int64_t longest =
      !plans || rows_decide || (kinds.rows && request.needs_lengths) ? open_sources(config, sides, options) : 0;
  data.sequence_length = rows_decide && longest > 0 ? longest : options.sequence_length;
  config.resolve("data.sequence_length", data.sequence_length);
  data.is_open = std::ranges::all_of(
      sides, [](const Side& side) { return !side.opens || side.sets.size() == side.sources.size(); });

  choose_evaluation(config, fraction, data.has_eval, sides[0].sets, sides[1].sets);
  if (command != Command::eval) data.train = as_one_set(sides[0].sets, sides[0].sources);
  data.eval = as_one_set(sides[1].sets);
  name_evaluation_sets(sides[1], data);
  finish_text_tools(*text, config, data, command);
  data.text = std::move(text);
  return data;
}

Data open_own_samples(Config& config, const Workload& workload, Command command) {
  const auto fraction = config.find<double>("data.eval_fraction");
  const auto stated_length = config.find<int64_t>("data.sequence_length");
  if (fraction && workload.eval != nullptr)
    config.reject("data.eval_fraction", "the program has samples to evaluate on.");
  const bool needs_train =
      command == Command::train || command == Command::bench || (command == Command::eval && fraction);
  if (needs_train && workload.train == nullptr) refuse("{} has no samples to train on.", workload.name);
  Data data{.has_eval = fraction || workload.eval != nullptr, .shuffle = config.get<bool>("data.shuffle")};
  if (command == Command::eval && !data.has_eval) refuse("{} has no samples to evaluate on.", workload.name);

  data.sequence_length = stated_length.value_or(0);
  Datasets train;
  Datasets eval;
  for (const auto& [samples, sets] : {std::pair{workload.train, &train}, {workload.eval, &eval}}) {
    if (samples == nullptr) continue;
    sets->push_back(as_dataset(*samples, workload.model.inputs, stated_length));
    data.sequence_length = std::max(data.sequence_length, sets->back()->longest_sample());
  }
  if (data.sequence_length == 0) config.reject("data.sequence_length", "a plan without samples needs it.");
  config.resolve("data.sequence_length", data.sequence_length);
  choose_evaluation(config, fraction, data.has_eval, train, eval);
  if (command != Command::eval) data.train = as_one_set(train);
  data.eval = as_one_set(eval);
  return data;
}

}  // namespace shardwise
