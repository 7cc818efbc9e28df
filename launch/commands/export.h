// `shardwise export`: a checkpoint's master weights as a Hugging Face folder, a slice at a time.
#pragma once

#include "launch/output/console.h"
#include "runtime/io/file.h"

namespace shardwise {

void export_command(const Path& checkpoint_folder, Path target, Console& console);

}  // namespace shardwise
