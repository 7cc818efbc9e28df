#include "launch/data_config.h"

#include <algorithm>
#include <array>

#include "data/byte_tokenizer.h"
#include "models/folder.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

constexpr int64_t usual_stream_length = 1024;

// One of data.train and data.eval.
struct Source {
  std::string key;
  std::vector<std::string> entries;
  std::unique_ptr<Dataset>& set;
  bool opens;
};

std::vector<std::string> entries_at(Settings& settings, const std::string& key) {
  const Json value = settings.find<Json>(key).value_or(Json::array());
  return value.is_string() ? std::vector{value.get<std::string>()} : value.get<std::vector<std::string>>();
}

std::vector<Path> files_of(const Settings& settings, const Source& source, bool needed) {
  try {
    return find_files(source.entries);
  } catch (const InputError& error) {
    if (needed) settings.reject(source.key, error.what());
    return {};
  }
}

bool read_tokenizer(Settings& settings, const ModelDescription& model, bool has_text) {
  if (settings.find<std::string>("data.tokenizer")) return true;
  if (!has_text) return false;
  if (model.folder && has_tokenizer(*model.folder) && !has_byte_tokenizer(*model.folder)) {
    refuse(
        "{}: the data is text, and {} has a tokenizer of its own, which this version cannot run.\n"
        "Bring its ids as a token file or as rows of input_ids. To train on bytes instead, set data.tokenizer to "
        "\"bytes\".",
        settings.origin("data.train"), model.folder->string());
  }
  settings.resolve("data.tokenizer", "bytes");
  return true;
}

}  // namespace

Data open_data(Settings& settings, const ModelDescription& model, Command command) {
  Data data{.shuffle = settings.get("data.shuffle", true)};
  const auto stated_length = settings.find<int64_t>("data.sequence_length");
  if (stated_length > model.context) {
    settings.reject("data.sequence_length", fmt::format("the model's context is {} tokens.", model.context));
  }
  const bool plans = command == Command::plan;
  const std::array sources{
      Source{"data.train", entries_at(settings, "data.train"), data.train, command != Command::eval},
      Source{"data.eval", entries_at(settings, "data.eval"), data.eval, true}};
  data.has_eval = !sources[1].entries.empty();
  const Source& required = sources[command == Command::eval ? 1 : 0];
  if (!plans && required.entries.empty()) settings.reject(required.key, "it must name the files to read.");

  // A stream takes the sequence length that it is given. Rows are cut there, and may all be shorter.
  std::array<std::vector<Path>, 2> files;
  bool has_stream = false;
  bool has_rows = false;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].entries.empty()) continue;
    files[i] = files_of(settings, sources[i], /*needed=*/sources[i].opens && !plans);
    (holds_rows(files[i].empty() ? Path(sources[i].entries.front()) : files[i].front()) ? has_rows : has_stream) = true;
  }
  const bool rows_decide = !stated_length && has_rows && !has_stream;
  data.sequence_length =
      stated_length.value_or(rows_decide ? model.context : std::min(model.context, usual_stream_length));

  int64_t longest = 0;
  bool has_text = false;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (files[i].empty() || !sources[i].opens || (plans && !rows_decide)) continue;
    sources[i].set = open_dataset(files[i], {model.vocabulary, data.sequence_length, model.end_token});
    longest = std::max(longest, sources[i].set->longest_sample());
    has_text = has_text || sources[i].set->has_text();
  }
  if (rows_decide && longest > 0) data.sequence_length = longest;
  settings.resolve("data.sequence_length", data.sequence_length);
  data.byte_tokenizer = read_tokenizer(settings, model, has_text);
  return data;
}

}  // namespace shardwise
