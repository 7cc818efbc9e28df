// Makes the folder of an export.
#pragma once

#include <functional>
#include <string>

#include "runtime/io/file.h"

namespace shardwise {

// Returns its absolute path. It refuses a name that is taken by anything but an empty folder.
Path new_folder_named(const std::string& name);

// A new folder appears whole or not at all. One that exists may be a mount point or the working directory, and so
// cannot be replaced: it gets its files one by one, and last the config that makes it a model.
void write_new_folder(const Path& target, const std::function<void(const Path&)>& fill);

}  // namespace shardwise
