#include "launch/inputs/data_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "data/files/cache.h"
#include "data/files/glob.h"
#include "data/files/tokenize.h"
#include "data/open.h"
#include "data/own_samples.h"
#include "data/subset.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

constexpr int64_t usual_stream_length = 1024;

// One of data.train and data.eval.
struct Source {
  std::string key;
  std::vector<std::string> entries;
  std::unique_ptr<const Dataset>& set;
  bool opens;
};

std::vector<std::string> entries_at(Config& config, const std::string& key) {
  const Json value = config.find<Json>(key).value_or(Json::array());
  return value.is_string() ? std::vector{value.get<std::string>()} : value.get<std::vector<std::string>>();
}

std::vector<Path> files_of(const Config& config, const Source& source, bool needed) {
  try {
    return find_files(source.entries);
  } catch (const InputError& error) {
    if (needed) config.reject(source.key, error.what());
    return {};
  }
}

std::optional<int64_t> length_within_context(Config& config, const ModelDescription& model) {
  const auto length = config.find<int64_t>("data.sequence_length");
  if (length > model.context) {
    config.reject("data.sequence_length", fmt::format("the model's context is {} tokens.", model.context));
  }
  return length;
}

using SourceFiles = std::array<std::vector<Path>, 2>;  // for training and for evaluation

// A format of rows is refused unless some file has them, and is never passed over in silence.
void check_format_applies(const Config& config, const SourceFiles& files, const DataOptions& options) {
  if (options.format.value_or(RowFormat::text) == RowFormat::text || options.format == RowFormat::answer) return;
  std::vector<Path> others;
  for (const std::vector<Path>& set : files) {
    if (!set.empty() && !is_json(set.front(), options)) others.push_back(set.front());
  }
  if (others.empty()) return;
  if (std::ssize(others) == std::ranges::count(files, false, &std::vector<Path>::empty))
    config.reject("data.format", fmt::format("{} holds no JSON rows.", others.front().string()));
  options.notes->warn(
      fmt::format("{} holds no JSON rows, so data.format does not apply to it.", others.front().string()));
}

void warn_of_shared_files(const SourceFiles& files, DataNotes& notes) {
  if (files[1].empty()) return;
  std::set<Path> trained;
  for (const Path& path : files[0]) trained.insert(weakly_canonical(path));
  const auto shared =
      std::ranges::find_if(files[1], [&](const Path& path) { return trained.contains(weakly_canonical(path)); });
  if (shared != files[1].end())
    notes.warn(fmt::format("{} is in both data.train and data.eval, so the evaluation is not of held-out data.",
                           shared->string()));
}

// Holds out data.eval_fraction, and caps the evaluation.
void choose_evaluation(Config& config, std::optional<double> fraction, Data& data) {
  const int64_t most = data.has_eval ? config.find<int64_t>("data.max_eval_samples").value_or(INT64_MAX) : INT64_MAX;
  if (data.eval && data.eval->count() > most) data.eval = first_samples(std::move(data.eval), most);
  if (!fraction || !data.train) return;
  const int64_t count = data.train->count();
  const int64_t held = std::max<int64_t>(1, std::llround(*fraction * static_cast<double>(count)));
  if (held >= count)
    config.reject("data.eval_fraction", fmt::format("that leaves none of {} to train on.", counted(count, "sample")));
  Split split = hold_out(std::move(data.train), held, most, config.get<uint64_t>("seed"));
  data.train = std::move(split.rest);
  data.eval = std::move(split.held);
}

void finish_text_tools(TextTools& text, const Config& config, const Data& data, Command command) {
  const bool shows_sample = data.shown_set() != nullptr && data.shown_set()->is_worth_showing();
  const bool will_write = command == Command::train;
  if (shows_sample || (will_write && config.peek<std::string>("data.tokenizer"))) text.load_tokenizer_if_possible();
  text.finish_reading(will_write);
}

// Checks that the command has the set that it needs.
void check_sources(const Config& config, const std::array<Source, 2>& sources, bool holds_out, Command command) {
  if (holds_out && !sources[1].entries.empty()) config.reject("data.eval_fraction", "data.eval is set too. Keep one.");
  const Source& required = sources[sources[0].opens ? 0 : 1];
  if (command != Command::plan && required.entries.empty())
    config.reject(required.key, "it must name the files to read.");
}

}  // namespace

Data open_files(Config& config, const DataRequest& request, std::optional<RowFormat> format) {
  const ModelDescription& model = request.model;
  const Command command = request.command;
  Data data{.shuffle = config.get<bool>("data.shuffle")};
  auto text = std::make_unique<TextTools>(config, model);
  const Path cache = config.find<std::string>("data.cache_dir").value_or("");
  TextFiles texts;
  DataOptions options{.vocabulary = model.vocabulary,
                      .format = format,
                      .ignore_fields = entries_at(config, "data.ignore_fields"),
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
  const std::optional<int64_t> stated_length = length_within_context(config, model);
  const bool plans = command == Command::plan;
  const std::array sources{
      Source{"data.train", entries_at(config, "data.train"), data.train, command != Command::eval || fraction},
      Source{"data.eval", entries_at(config, "data.eval"), data.eval, true}};
  check_sources(config, sources, fraction.has_value(), command);
  data.has_eval = fraction || !sources[1].entries.empty();

  // A stream takes the sequence length that it is given. Rows are cut there, and may all be shorter.
  SourceFiles files;
  bool has_stream = false;
  bool has_rows = false;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].entries.empty()) continue;
    files[i] = files_of(config, sources[i], /*needed=*/sources[i].opens && !plans);
    const Path first = files[i].empty() ? Path(sources[i].entries.front()) : files[i].front();
    if (!stated_length) (holds_rows(first, options) ? has_rows : has_stream) = true;
  }
  check_format_applies(config, files, options);
  if (command != Command::eval) warn_of_shared_files(files, data.notes);
  const bool rows_decide = !stated_length && has_rows && !has_stream;
  data.sequence_length =
      stated_length.value_or(rows_decide ? model.context : std::min(model.context, usual_stream_length));

  int64_t longest = 0;
  options.sequence_length = data.sequence_length;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (files[i].empty() || !sources[i].opens || (plans && !rows_decide)) continue;
    options.for_training = i == 0;
    sources[i].set = open_dataset(files[i], options);
    longest = std::max(longest, sources[i].set->longest_sample());
  }
  if (rows_decide && longest > 0) data.sequence_length = longest;
  config.resolve("data.sequence_length", data.sequence_length);
  choose_evaluation(config, fraction, data);
  if (command == Command::eval) data.train.reset();
  finish_text_tools(*text, config, data, command);
  data.text = std::move(text);
  return data;
}

Data open_own_samples(Config& config, const Workload& workload, Command command) {
  const auto fraction = config.find<double>("data.eval_fraction");
  const auto stated_length = config.find<int64_t>("data.sequence_length");
  if (fraction && workload.eval != nullptr)
    config.reject("data.eval_fraction", "the program has samples to evaluate on.");
  const bool needs_train = command == Command::train || (command == Command::eval && fraction);
  if (needs_train && workload.train == nullptr) refuse("{} has no samples to train on.", workload.name);
  Data data{.has_eval = fraction || workload.eval != nullptr, .shuffle = config.get<bool>("data.shuffle")};
  if (command == Command::eval && !data.has_eval) refuse("{} has no samples to evaluate on.", workload.name);

  data.sequence_length = stated_length.value_or(0);
  for (const auto& [samples, set] : {std::pair{workload.train, &data.train}, {workload.eval, &data.eval}}) {
    if (samples == nullptr) continue;
    *set = as_dataset(*samples, workload.model.inputs, stated_length);
    data.sequence_length = std::max(data.sequence_length, (*set)->longest_sample());
  }
  if (data.sequence_length == 0) config.reject("data.sequence_length", "a plan without samples needs it.");
  config.resolve("data.sequence_length", data.sequence_length);
  choose_evaluation(config, fraction, data);
  if (command == Command::eval) data.train.reset();
  return data;
}

}  // namespace shardwise
