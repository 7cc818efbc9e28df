#include "launch/inputs/task.h"

#include <fmt/format.h>

#include "launch/inputs/spans.h"

namespace shardwise {
namespace {

class LanguageModelling final : public Task {
 public:
  Data open_data(const Settings& settings, const DataRequest& request) const override {
    return open_files(settings, request, row_format_named(settings.data.format.value_or("")));
  }
};

class QuestionAnswering final : public Task {
 public:
  explicit QuestionAnswering(const Settings& settings) : longest_answer_(*settings.data.max_answer_length) {}

  Data open_data(const Settings& settings, const DataRequest& request) const override {
    return open_files(settings, request, RowFormat::answer);
  }

  Predictions predictions_for(const Samples& rows) const override {
    // It is shared with the streams, which may outlast a failure of the command.
    const auto spans = std::make_shared<Spans>(rows, longest_answer_);
    return {std::bind_front(&Spans::add, spans), [spans](const Path& output_dir, Communicator& communicator) {
              const Path path = output_dir / "spans.jsonl";
              spans->write(path, communicator);
              return fmt::format("Each row's best span is in {}.", path.string());
            }};
  }

 private:
  int64_t longest_answer_;
};

class OwnTask final : public Task {
 public:
  explicit OwnTask(const Workload& workload) : workload_(workload) {}

  Data open_data(const Settings& settings, const DataRequest& request) const override {
    return open_own_samples(settings, workload_, request.command);
  }
  Predictions predictions_for(const Samples& /*rows*/) const override { return {workload_.on_prediction}; }

 private:
  const Workload& workload_;
};

}  // namespace

std::unique_ptr<const Task> read_task(const Settings& settings, const ModelDescription& model,
                                      const Workload* workload) {
  if (workload != nullptr) return std::make_unique<OwnTask>(*workload);
  if (model.objective == Objective::question_answering) return std::make_unique<QuestionAnswering>(settings);
  return std::make_unique<LanguageModelling>();
}

}  // namespace shardwise
