#include "launch/inputs/data_config.h"

#include <algorithm>
#include <array>
#include <map>

#include "data/binned_set.h"
#include "data/files/cache_folder.h"
#include "data/files/tokenize.h"
#include "data/mixture.h"
#include "data/open.h"
#include "data/own_samples.h"
#include "data/random_tokens.h"
#include "data/tokenizer/tokenizer_config.h"
#include "launch/inputs/data_sources.h"
#include "launch/inputs/held_out.h"
#include "launch/inputs/task_config.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "runtime/numerics/random.h"

namespace shardwise {
namespace {

constexpr int64_t usual_stream_length = 1024;
constexpr int64_t random_training_samples = 1 << 20;
constexpr int64_t random_evaluation_samples = 256;

// The training data or the evaluation data.
struct Side {
  Side(const Setting<Json>& its_setting, std::vector<DataSource> its_sources, bool is_opened)
      : setting(its_setting), sources(std::move(its_sources)), opens(is_opened) {}

  // Without those of which only a part is taken.
  std::vector<Path> whole_files() const {
    std::vector<Path> all;
    for (size_t index = 0; index < files.size(); ++index) {
      if (sources[index].slice.empty()) all.insert(all.end(), files[index].begin(), files[index].end());
    }
    return all;
  }
  bool is_found() const {
    return std::ranges::equal(sources, files, [](const DataSource& source, const std::vector<Path>& found) {
      return source.is_random() || !found.empty();
    });
  }

  const Setting<Json>& setting;
  std::vector<DataSource> sources;
  bool opens;
  std::vector<std::vector<Path>> files;  // by source
  Datasets sets;                         // by source, once the files are open
};
using Sides = std::array<Side, 2>;  // for training and for evaluation

std::vector<Path> files_of(const Side& side, const DataSource& source, HubClient& client, Hub& hub, bool needed) {
  try {
    return locate_files(source, client, hub, /*offline=*/!needed);
  } catch (const InputError& error) {
    // `plan` needs no data, but a folder that is there must have the split.
    if (std::error_code ignored; needed || (side.opens && is_directory(Path(source.entries.front()), ignored)))
      side.setting.reject(error.what());
    return {};
  }
}

DataOptions options_for(const DataSource& source, DataOptions options) {
  options.columns = source.columns;
  options.rules.fields = source.fields;
  return options;
}

// data.sequence_length, and TRL's max_length.
struct LengthLimit {
  LengthLimit(const DataSettings& data, const ModelDescription& model)
      : stated(data.sequence_length.find()),
        row_tokens(data.max_length.find()),
        context(model.context),
        last_is_only_target(model.predicts_tokens()) {
    const std::string rest = fmt::format("the model's context is {} tokens.", context);
    if (row_tokens && !data.sequence_length.is_stated()) stated.reset();  // a resumed run's default
    if (stated > context) data.sequence_length.reject(rest);
    if (data.packing.has_value() && !is_set()) row_tokens = std::min(context, usual_stream_length);
    if (stated && row_tokens && stated != row_tokens && stated != *row_tokens - (last_is_only_target ? 1 : 0))
      data.max_length.entry().reject_beside(data.sequence_length.entry());
    bin_tokens = row_tokens.value_or(stated.value_or(0) + 1);
    // A length beyond the context cuts no row that the model could take.
    if (row_tokens > context + (last_is_only_target ? 1 : 0)) row_tokens.reset();
    stream_tokens = std::min(context, data.max_length.value_or(usual_stream_length));
  }

  bool is_set() const { return stated || row_tokens; }
  int64_t of_rows() const {
    return stated.value_or(row_tokens ? *row_tokens - (last_is_only_target ? 1 : 0) : context);
  }
  int64_t of_streams(bool beside_rows) const {
    if (beside_rows && row_tokens) return of_rows();
    return stated.value_or(stream_tokens);
  }

  std::optional<int64_t> stated;
  std::optional<int64_t> row_tokens;
  int64_t context;
  bool last_is_only_target;
  int64_t bin_tokens = 0;     // with `packing`
  int64_t stream_tokens = 0;  // unless a length is stated
};

// A format of rows is refused unless some file has them, and is never passed over in silence.
void check_format_applies(const DataSettings& data, const Sides& sides, const DataOptions& options) {
  if (options.format.value_or(RowFormat::text) == RowFormat::text || options.format == RowFormat::answer) return;
  std::vector<Path> others;
  bool applies = false;
  for (const Side& side : sides) {
    for (const std::vector<Path>& files : side.files) {
      if (files.empty()) continue;
      if (holds_records(files.front(), options)) {
        applies = true;
      } else {
        others.push_back(files.front());
      }
    }
  }
  if (others.empty()) return;
  if (!applies) data.format.reject(fmt::format("{} holds no JSON rows.", others.front().string()));
  options.notes->warn(
      fmt::format("{} holds no JSON rows, so data.format does not apply to it.", others.front().string()));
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

// Finds each source's files, and looks at their first rows.
KindsOfSet find_sources(Sides& sides, const DataOptions& options, Command command, Hub& hub) {
  HubClient client;
  KindsOfSet kinds;
  for (Side& side : sides) {
    for (const DataSource& source : side.sources) {
      if (source.is_random()) {
        if (std::error_code ignored; command != Command::bench && exists(Path(random_data_name), ignored))
          side.setting.reject(
              "that stands for random tokens, and a file here has the same name. For the file, write ./random.");
        side.files.emplace_back();
        kinds.stream = true;
        continue;
      }
      const std::vector<Path>& files = side.files.emplace_back(
          files_of(side, source, client, hub, /*needed=*/side.opens && command != Command::plan));
      if (source.names_part && !files.empty() && !source.has_splits())
        side.setting.reject(
            fmt::format("{} is a file, which has no configs and no splits. To take all of it, remove those two keys "
                        "from its entry.",
                        files.front().string()));
      // A set that `plan` has not downloaded is taken to be a table.
      const Path first =
          files.empty() ? Path(source.entries.front() + (source.has_splits() ? ".parquet" : "")) : files.front();
      (holds_rows(first, options_for(source, options)) ? kinds.rows : kinds.stream) = true;
    }
  }
  return kinds;
}

std::shared_ptr<const Dataset> random_set(const Settings& settings, const DataOptions& options, size_t source) {
  const uint64_t key = child_key(root_key(*settings.seed, Draw::tokens), options.for_training ? 0 : 1);
  return std::make_shared<RandomTokens>(
      RandomTokens::Options{.count = options.for_training ? random_training_samples : random_evaluation_samples,
                            .length = options.sequence_length,
                            .vocabulary = options.vocabulary,
                            .key = child_key(key, source),
                            .has_answer = options.format == RowFormat::answer,
                            .task = options.task,
                            .has_types = options.token_types > 0});
}

// Returns their longest row. `of_training` gets the labels of the training set.
int64_t open_sources(const Settings& settings, Sides& sides, const DataOptions& common, const LengthLimit& limit,
                     bool has_rows, FoundLabels& of_training) {
  int64_t longest = 0;
  std::map<Columns, DataNotes> notes;  // a name must be in some row of the files that it is given for
  for (Side& side : sides) {
    for (size_t index = 0; side.opens && side.is_found() && index < side.sources.size(); ++index) {
      const DataSource& source = side.sources[index];
      DataOptions options = options_for(source, common);
      options.for_training = &side == sides.data();
      options.notes = &notes[source.columns];
      options.sequence_length = limit.of_streams(has_rows);
      options.row_length = limit.of_rows();
      options.may_cut_rows = limit.is_set();
      side.sets.push_back(source.is_random() ? random_set(settings, options, index)
                                             : open_dataset(side.files[index], options));
      try {
        const bool are_rows =
            !source.is_random() && !source.slice.empty() && holds_rows(side.files[index].front(), options);
        side.sets.back() = part_taken(source, side.sets.back(), are_rows, settings.data.fraction_seed.value_or(0));
      } catch (const InputError& error) {
        side.setting.reject(error.what());
      }
      longest = std::max(longest, side.sets.back()->longest_row());
      if (options.for_training) of_training.add(options.notes->labels);
    }
  }
  for (const auto& [columns, found] : notes) {
    check_columns_occur(columns, found);
    common.notes->add(found);
  }
  return longest;
}

void finish_text_tools(TextTools& text, const DataSettings& keys, const Data& data, Command command) {
  const bool shows_sample = data.shown_set() != nullptr && data.shown_set()->is_worth_showing();
  const bool will_write = command == Command::train;
  if (shows_sample || (will_write && keys.tokenizer.has_value())) text.load_tokenizer_if_possible();
  text.finish_reading(will_write);
}

// It checks that the command has the set that it needs.
Sides read_sides(const Settings& settings, Command command) {
  const DataSettings& data = settings.data;
  const std::vector<DataSource> evaluated = evaluation_sources(settings);
  Sides sides{Side(data.train, training_sources(data), command != Command::eval || data.holds_out()),
              Side(data.eval.has_value() || evaluated.empty() ? data.eval : data.train, evaluated, true)};
  if (data.eval_fraction.has_value() && data.eval_samples.has_value())
    data.eval_fraction.entry().reject_beside(data.eval_samples.entry());
  if (data.holds_out() && !sides[1].sources.empty()) data.holding_key().reject("data.eval is set too. Keep one.");
  const Side& required = sides[sides[0].opens ? 0 : 1];
  if (command != Command::plan && required.sources.empty()) required.setting.reject("it must name the files to read.");
  return sides;
}

// 0 without packing. A stream's samples are full already.
int64_t read_bin_tokens(const DataSettings& data, const Model& model, const LengthLimit& limit, bool has_rows) {
  if (!data.packing.has_value()) return 0;
  if (!has_task(model, causal_lm_task))
    data.packing.reject("that is for the task causal_lm. micro_batch_tokens packs any task.");
  return has_rows ? limit.bin_tokens : 0;
}

RowTask row_task_of(const Model& model) {
  if (has_task(model, dpo_task)) return RowTask::dpo;
  if (has_task(model, reward_task)) return RowTask::reward;
  return has_task(model, classification_task) ? RowTask::classification : RowTask::tokens;
}

// transformers passes over the model's pad_token_id at the end of a row. For rows of text, TRL first makes that the
// tokenizer's padding, or else its end token. A classifier's own comes first.
std::optional<int32_t> read_padding(const Settings& settings, const ModelDescription& model, TextTools& text,
                                    bool are_ids) {
  const Json own = model.config.value("text_config", model.config).value("pad_token_id", Json());
  const Setting<std::string>& stated = settings.task.pad_token;
  if (!stated.has_value() && (are_ids || (own.is_number() && has_task(model.model, classification_task))))
    return own.is_number() ? std::optional(own.get<int32_t>()) : std::nullopt;
  const Tokenizer& tokenizer = text.tokenizer(settings.data);
  const AddedToken* token = tokenizer.added(stated.value_or(special_tokens_in(tokenizer.config())["pad_token"]));
  if (token == nullptr && stated.has_value())
    stated.reject("the tokenizer has no such special token. Add it with data.add_special_tokens.");
  return token != nullptr ? token->id : tokenizer.end_token();
}

RowRules read_row_rules(const DataSettings& data) {
  return {.passed_over = data.ignore_fields.value_or({}),
          .roles = data.roles.value_or(Json::object()),
          .joins_text = *data.join_text,
          .assistant_only_loss = *data.assistant_only_loss,
          .completion_only_loss = *data.completion_only_loss,
          .prompt_tokens = data.max_prompt_length.value_or(INT64_MAX)};
}

// Sets with weights are packed one by one, and others together. An evaluation's loss is the same without bins.
std::shared_ptr<const Dataset> training_set(Side& side, int64_t bin_tokens) {
  if (bin_tokens == 0 || side.sets.empty()) return as_one_set(side.sets, side.sources);
  if (!side.sources.front().weight) side.sets = {as_one_set(side.sets)};
  for (std::shared_ptr<const Dataset>& set : side.sets) set = std::make_shared<BinnedSet>(set, bin_tokens);
  return as_one_set(side.sets, side.sources);
}

}  // namespace

int64_t Data::longest_sample() const {
  const int64_t longest = std::max(train ? train->longest_sample() : 0, eval ? eval->longest_sample() : 0);
  return is_open && longest > 0 ? longest : std::max(bin_tokens - 1, rows_per_sample * sequence_length);
}

Data open_files(const Settings& settings, const DataRequest& request, std::optional<RowFormat> format) {
  const DataSettings& keys = settings.data;
  const ModelDescription& model = request.model;
  const Command command = request.command;
  const auto began = std::filesystem::file_time_type::clock::now();
  Data data{.shuffle = *keys.shuffle};
  auto text = std::make_unique<TextTools>(settings, model, request.hub);
  const Path cache = keys.cache_dir.value_or("");
  const RowTask task = row_task_of(model.model);
  if (task != RowTask::tokens && format)
    keys.format.reject("that is for the task causal_lm. This task reads the format from the rows.");
  data.rows_per_sample = task == RowTask::dpo || task == RowTask::reward ? 2 : 1;
  const auto classes = std::make_shared<ClassNumbers>();
  bool knows_padding = !model.has_scores() || model.token_types > 0;
  const auto padding = [&](bool are_ids) {
    if (!std::exchange(knows_padding, true)) data.padding = read_padding(settings, model, *text, are_ids);
    return data.padding;
  };
  const DataOptions options{.vocabulary = model.vocabulary,
                            .format = format,
                            .rules = read_row_rules(keys),
                            .tokenizer = [&]() -> const Tokenizer& { return text->tokenizer(keys); },
                            .chat = [&]() -> const ChatTemplate& {
                              return text->chat(keys, request.earlier, request.hub,
                                                cache.empty() ? default_cache() : cache);
                            },
                            .cache = cache,
                            .threads = request.threads,
                            .on_progress = request.on_progress,
                            .token_types = model.token_types,
                            .notes = &data.notes,
                            .keeps_tail = *keys.keep_tail,
                            .is_plain_text = keys.format.value_or("") == plain_text_name,
                            .short_context = model.model.short_context(),
                            .task = task,
                            .padding = padding,
                            .classes = classes};
  const LengthLimit limit(keys, model);
  const bool plans = command == Command::plan;
  Sides sides = read_sides(settings, command);
  data.has_eval = keys.holds_out() || !sides[1].sources.empty();
  const KindsOfSet kinds = find_sources(sides, options, command, request.hub);
  data.has_rows = kinds.rows;
  data.has_splits = {std::ranges::any_of(sides[0].sources, &DataSource::has_splits),
                     std::ranges::any_of(sides[1].sources, &DataSource::has_splits)};
  data.bin_tokens = read_bin_tokens(keys, model.model, limit, kinds.rows);
  check_format_applies(keys, sides, options);
  if (command != Command::eval) check_no_shared_file(keys, sides[0].whole_files(), sides[1].whole_files());

  // A stream takes the sequence length that it is given. Rows may all be shorter, or without a limit longer.
  const bool rows_decide = !limit.stated && kinds.rows && (!kinds.stream || !limit.is_set());
  const bool opens = !plans || rows_decide ||
                     (kinds.rows && (request.needs_lengths || data.bin_tokens > 0 || task != RowTask::tokens));
  FoundLabels of_training;
  const int64_t longest = opens ? open_sources(settings, sides, options, limit, kinds.rows, of_training) : 0;
  if (task == RowTask::classification) {
    data.labels = settle_labels(settings, model, of_training, data.notes.labels);
    *classes = number_classes(data.labels);
  }
  const int64_t of_streams = limit.of_streams(kinds.rows);
  data.sequence_length = rows_decide ? (longest > 0 ? longest : limit.of_rows()) : of_streams;
  if (kinds.stream) data.sequence_length = std::max(data.sequence_length, of_streams);
  data.has_one_length = !kinds.stream || data.sequence_length == of_streams;
  data.is_open = std::ranges::all_of(
      sides, [](const Side& side) { return !side.opens || side.sets.size() == side.sources.size(); });

  choose_evaluation(settings, sides[0].sets, sides[1].sets, data.notes);
  if (command != Command::eval) data.train = training_set(sides[0], data.bin_tokens);
  data.eval = as_one_set(sides[1].sets);
  name_evaluation_sets(sides[1], data);
  finish_text_tools(*text, keys, data, command);
  data.text = std::move(text);
  if (data.notes.used_cache) trim_cache(cache.empty() ? default_cache() : cache, *keys.cache_limit, began);
  return data;
}

Data open_own_samples(const Settings& settings, const Workload& workload, Command command) {
  const DataSettings& keys = settings.data;
  const bool holds_out = keys.holds_out();
  if (holds_out && workload.eval != nullptr) keys.holding_key().reject("the program has samples to evaluate on.");
  const bool needs_train =
      command == Command::train || command == Command::bench || (command == Command::eval && holds_out);
  if (needs_train && workload.train == nullptr) refuse("{} has no samples to train on.", workload.name);
  Data data{.has_eval = holds_out || workload.eval != nullptr, .shuffle = *keys.shuffle};
  if (command == Command::eval && !data.has_eval) refuse("{} has no samples to evaluate on.", workload.name);

  data.sequence_length = keys.sequence_length.value_or(0);
  Datasets train;
  Datasets eval;
  for (const auto& [samples, sets] : {std::pair{workload.train, &train}, {workload.eval, &eval}}) {
    if (samples == nullptr) continue;
    sets->push_back(as_dataset(*samples, workload.model.inputs, keys.sequence_length.find()));
    data.sequence_length = std::max(data.sequence_length, sets->back()->longest_sample());
  }
  if (data.sequence_length == 0) keys.sequence_length.reject("a plan without samples needs it.");
  choose_evaluation(settings, train, eval, data.notes);
  if (command != Command::eval) data.train = as_one_set(train);
  data.eval = as_one_set(eval);
  return data;
}

}  // namespace shardwise
