#include "data/files/write.h"

#include <fmt/ranges.h>

#include "data/files/llmc.h"
#include "data/files/tokenize.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

constexpr std::string_view id_row_start = R"({"input_ids":[)";

Tokenization open_input(const Path& input, const Path& output, const DataOptions& options) {
  if (holds_ids(input)) refuse("{}: holds ids already.", input.string());
  if (file_size(input) == 0) refuse("{}: is empty.", input.string());
  if (exists(output) && equivalent(input, output)) refuse("{}: is an input too. Name another output.", output.string());
  return {input, options};
}

void run_with_notes(const Tokenization& tokenization, const DataOptions& options,
                    const std::function<void(const LabelledIds&)>& take) {
  DataNotes notes = tokenization.run(take);
  notes.has_rows = tokenization.format().has_value();
  if (options.notes != nullptr) options.notes->add(notes);
}

}  // namespace

int64_t write_shard(const Path& output, const std::vector<Path>& inputs, const DataOptions& options) {
  if (exists(output) && !LlmcHeader::of(SteadyFile(output)).is_llmc())
    refuse("{}: exists and is no llm.c shard, so it is not replaced. Name another output.", output.string());
  LlmcHeader header{.magic = options.tokenizer().size() <= 1 << 16 ? LlmcHeader::magic_16 : LlmcHeader::magic_32};
  header.version = header.known_version();
  const NewFile file(output);
  Appender tokens(file.file(), sizeof(header));
  for (const Path& input : inputs) {
    if (!holds_ids(input) && holds_records(input, options) &&
        first_format(input, options).value_or(RowFormat::text) != RowFormat::text) {
      refuse("{}: a shard holds a stream of text, not rows that are samples of their own. End --output with .jsonl.",
             input.string());
    }
    run_with_notes(open_input(input, output, options), options, [&](const LabelledIds& run) {
      if (header.tokens + std::ssize(run.ids) > INT32_MAX)
        refuse("{}: a shard holds {} tokens at most. Split the input.", input.string(), format_count(INT32_MAX));
      for (const int32_t id : run.ids) tokens.add(&id, header.width());
      header.tokens += run.ids.size();
    });
  }
  if (options.notes != nullptr) check_columns_occur(options.columns, *options.notes);
  tokens.flush();
  file.file().write_at(0, std::as_bytes(std::span(&header, 1)));
  file.publish();
  return header.tokens;
}

int64_t write_id_rows(const Path& output, const std::vector<Path>& inputs, const DataOptions& options) {
  if (exists(output) && SteadyFile(output).read(0, id_row_start.size()) != id_row_start)
    refuse("{}: exists and was not written by this command, so it is not replaced. Name another output.",
           output.string());
  const NewFile file(output);
  Appender lines(file.file());
  int64_t count = 0;
  for (const Path& input : inputs) {
    const Tokenization tokenization = open_input(input, output, options);
    if (!tokenization.format()) refuse("{}: is plain text, which has no rows. End --output with .bin.", input.string());
    run_with_notes(tokenization, options, [&](const LabelledIds& row) {
      if (row.ids.empty()) return;
      const std::string line = fmt::format("{}{}],\"labels\":[{}]}}\n", id_row_start, fmt::join(row.ids, ","),
                                           fmt::join(row.labels.empty() ? row.ids : row.labels, ","));
      lines.add(line.data(), line.size());
      ++count;
    });
  }
  if (options.notes != nullptr) check_columns_occur(options.columns, *options.notes);
  lines.flush();
  file.publish();
  return count;
}

}  // namespace shardwise
