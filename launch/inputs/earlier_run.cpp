#include "launch/inputs/earlier_run.h"

#include <algorithm>
#include <charconv>

#include "sharding/training/checkpoint.h"

namespace shardwise {
namespace {

constexpr std::string_view checkpoint_prefix = "checkpoint-";

std::optional<EarlierRun> run_of_checkpoint(const Path& folder) {
  try {
    const Path chat = folder / "chat_template.jinja";
    return EarlierRun{true, read_run_notes(Checkpoint(folder).notes()), exists(chat) ? read_text(chat) : ""};
  } catch (const InputError&) {
    return std::nullopt;  // resuming reports what is wrong with it
  }
}

EarlierRun run_to_resume(const Path& output_dir, const Json& resume) {
  if (resume == false) return {};
  std::optional<EarlierRun> own;
  const std::vector<int64_t> steps = checkpoint_steps(output_dir);
  for (auto step = steps.rbegin(); step != steps.rend() && !own; ++step)
    own = run_of_checkpoint(checkpoint_path(output_dir, *step));
  if (resume.is_string() && (!own || own->notes.origin != resume.get<std::string>()))
    return run_of_checkpoint(resume.get<std::string>()).value_or(EarlierRun{});
  if (own) return *own;
  const Json summary = read_run_file(output_dir / "summary.json");
  return summary.empty() ? EarlierRun{} : EarlierRun{true, notes_in_summary(summary)};
}

}  // namespace

EarlierRun find_earlier_run(const Settings& settings) {
  const Path folder = *settings.output_dir;
  EarlierRun earlier = run_to_resume(folder, *settings.saving.resume_from_checkpoint);
  earlier.resolved_config = read_run_file(folder / resolved_config_name);
  return earlier;
}

Path checkpoint_path(const Path& output_dir, int64_t step) {
  return output_dir / fmt::format("{}{}", checkpoint_prefix, step);
}

std::optional<int64_t> checkpoint_step_in(const std::string& name, std::string_view suffix) {
  if (!name.starts_with(checkpoint_prefix)) return std::nullopt;
  int64_t step = 0;
  std::from_chars(name.data() + checkpoint_prefix.size(), name.data() + name.size(), step);
  return name == fmt::format("{}{}{}", checkpoint_prefix, step, suffix) ? std::optional(step) : std::nullopt;
}

std::vector<int64_t> checkpoint_steps(const Path& output_dir) {
  std::vector<int64_t> steps;
  std::error_code missing;
  for (const Path& path : std::filesystem::directory_iterator(output_dir, missing)) {
    if (const std::optional<int64_t> step = checkpoint_step_in(path.filename())) steps.push_back(*step);
  }
  std::ranges::sort(steps);
  return steps;
}

Json read_run_file(const Path& path) {
  std::error_code missing;
  const Json values = is_regular_file(path, missing) ? parse_own_json_or_null(read_file(path, 64 << 20)) : Json();
  return values.is_object() ? values : Json::object();
}

}  // namespace shardwise
