// `shardwise cache`: says where the cache of tokenised files is and how large, or empties it.
#include <fmt/format.h>

#include "data/files/cache_folder.h"
#include "launch/commands/commands.h"
#include "runtime/io/text.h"

namespace shardwise {

void cache_command(const CacheOptions& options, Console& console) {
  const Path folder = options.folder.empty() ? default_cache() : Path(options.folder);
  if (std::error_code ignored; !options.folder.empty() && !is_directory(folder, ignored))
    refuse("--dir is {}, but there is no such folder.", folder.string());
  CacheContents contents = inspect_cache(folder);
  if (options.clears) {
    clear_cache(folder);
    const CacheContents before = std::exchange(contents, inspect_cache(folder));
    console.line(
        fmt::format("Removed {}.{}", format_bytes(before.bytes - contents.bytes),
                    contents.tokenised_files > 0 ? " The rest is in use by a run, or is another user's." : ""));
  }
  console.line(fmt::format("{} holds {}, in {}.", folder.string(), counted(contents.tokenised_files, "tokenised file"),
                           format_bytes(contents.bytes)));
}

}  // namespace shardwise
