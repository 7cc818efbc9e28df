#include "launch/commands/diagnostics.h"

#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {

Diagnostics::Diagnostics(const std::vector<std::string>& assignments, const char* command, Communicator& communicator)
    : cores(share_cores(communicator)),
      settings(compute_together(communicator, [&] { return Settings(std::vector<std::string>{}, assignments); })),
      hardware(claim_hardware(settings, installed_cuda(), communicator)),
      threads(static_cast<int>(settings.machine.threads.value_or(cores.threads))),
      back_end(hardware, threads, communicator, read_stall_timeout(settings)) {
  communicator.set_timeout(read_stall_timeout(settings));
  fail_together(communicator, [&] {
    const MachineSettings& machine = settings.machine;
    std::vector<std::string> unused;
    for (const auto& [key, entry] : *settings.entries) {
      const bool is_read =
          key == machine.device.key() || key == machine.threads.key() || key == machine.stall_timeout.key();
      if (entry.is_stated() && !is_read) unused.push_back(entry.spelling);
    }
    if (!unused.empty()) refuse("{} takes only device, threads and stall_timeout, not {}.", command, listed(unused));
  });
}

}  // namespace shardwise
