// What every call from another program into the library is wrapped in.
#pragma once

#include "launch/run/process_setup.h"
#include "launch/trainer.h"
#include "runtime/cpu/cores.h"
#include "runtime/error.h"

namespace shardwise {

// Turns any exception into an Error. `is_broken` is set if other ranks may not know of it.
template <class Call>
auto with_public_errors(bool has_other_ranks, bool& is_broken, const Call& call) {
  const SignalKeeper signals;
  const AffinityKeeper affinity;
  ignore_output_signals();
  try {
    return call();
  } catch (const SharedError& error) {
    throw Error(error.what(), error.bad_input(), /*on_all_ranks=*/true);
  } catch (const std::exception& error) {
    is_broken = has_other_ranks;
    throw Error(error.what(), dynamic_cast<const InputError*>(&error) != nullptr, /*on_all_ranks=*/!has_other_ranks);
  }
}

}  // namespace shardwise
