#include "launch/config/entry.h"

#include "runtime/error.h"

namespace shardwise {

std::string Entry::place() const { return line > 0 ? fmt::format("{}: line {}", origin, line) : origin; }

std::string Entry::statement() const {
  if (!is_stated()) return fmt::format("{}: {} is not set", origin, key);
  return fmt::format("{}: {}{} is {}", place(), key, spelling == key ? "" : fmt::format(" (from {})", spelling),
                     shown(value));
}

void Entry::reject(const std::string& rest) const { refuse("{}, but {}", statement(), rest); }

void Entry::reject_beside(const Entry& other) const {
  refuse("two keys for one setting disagree:\n  {}\n  {}\nKeep one, or make them agree.", statement(),
         other.statement());
}

}  // namespace shardwise
