#include "launch/commands/diagnostics.h"

#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {

Testbed::Testbed(const Request& request, const char* command, Communicator& communicator)
    : cores(share_cores(communicator)),
      settings(read_settings(request, communicator)),
      hardware(claim_hardware(settings, installed_cuda(), communicator)),
      threads(settings.get("threads", cores.threads)),
      back_end(hardware, threads, communicator, read_stall_timeout(settings)) {
  communicator.set_patience(read_stall_timeout(settings));
  together(communicator, [&] {
    const std::vector<std::string> unused = settings.keys_without_effect();
    if (!unused.empty()) refuse("{} takes only device, threads and stall_timeout, not {}.", command, listed(unused));
  });
}

}  // namespace shardwise
