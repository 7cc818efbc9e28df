// Writes numbers as TensorBoard reads them. The few fields needed are encoded here, to spare a dependency on protobuf.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/io/file.h"

namespace shardwise {

class EventFile {
 public:
  // A new file in `folder`. If `resumed_at` is above 0, readers drop what earlier files hold for later steps.
  EventFile(const Path& folder, int64_t resumed_at);

  void write(const std::string& tag, int64_t step, double value) const;

 private:
  void write_event(int64_t step, const std::string& content) const;

  File file_;
};

}  // namespace shardwise
