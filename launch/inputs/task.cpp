#include "launch/inputs/task.h"

#include <fmt/format.h>

#include "launch/inputs/spans.h"

namespace shardwise {

Data open_data(const Settings& settings, const DataRequest& request, const Workload* workload) {
  if (workload != nullptr) return open_own_samples(settings, *workload, request.command);
  if (request.command == Command::session) return {.sequence_length = request.model.context};
  const std::string required = request.model.model.objective->row_format();
  if (required == name_of(RowFormat::answer)) return open_files(settings, request, RowFormat::answer);
  return open_files(settings, request,
                    row_format_named(required.empty() ? settings.data.format.value_or("") : required));
}

Predictions predictions_for(const Settings& settings, const ModelDescription& model, const Workload* workload,
                            const Samples& rows) {
  if (workload != nullptr) return {workload->on_prediction};
  if (!model.finds_answers()) return {};
  // The streams share it, since they may outlast a failure of the evaluation.
  const auto spans = std::make_shared<Spans>(rows, *settings.data.max_answer_length);
  return {std::bind_front(&Spans::add, spans), [spans](const Path& output_dir, Communicator& communicator) {
            const Path path = output_dir / "spans.jsonl";
            spans->write(path, communicator);
            return fmt::format("Each row's best span is in {}.", path.string());
          }};
}

}  // namespace shardwise
