// `shardwise schema`: the table of keys, for an editor or for the manual.
#include "launch/config/schema.h"

#include "launch/commands/commands.h"

namespace shardwise {

void schema_command(bool markdown, Console& console) {
  console.line(markdown ? key_reference() : json_text(config_schema(), /*indent=*/2));
  console.check_written();
}

}  // namespace shardwise
