#include "launch/run/session.h"

#include <chrono>

#include "launch/run/calls.h"
#include "launch/run/final_model.h"
#include "launch/run/new_folder.h"
#include "launch/run/public_errors.h"
#include "launch/run/resume.h"
#include "launch/run/run.h"
#include "sharding/training/checkpoint_writer.h"
#include "sharding/training/overflow_watch.h"

namespace shardwise {
namespace {

// The order of the module's loss terms.
constexpr size_t count_term = 1;
constexpr size_t tokens_term = 2;

// Stands in for the program's batches, each as if it had the example's size.
class PlaceholderSamples final : public Samples {
 public:
  PlaceholderSamples(int64_t count, int64_t tokens) : count_(count), tokens_(tokens) {}

  int64_t count() const override { return count_; }
  SampleShape shape(int64_t /*index*/) const override { return {.tokens = tokens_, .targets = tokens_}; }
  void read(int64_t /*index*/, const NamedTensors& /*inputs*/) const override {}

 private:
  int64_t count_;
  int64_t tokens_;
};

double sum_of_term(const Outcome& outcome, size_t term) {
  return outcome.terms.at(term) * static_cast<double>(outcome.tokens);
}

Settings session_settings(const Settings& given, int64_t example_rows) {
  if (given.batch.tokens.has_value())
    given.batch.tokens.reject("the program makes its own micro-batches, so shardwise cannot pack them.");
  if (given.tuning.lora.value_or(false))
    given.tuning.lora.reject("the module is the program's. Wrap it with PEFT's get_peft_model before initialize.");
  if (given.batch.micro.stated_or(example_rows) != example_rows) {
    given.batch.micro.reject(fmt::format("the example has {}. Leave the key out, or give an example of that size.",
                                         counted(example_rows, "row")));
  }
  std::vector<Source> sources = given.sources;
  if (!given.batch.micro.is_stated()) sources.push_back({"the example", {{given.batch.micro.key(), example_rows}}});
  if (!given.saving.in_background.is_stated()) sources.push_back({"initialize", {{"save_in_background", false}}});
  return Settings(std::move(sources));
}

void check_schedule_has_its_end(const RunSpec& spec) {
  using Shape = LearningRateSchedule::Shape;
  const LearningRateSchedule& schedule = spec.training.settings.schedule;
  const Settings& settings = spec.settings;
  const std::string type = settings.trainer_schedule.type.value_or("constant");
  const bool decays = schedule.trainer ? !type.starts_with("constant") && type != "inverse_sqrt"
                                       : schedule.shape != Shape::constant && schedule.shape != Shape::warmup;
  const double warmup = settings.trainer_schedule.warmup_steps.value_or(0);
  if (spec.training.steps || ((!decays || schedule.total_steps > 0) && warmup == std::floor(warmup))) return;
  settings.max_steps.reject("the learning rate's schedule depends on the length of the run. Set it.");
}

Path checkpoint_to_load(const Path& folder) {
  if (is_checkpoint(folder)) return folder;
  const std::vector<int64_t> steps = is_directory(folder) ? checkpoint_steps(folder) : std::vector<int64_t>{};
  if (steps.empty()) refuse("{}: is no checkpoint, and holds none.", folder.string());
  return checkpoint_path(folder, steps.back());
}

void write_program_files(const Path& folder, const Session::Files& files) {
  for (const auto& [name, content] : files) write_file(folder / name, content);
}

}  // namespace

struct Session::State {
  using Clock = std::chrono::steady_clock;

  State(const Settings& settings, const Bridge& bridge, Communicator& ranks, Observer its_observer)
      : communicator(ranks),
        observer(std::move(its_observer)),
        reporter(observer, ranks),
        run(settings, {Command::session, {.bridge = &bridge}}, ranks, reporter),
        samples(std::make_unique<PlaceholderSamples>(INT64_MAX, run.spec().data.sequence_length)) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    try {
      if (watch) run.engine().finish();  // Its streams may still read `samples`.
    } catch (const std::exception&) {    // NOLINT(bugprone-empty-catch): a step has already reported it
    }
  }

  void start_at(const TrainingState& start) {
    training = start;
    watch = std::make_unique<OverflowWatch>(run.spec().training.settings, start);
  }

  Communicator& communicator;
  Observer observer;
  Reporter reporter;
  Run run;
  std::unique_ptr<const Samples> samples;
  TrainingState training;
  std::unique_ptr<OverflowWatch> watch;
  Path last_saved;
  Clock::time_point begun = Clock::now();
};

template <class Call>
auto Session::together(Trainer& trainer, const Call& call) {
  return with_public_errors(trainer.ranks().ranks() > 1, trainer.is_broken_, call);
}

Session::Session(Trainer& trainer, const Configs& configs, const Bridge& bridge, int64_t example_rows,
                 Observer observer)
    : trainer_(trainer) {
  together(trainer, [&] {
    Communicator& ranks = trainer.ranks();
    const Settings given = read_settings(configs, Command::session, ranks);
    const Settings settings = compute_together(ranks, [&] { return session_settings(given, example_rows); });
    state_ = std::make_unique<State>(settings, bridge, ranks, std::move(observer));
    fail_together(ranks, [&] { check_schedule_has_its_end(state_->run.spec()); });
    state_->run.start();
    state_->start_at({});
  });
}

Session::~Session() = default;

Session::Status Session::status() const {
  const RunSpec& spec = state_->run.spec();
  const Batching& batch = spec.job->strategy.batch;
  return {spec.job->rank,
          spec.job->ranks,
          batch.micro_batch,
          batch.accumulation,
          spec.training.steps.value_or(0),
          spec.training.settings.seed,
          state_->training.step,
          state_->training.samples};
}

Metrics Session::step() {
  return together(trainer_, [&s = *state_] {
    const RunSpec& spec = s.run.spec();
    const auto start = State::Clock::now();
    const Update update = next_update(spec.training.settings, s.training, s.watch->loss_scale());
    const int64_t count = spec.job->batch_size();
    Outcome outcome = s.run.engine().train({*s.samples, s.training.samples, count}, update);
    outcome.tokens = std::llround(sum_of_term(outcome, tokens_term));
    s.training.count_step(count, outcome);
    s.watch->observe(s.training.step, outcome);
    s.watch->note_in(s.training);

    const auto seconds_since = [](auto time) {
      return std::chrono::duration<double>(State::Clock::now() - time).count();
    };
    Metrics metrics{{"step", s.training.step},
                    {"loss", outcome.loss},
                    {"grad_norm", outcome.gradient_norm},
                    {"lr", update.learning_rate},
                    {"tokens_per_s", static_cast<double>(outcome.tokens) / seconds_since(start)},
                    {"tokens", s.training.tokens},
                    {"elapsed_s", seconds_since(s.begun)}};
    if (spec.job->strategy.precision.type == DType::fp16) metrics.emplace_back("loss_scale", update.loss_scale);
    if (outcome.skipped) metrics.emplace_back("skipped", 1);
    return metrics;
  });
}

Metrics Session::evaluate(int64_t micro_batches) {
  return together(trainer_, [&, &s = *state_] {
    const Job& job = *s.run.spec().job;
    const PlaceholderSamples samples(micro_batches * job.strategy.batch.micro_batch * job.ranks,
                                     job.strategy.batch.sequence_length);
    const Outcome outcome = s.run.engine().evaluate(samples);
    return Metrics{{"eval_loss", outcome.loss}, {"count", sum_of_term(outcome, count_term)}};
  });
}

std::string Session::save(const std::string& folder, const Files& files) {
  return together(trainer_, [&, &s = *state_] {
    const RunSpec& spec = s.run.spec();
    s.run.engine().finish_together();
    const Path path = checkpoint_path(folder, s.training.step);
    if (path == s.last_saved) return path.string();
    fail_together(s.communicator, [&] {
      if (s.communicator.rank() != 0) return;
      prepare_output_dir(folder);
      if (const std::vector<int64_t> steps = checkpoint_steps(folder);
          !steps.empty() && steps.back() >= s.training.step) {
        refuse("{} holds checkpoint-{}, which a later load would take for the newest. Save step {} to another folder.",
               folder, steps.back(), s.training.step);
      }
      remove_all(partial_name(path));
    });
    const auto add_files = [&](const Path& partial) {
      describe_model_in(spec, partial);
      write_program_files(partial, files);
    };
    CheckpointWriter writer(path, s.run.engine(), s.communicator,
                            {s.training, std::identity{}, notes_of(spec, std::nullopt).to_json(), add_files},
                            {.locate = [&] { return Path(path); }, .when_safe = [] {}, .when_agreed = [] {}});
    for (bool is_done = false; !is_done;) is_done = writer.advance();
    s.last_saved = path;
    return path.string();
  });
}

std::string Session::load(const std::string& folder) {
  return together(trainer_, [&, &s = *state_] {
    s.run.engine().finish_together();
    const Checkpoint checkpoint = compute_together(s.communicator, [&] {
      Checkpoint opened(checkpoint_to_load(folder));
      if (!exists(opened.folder() / session_note_name))
        refuse("{}: was not written by engine.save.", opened.folder().string());
      check_checkpoint_suits(opened, s.run.spec(), s.reporter);
      return opened;
    });
    s.run.go_back_to(checkpoint.folder());
    s.start_at(checkpoint.state());
    s.last_saved = checkpoint.folder();
    return checkpoint.folder().string();
  });
}

// Only rank 0 writes. The other ranks learn before and after the gathers whether it has failed.
std::string Session::export_model(const std::string& folder, const Files& files) {
  return together(trainer_, [&, &s = *state_] {
    s.run.engine().finish_together();
    const bool writes = s.communicator.rank() == 0;
    const Path target = compute_together(s.communicator, [&] { return writes ? new_folder_named(folder) : Path(); });
    bool has_gathered = false;
    const auto gather_into = [&](const Path* partial) {
      has_gathered = true;
      save_model(s.run.spec(), s.run.engine(), partial, s.communicator);
    };
    DeferredFailure failure(s.communicator.ranks());
    failure.attempt([&] {
      if (!writes) return gather_into(nullptr);
      write_new_folder(target, [&](const Path& partial) {
        gather_into(&partial);
        write_program_files(partial, files);
        if (files.contains(adapter_config_name)) remove(partial / "config.json");
      });
    });
    if (!has_gathered) gather_into(nullptr);
    failure.throw_together(s.communicator);
    return broadcast_text(s.communicator, target.string());
  });
}

std::vector<std::string> Session::all_gather(Trainer& trainer, const std::string& bytes) {
  return together(trainer, [&] { return trainer.ranks().all_gather_text(bytes); });
}

std::string Session::broadcast(Trainer& trainer, const std::string& bytes) {
  return together(trainer, [&] { return broadcast_text(trainer.ranks(), bytes); });
}

void Session::finish() {
  together(trainer_, [&] { state_->run.engine().finish(); });
}

}  // namespace shardwise
