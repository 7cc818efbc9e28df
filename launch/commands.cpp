#include "launch/commands.h"

#include <chrono>
#include <functional>

#include "data/byte_tokenizer.h"
#include "data/order.h"
#include "launch/memory_check.h"
#include "launch/progress.h"
#include "launch/report.h"
#include "launch/run_folder.h"
#include "models/folder.h"
#include "runtime/cpu/cores.h"
#include "runtime/error.h"
#include "runtime/text.h"

namespace shardwise {
namespace {

// What train and eval share: from the configs to an engine with its weights loaded.
class Session {
 public:
  // Checks all that can be checked without reading the data through.
  Session(const Request& request, Communicator& communicator, Console& console)
      : communicator_(communicator), console_(console), cores_(share_cores(communicator)) {
    together(communicator_, [&] {
      setup_ = std::make_unique<Setup>(request, communicator_.rank(), communicator_.ranks(), cores_.threads);
      const ModelDescription& description = setup_->description;
      if (description.folder) stored_ = std::make_unique<StoredWeights>(*description.folder, description);
      const DType type = setup_->save_type.value_or(stored_ ? stored_->type() : DType::fp32);
      setup_->settings.resolve("save_dtype", name_of(save_type_ = type));
      programs_ = compile(*setup_->job);
      forecast_ = programs_.forecast();
    });
  }

  const Setup& setup() const { return *setup_; }

  // `run` is what will be read of the training set, if it is opened.
  void check(const Samples* run) {
    together(communicator_, [&] {
      const std::optional<FreeMemory> free = free_memory();
      const int64_t neighbours = std::ssize(communicator_.neighbours());
      check_memory(*setup_, forecast_.memory, free ? std::optional(HostMemory{*free, neighbours}) : std::nullopt);
    });
    together(communicator_, [&] {
      const Data& data = setup_->data;
      if (run != nullptr) data.train->check(*run, communicator_.rank(), communicator_.ranks());
      if (data.eval) data.eval->check(*data.eval, communicator_.rank(), communicator_.ranks());
    });
  }

  Engine& start() {
    console_.line(describe_setup(*setup_));
    console_.line(fmt::format("{:<10} {} per rank", "memory", arena_sizes(forecast_.memory)));
    together(communicator_, [&] {
      device_ = make_cpu_device(setup_->threads);
      engine_ = std::make_unique<Engine>(*setup_->job, std::move(programs_), *device_, communicator_);
    });
    warn();
    engine_->load(stored_ ? stored_->source() : fresh_weights(setup_->description.model, setup_->training.seed));
    return *engine_;
  }

  // Rank 0 passes the folder to fill; the others only send their shards.
  void save(const Path* folder) {
    if (folder == nullptr) return engine_->save({});
    const ModelDescription& description = setup_->description;
    SafetensorsWriter writer(*folder / "model.safetensors",
                             stored_ ? stored_->parameters() : description.model.parameters, save_type_);
    engine_->save(
        [&](int parameter, int64_t first, std::span<const float> values) { writer.write(parameter, first, values); });
    writer.finish();
    write_model_config(*folder, description, save_type_);
    if (setup_->data.byte_tokenizer) {
      write_byte_tokenizer(*folder, description.end_token, description.context);
    } else if (description.folder) {
      copy_tokenizer(*description.folder, *folder);
    }
  }

  // The plan beside what the system and the communicator counted, each for the largest rank.
  Json summary(const Traffic& traffic, int64_t steps, double tokens_per_second) const {
    const auto largest = [&](int64_t value) { return largest_over_ranks(communicator_, value); };
    Json measured = {{"tokens_per_s", tokens_per_second}};
    measured["peak_rss_bytes"] = largest(peak_resident_bytes());
    measured["collectives_per_step"] = largest(traffic.collectives);
    measured["bytes_sent_per_step"] = largest(traffic.bytes_sent);
    measured["optimizer_launches_per_step"] = largest(device_->optimizer_launches() / steps);
    return {{"plan", plan_json(*setup_, forecast_)}, {"measured", measured}};
  }

 private:
  void warn() {
    const int64_t idle = largest_over_ranks(communicator_, cores_.idle_cores);
    if (idle > 0 && !environment("OMPI_COMM_WORLD_SIZE").empty()) {
      console_.warning(
          fmt::format("the ranks are bound so that {} on a host will stay idle. To use them all, pass "
                      "`--bind-to none` to mpirun.",
                      counted(idle, "core")));
    }
    const Strategy& strategy = setup_->job->strategy;
    const bool offloads = strategy.offload_optimizer || strategy.offload_parameters || strategy.offload_activations;
    if (largest_over_ranks(communicator_, offloads && !engine_->arena(Space::host).pinned ? 1 : 0) > 0) {
      console_.warning(
          fmt::format("the system would not lock the host arena's {} (see `ulimit -l`). The run goes on, "
                      "but that memory may be swapped out.",
                      format_bytes(engine_->arena(Space::host).bytes)));
    }
    if (stored_ && !stored_->unused().empty()) {
      console_.warning(fmt::format("the model has no use for {} in its folder, such as {}.",
                                   counted(std::ssize(stored_->unused()), "tensor"), stored_->unused().front()));
    }
  }

  Communicator& communicator_;
  Console& console_;
  CoreShare cores_;
  std::unique_ptr<Setup> setup_;
  std::unique_ptr<StoredWeights> stored_;
  DType save_type_ = DType::fp32;
  Programs programs_;
  Forecast forecast_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Engine> engine_;
};

void train_command(const Request& request, Communicator& communicator, Console& console) {
  std::unique_ptr<SampleOrder> order;  // outlives the session, whose streams read it
  Session session(request, communicator, console);
  const Setup& setup = session.setup();
  order = std::make_unique<SampleOrder>(*setup.data.train, setup.run_samples.value_or(0),
                                        setup.data.shuffle ? std::optional(setup.training.seed) : std::nullopt);
  session.check(order.get());

  std::unique_ptr<RunFolder> folder;
  together(communicator, [&] {
    if (communicator.rank() == 0)
      folder = std::make_unique<RunFolder>(setup.output_dir, setup.settings.resolved(), setup.may_resume);
  });
  if (largest_over_ranks(communicator, folder && folder->finished() ? 1 : 0) > 0) {
    return console.line(
        fmt::format("This run is already finished in {}, so nothing was trained. To train anew, set "
                    "another output_dir.",
                    setup.output_dir.string()));
  }
  Engine& engine = session.start();
  together(communicator, [&] {
    if (const std::optional<Path> aside = folder ? folder->begin() : std::nullopt) {
      console.warning(fmt::format(
          "an earlier run here did not finish. Its files are now in {}, and this one starts afresh.", aside->string()));
    }
  });

  Progress progress(console, divide_up(order->count(), setup.job->batch_size()), setup.logging_steps);
  Observer observer;
  observer.on_step = [&](const StepReport& report) {
    if (folder) folder->log_step(report, setup.job->strategy.type == DType::fp16);
    progress.step(report);
  };
  observer.on_evaluation = [&](int64_t step, double loss) {
    if (folder) folder->log_evaluation(step, loss);
    progress.evaluation(step, loss);
  };
  observer.while_evaluating = std::bind_front(&Progress::evaluating, &progress);
  const TrainingTotals totals = train(engine, *order, setup.data.eval.get(), setup.training, observer);
  progress.finish();

  if (folder) {
    folder->write_final([&](const Path& partial) { session.save(&partial); });
  } else {
    session.save(nullptr);
  }
  const Json summary = session.summary(totals.traffic, totals.steps, totals.tokens_per_second);
  if (folder) folder->write_summary(summary);
  if (totals.updates == 0)
    console.warning("every step was skipped, so the weights are those that the run started with.");
  console.line(
      fmt::format("Trained {}{} at {} tokens/s, in {} a rank. The model is in {}.", counted(totals.steps, "step"),
                  totals.updates < totals.steps ? fmt::format(" ({} skipped)", totals.steps - totals.updates) : "",
                  format_count(std::llround(totals.tokens_per_second)),
                  format_bytes(summary["measured"]["peak_rss_bytes"]), (setup.output_dir / "final").string()));
}

void eval_command(const Request& request, Communicator& communicator, Console& console) {
  Session session(request, communicator, console);
  const Setup& setup = session.setup();
  session.check(nullptr);
  together(communicator, [&] {
    if (communicator.rank() == 0) prepare_output_dir(setup.output_dir);
  });
  Engine& engine = session.start();

  Progress progress(console, /*steps=*/0, setup.logging_steps);
  const auto start = std::chrono::steady_clock::now();
  const Outcome outcome = engine.evaluate(*setup.data.eval, std::bind_front(&Progress::evaluating, &progress));
  progress.finish();
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  Json result = session.summary(outcome.traffic, 1, static_cast<double>(outcome.tokens) / took.count());
  result["eval_loss"] = outcome.loss;
  const Path path = setup.output_dir / "eval.json";
  if (communicator.rank() == 0) write_json(path, result);
  console.line(fmt::format("eval loss {:.6f} over {}, written to {}", outcome.loss, counted(outcome.targets, "target"),
                           path.string()));
}

void plan_command(const Request& request, Communicator& communicator, Console& console) {
  const int cores = share_cores(communicator).threads * static_cast<int>(communicator.neighbours().size());
  together(communicator, [&] {
    if (communicator.rank() != 0) return;
    // Rank 0 is the largest: it alone stages what is saved.
    const Setup setup(request, 0, request.planned_ranks, std::max(1, cores / request.planned_ranks));
    const Forecast planned = forecast(*setup.job);
    check_memory(setup, planned.memory, std::nullopt);
    if (request.json)
      return console.line(plan_json(setup, planned).dump(2, ' ', false, Json::error_handler_t::replace));
    console.line(fmt::format("{}\n{:<10} {}\n\n{}", describe_setup(setup), "traffic",
                             describe_traffic(*setup.job, planned.traffic), memory_table(planned.memory)));
  });
}

}  // namespace

void run_command(const Request& request, Communicator& communicator, Console& console) {
  switch (request.command) {
    case Command::train: return train_command(request, communicator, console);
    case Command::eval: return eval_command(request, communicator, console);
    case Command::plan: return plan_command(request, communicator, console);
  }
}

}  // namespace shardwise
