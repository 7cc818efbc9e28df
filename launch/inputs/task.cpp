#include "launch/inputs/task.h"

#include <fmt/format.h>

#include "launch/inputs/spans.h"

namespace shardwise {
namespace {

class LanguageModelling final : public Task {
 public:
  Data open_data(Config& config, const DataRequest& request) const override {
    return open_files(config, request, row_format_named(config.find<std::string>("data.format").value_or("")));
  }
};

class QuestionAnswering final : public Task {
 public:
  explicit QuestionAnswering(Config& config) : longest_answer_(config.get<int64_t>("data.max_answer_length")) {}

  Data open_data(Config& config, const DataRequest& request) const override {
    return open_files(config, request, RowFormat::answer);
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

  Data open_data(Config& config, const DataRequest& request) const override {
    return open_own_samples(config, workload_, request.command);
  }
  Predictions predictions_for(const Samples& /*rows*/) const override { return {workload_.on_prediction}; }

 private:
  const Workload& workload_;
};

}  // namespace

std::unique_ptr<const Task> read_task(Config& config, const ModelDescription& model, const Workload* workload) {
  if (workload != nullptr) return std::make_unique<OwnTask>(*workload);
  if (model.objective == Objective::question_answering) return std::make_unique<QuestionAnswering>(config);
  return std::make_unique<LanguageModelling>();
}

}  // namespace shardwise
