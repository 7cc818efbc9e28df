#include "launch/commands/diagnostics.h"

#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {

Diagnostics::Diagnostics(const Request& request, const char* command, Communicator& communicator)
    : cores(share_cores(communicator)),
      config(compute_together(communicator, [&] { return Config(request.files, request.assignments); })),
      hardware(claim_hardware(config, installed_cuda(), communicator)),
      threads(config.get("threads", cores.threads)),
      back_end(hardware, threads, communicator, read_stall_timeout(config)) {
  communicator.set_timeout(read_stall_timeout(config));
  fail_together(communicator, [&] {
    const std::vector<std::string> unused = config.keys_without_effect();
    if (!unused.empty()) refuse("{} takes only device, threads and stall_timeout, not {}.", command, listed(unused));
  });
}

}  // namespace shardwise
