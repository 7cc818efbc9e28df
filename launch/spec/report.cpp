#include "launch/spec/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <sstream>

#include "launch/config/shipped.h"
#include "launch/inputs/sample_text.h"
#include "launch/spec/sharing_config.h"
#include "runtime/cuda/flash_limits.h"
#include "runtime/io/text.h"
#include "sharding/optimizer/matrix_owners.h"
#include "sharding/packing.h"

namespace shardwise {
namespace {

std::string describe_weights(const OpenModel& model, uint64_t seed) {
  const ModelSource& source = model.source;
  if (source.checkpoint && !source.note) return source.checkpoint->folder().string();
  return (source.base ? source.base->string() : fmt::format("fresh, from seed {}", model.base_note(seed).seed)) +
         (source.trained ? ", with " + source.trained->string() : "");
}

std::string describe_evaluation_sets(const Data& data) {
  if (data.eval_names.empty()) return data.eval->summary();
  std::istringstream lines(data.eval->summary());
  std::string text;
  for (const std::string& name : data.eval_names) {
    std::string line;
    std::getline(lines, line);
    text += fmt::format("{}: {}\n", name, line);
  }
  return text;
}

// Empty for the tasks that the model's own line shows.
std::string describe_task(const RunSpec& spec) {
  const ModelDescription& description = spec.model.description;
  const TaskSettings& keys = spec.settings.task;
  if (has_task(description.model, dpo_task)) {
    const char* usual = spec.mode == Mode::train ? "the starting weights" : "the base";
    return fmt::format("DPO with beta {:g} and the loss {}, against {}", *keys.beta,
                       listed(keys.loss_type.value_or({"sigmoid"}), "and"),
                       spec.reference ? spec.reference->string() : usual);
  }
  if (has_task(description.model, reward_task)) return "a reward model";
  std::vector<std::string> labels = description.labels;
  if (labels.size() < 2) return labels.empty() ? "" : "regression";
  const std::string count = fmt::format("classification into {} classes", format_count(std::ssize(labels)));
  return labels.size() > 8 || labels.front() == "LABEL_0" ? count : count + ": " + listed(labels, "and");
}

// Empty for plain AdamW.
std::string describe_optimizer(const Job& job) {
  const std::string name = job.optimizer->name();
  const MatrixWork work = matrix_work(job);
  if (work.matrices == 0) return name == "AdamW" ? "" : name;
  return fmt::format(
      "{} for {} matrices, at {:.3g} GFLOP a step{}", name, format_count(work.matrices), work.flops / 1e9,
      job.ranks > 1
          ? fmt::format(". The busiest rank has {:.2f} times the mean", work.busiest_flops * job.ranks / work.flops)
          : "");
}

std::string describe_tuning(const OpenModel& model) {
  const TuningSpec& tuning = model.tuning;
  const int64_t trained = model.tuned.trained_parameter_count();
  std::string text =
      fmt::format("{} parameters trained ({:.3g}%)", format_count(trained),
                  100 * static_cast<double>(trained) / static_cast<double>(model.tuned.parameter_count()));
  if (tuning.adapter) {
    text += fmt::format(": LoRA of rank {} and scale {:g} on {}", tuning.lora.rank, tuning.lora.scale(),
                        counted(std::ssize(tuning.adapted), "layer"));
    if (!tuning.adapter->modules_to_save.empty())
      text += ", and all of " + listed(tuning.adapter->modules_to_save, "and");
    if (tuning.unties_head) text += ", which unties the head";
    if (tuning.adapter->target_parameters.empty() &&
        std::ranges::any_of(projections_of(model.description.model), &Projection::experts))
      text += "; the experts get none without lora.target_parameters";
  }
  if (!tuning.quantized.empty())
    text += fmt::format("; {} in NF4", counted(std::ssize(tuning.quantized), "frozen layer"));
  return text;
}

// Empty where matrices are multiplied in their own type.
std::string describe_factors(const Hardware& hardware, const Precision& precision) {
  if (hardware.gpu) return precision.tf32 ? "TF32" : "";
  switch (hardware.cpu.arithmetic(precision.type, precision.tf32)) {
    case Arithmetic::fp32: return precision.type == DType::fp32 ? "" : "converted to fp32";
    case Arithmetic::int16: return "tf32: scaled int16";
    case Arithmetic::int16_vnni: return "tf32: scaled int16 with VNNI";
    case Arithmetic::bf16:
    case Arithmetic::library: break;
  }
  return "";
}

std::string describe_precision(const RunSpec& spec) {
  const Strategy& strategy = spec.job->strategy;
  const LossScaling& scaling = spec.training.settings.loss_scaling;
  std::string text(name_of(strategy.precision.type));
  if (const std::string factors = describe_factors(spec.platform.hardware, strategy.precision); !factors.empty())
    text += fmt::format(" ({} for matrix multiplications)", factors);
  if (spec.job->mode() == Mode::evaluate) return text;
  if (strategy.precision.master_type == DType::bf16) {
    text += strategy.precision.moment_type == DType::bf16 ? ", bf16 master weights, gradient sums and moments"
                                                          : ", bf16 master weights and gradient sums";
  } else if (strategy.precision.type != DType::fp32) {
    text += ", fp32 master weights";
  }
  if (strategy.precision.type == DType::fp16) {
    text += fmt::format(", {} {}", scaling.dynamic ? "dynamic loss scale from" : "fixed loss scale", scaling.initial);
  }
  if (spec.job->ranks > 1 || strategy.reproducible)
    text += fmt::format(", gradients sent in {}", name_of(strategy.precision.communication_type));
  return text;
}

// Empty for our own flash attention, and on the CPU.
std::string describe_attention(const RunSpec& spec, int kernel_architecture) {
  const int64_t head_size = spec.job->model.largest_attention().head_size;
  if (!spec.platform.hardware.gpu || head_size == 0) return "";
  if (spec.job->strategy.attention_kernel == AttentionKernel::cudnn) return "cuDNN's";
  const std::string_view obstacle =
      cuda::flash_obstacle(spec.job->strategy.precision.type, head_size, kernel_architecture);
  return obstacle.empty() ? "" : fmt::format("the slower kind, a row at a time, since {}", obstacle);
}

std::string describe_batch(const RunSpec& spec) {
  const Job& job = *spec.job;
  const Strategy& strategy = job.strategy;
  const std::string steps = spec.training.steps ? ", " + counted(*spec.training.steps, "step") : "";
  if (strategy.packs()) {
    const std::string rounds =
        fmt::format("{} x micro-batches of up to {} tokens", counted(job.ranks, "rank"), strategy.batch.token_budget);
    if (job.mode() == Mode::evaluate)
      return fmt::format("{}, sequence length {}", rounds, strategy.batch.sequence_length);
    return fmt::format("{}, packed into {}: usually {} on a rank and at most {}, sequence length {}{}",
                       job.batch_size(), rounds, usual_step(strategy, job.ranks).batch.accumulation,
                       strategy.batch.accumulation, strategy.batch.sequence_length, steps);
  }
  const std::string rows = fmt::format("{} x micro-batch {}", counted(job.ranks, "rank"), strategy.batch.micro_batch);
  if (job.mode() == Mode::evaluate) return fmt::format("{}, sequence length {}", rows, strategy.batch.sequence_length);
  return fmt::format("{} = {} x accumulation {}, sequence length {}{}", job.batch_size(), rows,
                     strategy.batch.accumulation, strategy.batch.sequence_length, steps);
}

std::string describe_learning_rate(const LearningRateSchedule& schedule) {
  using Shape = LearningRateSchedule::Shape;
  if (const std::optional<TrainerSchedule>& trainer = schedule.trainer) {
    return fmt::format("peak {:g} after a warm-up of {}, on the Trainer's {} schedule", schedule.peak,
                       counted(schedule.warmup_steps, "step"),
                       trainer_schedule_names.at(static_cast<size_t>(trainer->kind)));
  }
  if (schedule.shape == Shape::constant) return fmt::format("{:g}, constant", schedule.peak);
  const std::string warmup =
      fmt::format("peak {:g} after a {} warm-up of {} steps, then ", schedule.peak,
                  schedule.linear_warmup ? "linear" : "logarithmic", std::max<int64_t>(2, schedule.warmup_steps));
  if (schedule.shape == Shape::warmup) return warmup + "constant";
  return fmt::format("{}{} to {:g} at {}", warmup,
                     schedule.shape == Shape::warmup_cosine ? "cosine decay" : "linear decay", schedule.end,
                     schedule.total_steps > 0 ? fmt::format("step {}", schedule.total_steps) : "the last step");
}

std::string describe_recompute(const std::vector<Recompute>& levels) {
  std::vector<std::string> parts;
  for (int level = 4; level >= 0; --level) {
    const auto blocks = std::ranges::count(levels, static_cast<Recompute>(level));
    if (blocks == std::ssize(levels)) return fmt::format("recompute level {}", level);
    if (blocks > 0) parts.push_back(fmt::format("{} in {}", level, counted(blocks, "block")));
  }
  return "recompute level " + listed(parts, "and");
}

// "optimizer and 40% of the parameters on the host", and the same for the disk.
std::string describe_offload(const Strategy& strategy, bool trains) {
  std::vector<std::string> on_host;
  std::vector<std::string> on_disk;
  const auto add = [](std::vector<std::string>& names, const char* name, double share) {
    if (share > 0) names.push_back(share == 1 ? name : fmt::format("{:.3g}% of the {}", 100 * share, name));
  };
  const auto add_both = [&](const char* name, const OffloadShares& shares) {
    add(on_host, name, shares.offloaded - shares.on_disk);
    add(on_disk, name, shares.on_disk);
  };
  if (strategy.offload.optimizer && trains) add_both("optimizer", strategy.offload.optimizer_shares);
  if (strategy.offload.parameters) add_both("parameters", strategy.offload.parameter_shares);
  if (strategy.offload.activations && trains) on_host.emplace_back("block inputs");
  return (on_host.empty() ? "" : fmt::format(", {} on the host", listed(on_host, "and"))) +
         (on_disk.empty() ? "" : fmt::format(", {} on the disk", listed(on_disk, "and")));
}

std::string describe_tiles(const Strategy& strategy) {
  return strategy.tile_tokens > 0 ? ", MLP in tiles of " + counted(strategy.tile_tokens, "token") : "";
}

std::string describe_stage(const Strategy& strategy) {
  const bool has_groups = strategy.stage >= 2 && strategy.shard_ranks > 0;
  return fmt::format("stage {}{}", strategy.stage,
                     has_groups ? " in groups of " + counted(strategy.shard_ranks, "rank") : "");
}

std::string describe_strategy(const Job& job) {
  const Strategy& strategy = job.strategy;
  const bool trains = job.mode() == Mode::train;
  std::string text =
      fmt::format("{}, {}", describe_stage(strategy),
                  counted(std::ssize(job.layout.buckets), strategy.tensor_fusion ? "fused bucket" : "unfused tensor"));
  if (trains) text += ", " + describe_recompute(strategy.recompute);
  if (strategy.reproducible && trains) text += ", reproducible";
  if (strategy.batch.wave > 1) text += fmt::format(", waves of {}", strategy.batch.wave);
  text += describe_tiles(strategy) + describe_offload(strategy, trains);
  return strategy.save_in_background ? text + ", saves in the background" : text;
}

std::string describe_speed(const RunSpec& spec, double seconds) {
  const int64_t steps = spec.job->mode() == Mode::train ? spec.training.steps.value_or(0) - spec.start.step : 0;
  return fmt::format(
      "{} a {}, {} tokens/s{}, for {}{}", format_seconds(seconds), spec.job->mode() == Mode::train ? "step" : "wave",
      format_count(std::llround(tokens_of(*spec.job) / seconds)), describe_mfu(spec, tokens_of(*spec.job) / seconds),
      spec.platform.figures.name,
      steps > 0
          ? fmt::format("; {} for {}", format_duration(seconds * static_cast<double>(steps)), counted(steps, "step"))
          : "");
}

// The model FLOPs, which leave out what is recomputed.
double flops_per_token(const Job& job, int64_t row_length) {
  double flops = 0;
  for (const auto& unit : job.model.units) {
    const auto of = [&](Phase phase) { return unit->flops_per_token(phase, Recompute::none, row_length); };
    const bool has_backward = &unit - job.model.units.data() >= job.layout.first_trained_unit;
    flops += job.mode() == Mode::evaluate
                 ? of(Phase::evaluate)
                 : (has_backward ? of(Phase::backward) : 0) + (unit == job.model.units.back() ? 0 : of(Phase::forward));
  }
  return flops;
}

std::string bar(int64_t bytes, int64_t longest) {
  constexpr double eighths_in_longest = 40 * 8;
  constexpr std::array fractions{"", "▏", "▎", "▍", "▌", "▋", "▊", "▉"};
  auto eighths = static_cast<int64_t>(eighths_in_longest * static_cast<double>(bytes) / static_cast<double>(longest));
  if (bytes > 0) eighths = std::max<int64_t>(1, eighths);
  std::string text;
  for (; eighths >= 8; eighths -= 8) text += "█";
  return text + fractions.at(eighths);
}

}  // namespace

std::string report_row(std::string_view label, std::string_view text) { return fmt::format("{:<10} {}", label, text); }

std::string describe_run(const RunSpec& spec, int kernel_architecture) {
  std::string text;
  const auto row = [&](std::string_view label, const std::string& value) {
    std::istringstream lines(value);
    for (std::string line; std::getline(lines, line); label = "")
      text += (text.empty() ? "" : "\n") + report_row(label, line);
  };
  const OpenModel& model = spec.model;
  const Data& data = spec.data;
  const Platform& platform = spec.platform;
  const TrainingSettings& settings = spec.training.settings;
  const std::vector<std::string> files = spec.settings.files();
  if (std::ranges::any_of(files, [](const std::string& file) { return shipped_config_text(file).has_value(); }))
    row("configs", listed(files, "and"));
  row("model", model.description.summary);
  row("task", describe_task(spec));
  row("weights", spec.command == Command::session && !model.source.base ? "the program's"
                                                                        : describe_weights(model, settings.seed));
  if (model.has_frozen_tensors()) row("tuning", describe_tuning(model));
  if (data.train) row("train", data.train->summary() + (data.shuffle ? ", shuffled" : ""));
  if (data.eval) row("eval", describe_evaluation_sets(data));
  if (const Dataset* set = data.shown_set(); set != nullptr && set->is_worth_showing())
    row("sample", show_sample(*set, model.tuned, data.text->loaded_tokenizer()) +
                      (model.description.predicts_tokens() ? "  (⟦targets⟧)" : ""));
  if (!data.notes.ignored_fields.empty()) row("ignored", describe_ignored_fields(data.notes));
  row("device", fmt::format("{}, {} x {}{}", platform.hardware.describe(), counted(platform.ranks, "rank"),
                            counted(platform.threads, "thread"),
                            platform.hosts.count() > 1 ? " on " + counted(platform.hosts.count(), "host") : ""));
  if (!platform.hardware.reason.empty()) row("", "chosen since " + platform.hardware.reason);
  row("precision", describe_precision(spec));
  row("attention", describe_attention(spec, kernel_architecture));
  row("batch", describe_batch(spec));
  if (spec.job->strategy.shares_prefixes) {
    row("prefixes", data.shown_set() == nullptr
                        ? "the common starts of rows are computed once"
                        : fmt::format("the common starts of rows are computed once, which saves {:.0f}% of the tokens",
                                      100 * saved_share(*spec.job, spec.settings, data)));
  }
  if (spec.job->mode() == Mode::train) row("optimizer", describe_optimizer(*spec.job));
  if (spec.job->mode() == Mode::train) row("lr", describe_learning_rate(settings.schedule));
  row("strategy", describe_strategy(*spec.job));
  if (const std::optional<double> seconds = spec.predicted_step()) row("predicted", describe_speed(spec, *seconds));
  row("planner", spec.explanation);
  if (const auto keys = spec.resolved.keys_without_effect(); !keys.empty()) row("no effect", listed(keys, "and"));
  return text;
}

std::string describe_ignored_fields(const DataNotes& notes) {
  const std::set<std::string>& fields = notes.ignored_fields;
  return fmt::format("the field{} {}", fields.size() > 1 ? "s" : "", listed({fields.begin(), fields.end()}, "and"));
}

std::string describe_choice(const Strategy& strategy) {
  const std::string batch =
      strategy.packs() ? fmt::format("micro-batches of {} tokens", strategy.batch.token_budget)
                       : fmt::format("micro-batch {} x {}", strategy.batch.micro_batch, strategy.batch.accumulation);
  return fmt::format("{}, {} in waves of {}, {}{}", describe_stage(strategy), batch, strategy.batch.wave,
                     describe_recompute(strategy.recompute),
                     describe_tiles(strategy) + describe_offload(strategy, true));
}

std::string memory_table(const MemoryUse& memory) {
  const int64_t longest = std::ranges::max(memory.spaces, {}, &SpaceUse::arena_bytes).arena_bytes;
  std::string text;
  const auto row = [&](const std::string& label, int64_t bytes) {
    text += fmt::format("{:<14}{:>11}  {}\n", label, format_bytes(bytes), bar(bytes, longest));
  };
  for (const Space space : all_spaces) {
    if (memory[space].arena_bytes == 0) continue;
    row(fmt::format("{} arena", name_of(space)), memory[space].arena_bytes);
    for (size_t purpose = 0; purpose < purpose_count; ++purpose) {
      const int64_t bytes = memory[space].peaks[purpose];
      if (bytes > 0) row(fmt::format("  {}", name_of(static_cast<Purpose>(purpose))), bytes);
    }
    if (memory[space].outside_bytes > 0) row("    in PyTorch", memory[space].outside_bytes);
  }
  return text + "Per rank. Each part is its own peak; parts that peak at different times share memory.";
}

std::string arena_sizes(const MemoryUse& memory) {
  const int64_t disk = memory[Space::disk].arena_bytes;
  return fmt::format("device {} + host {}{}", format_bytes(memory[Space::device].arena_bytes),
                     format_bytes(memory[Space::host].arena_bytes), disk > 0 ? " + disk " + format_bytes(disk) : "");
}

std::string describe_plan_bytes(const Forecast& forecast) {
  constexpr int64_t worth_a_word = 16 << 20;
  if (forecast.plan_bytes < worth_a_word) return "";
  return fmt::format(", and the plan itself takes about {} of host memory, which grows with accumulation_wave",
                     format_bytes(forecast.plan_bytes));
}

std::optional<double> mfu_at(const Job& job, const Platform& platform, double tokens_per_second) {
  const std::optional<double> peak = platform.peak_flops_per_s(job.strategy);
  if (!peak) return std::nullopt;
  // Tokens that are shared cost nothing.
  Strategy apart = job.strategy;
  apart.shares_prefixes = false;
  const Strategy usual = usual_step(job.strategy, job.ranks);
  const double computed = static_cast<double>(usual.micro_batch_tokens()) /
                          static_cast<double>(usual_step(apart, job.ranks).micro_batch_tokens());
  return tokens_per_second * computed * flops_per_token(job, usual.batch.sequence_length) / *peak;
}

std::string describe_mfu(const RunSpec& spec, double tokens_per_second) {
  const std::optional<double> share = mfu_at(*spec.job, spec.platform, tokens_per_second);
  return share ? fmt::format(" ({:.0f}% MFU)", 100 * *share) : "";
}

std::string describe_traffic(const Job& job, const Forecast& forecast) {
  return fmt::format(
      "{} and {} sent, per rank and {}{}", counted(forecast.traffic.collectives, "collective"),
      format_bytes(forecast.traffic.bytes_sent), job.mode() == Mode::train ? "step" : "wave",
      job.hosts.count() > 1 ? fmt::format("; {} leave a host", format_bytes(forecast.bytes_leaving_host)) : "");
}

std::string describe_disk_traffic(const RunSpec& spec, const DiskTraffic& traffic) {
  const bool trains = spec.job->mode() == Mode::train;
  std::string text = fmt::format("{} read and {} written, per rank and {}", format_bytes(traffic.read),
                                 format_bytes(traffic.written), trains ? "step" : "wave");
  if (traffic.written == 0) return text;
  // Makers state a drive's endurance in decimal terabytes.
  const Deployment deployment = spec.platform.deployment(spec.job->strategy);
  const double ranks = std::min(deployment.ranks, deployment.machine.ranks_per_host);
  const double per_day = 86400 / predict_step(*spec.job, deployment) * ranks * static_cast<double>(traffic.written);
  return fmt::format("{}. At the predicted speed, a host writes {:.1f} TB a day", text, per_day / 1e12);
}

double tokens_of(const Job& job) {
  const Strategy usual = usual_step(job.strategy, job.ranks);
  return static_cast<double>(usual.micro_batch_tokens() * job.ranks *
                             (job.mode() == Mode::train ? usual.batch.accumulation : usual.batch.wave));
}

Json plan_json(const RunSpec& spec, const Forecast& forecast) {
  Json plan = {{"parameters", spec.model.description.model.parameter_count()},
               {"trained_parameters", spec.job->mode() == Mode::train ? spec.job->model.trained_parameter_count() : 0},
               {"collectives_per_step", forecast.traffic.collectives},
               {"bytes_sent_per_step", forecast.traffic.bytes_sent},
               {"bytes_leaving_host_per_step", forecast.bytes_leaving_host},
               {"disk_bytes_read_per_step", forecast.disk_traffic.read},
               {"disk_bytes_written_per_step", forecast.disk_traffic.written},
               {"flops_per_token", flops_per_token(*spec.job, spec.job->strategy.batch.sequence_length)},
               {"predicted_step_s", nullptr},
               {"predicted_mfu", nullptr},
               {"config", spec.resolved.values}};
  if (const MatrixWork work = matrix_work(*spec.job); work.matrices > 0)
    plan["orthogonalisation"] = {
        {"matrices", work.matrices}, {"flops", work.flops}, {"busiest_rank_flops", work.busiest_flops}};
  if (const std::optional<double> seconds = spec.predicted_step()) {
    plan["predicted_step_s"] = *seconds;
    if (const std::optional<double> share = mfu_at(*spec.job, spec.platform, tokens_of(*spec.job) / *seconds))
      plan["predicted_mfu"] = *share;
  }
  for (const Space space : all_spaces) {
    const std::string name(name_of(space));
    plan[fmt::format("{}_bytes", name)] = forecast.memory[space].arena_bytes;
    for (size_t purpose = 0; purpose < purpose_count; ++purpose) {
      plan[name][std::string(name_of(static_cast<Purpose>(purpose)))] = forecast.memory[space].peaks[purpose];
    }
  }
  return plan;
}

}  // namespace shardwise
