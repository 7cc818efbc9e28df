#include "launch/run/new_folder.h"

#include <algorithm>

#include "models/hf/peft.h"
#include "runtime/error.h"

namespace shardwise {

Path new_folder_named(const std::string& name) {
  if (name.empty()) refuse("the name of the folder to make is empty.");
  Path target = weakly_canonical(absolute(Path(name)));
  if (!target.has_filename()) target = target.parent_path();
  if (exists(target) && !(is_directory(target) && is_empty(target)))
    refuse("{}: exists already. Name a new folder.", target.string());
  return target;
}

void write_new_folder(const Path& target, const std::function<void(const Path&)>& fill) {
  const bool is_there = exists(target);
  const Path partial = partial_name(is_there ? target / "export" : target);
  std::error_code error;
  if (!create_directories(partial, error)) {
    refuse("{}: {}.", partial.string(),
           error ? "cannot be made: " + error.message() : "is left from an export that did not finish. Remove it");
  }
  try {
    fill(partial);
    if (!is_there) return publish(partial, target);
    std::vector<Path> files(std::filesystem::directory_iterator(partial), {});
    std::ranges::partition(files, [](const Path& file) {
      return file.filename() != "config.json" && file.filename() != adapter_config_name;
    });
    for (const Path& file : files) publish(file, target / file.filename());
    remove(partial);
  } catch (const std::exception&) {
    remove_all(partial, error);
    throw;
  }
}

}  // namespace shardwise
