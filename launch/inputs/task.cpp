#include "launch/inputs/task.h"

#include <fmt/format.h>

#include "launch/inputs/predictions.h"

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
  DescribePrediction describe;
  if (model.finds_answers()) describe = describe_spans(rows, *settings.data.max_answer_length);
  if (has_task(model.model, classification_task)) describe = describe_classes(model.labels);
  if (has_task(model.model, reward_task) || has_task(model.model, dpo_task))
    describe = describe_pairs(rows, model.model, settings.task.beta.find());
  if (!describe) return {};
  // The streams share it, since they may outlast a failure of the evaluation.
  const auto lines = std::make_shared<PredictionLines>(rows.count(), describe);
  return {std::bind_front(&PredictionLines::add, lines),
          [lines, are_spans = model.finds_answers()](const Path& output_dir, Communicator& communicator) {
            const Path path = output_dir / (are_spans ? "spans.jsonl" : "predictions.jsonl");
            lines->write(path, communicator);
            return fmt::format("Each row's {} is in {}.", are_spans ? "best span" : "prediction", path.string());
          }};
}

}  // namespace shardwise
