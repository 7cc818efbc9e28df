// `shardwise schema`: the table of keys, for an editor or for the manual.
#include "launch/config/schema.h"

#include "launch/commands/commands.h"

namespace shardwise {

void schema_command(const Request& request, int /*cores*/, Console& console) {
  console.line(request.markdown ? key_reference() : json_text(config_schema(), /*indent=*/2));
}

}  // namespace shardwise
