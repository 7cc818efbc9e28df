// Runs the built program, or the one that TEST_PROGRAM names, as a user would, and reads what it wrote.
#pragma once

#include <string>
#include <vector>

#include "runtime/io/json.h"
#include "support/folders.h"

namespace shardwise {

using Words = std::vector<std::string>;

struct Exit {
  int status = 0;
  std::string output;  // both streams
};

// In the fixtures' folder, under a time limit, and with no GPU in sight unless one is tested.
Exit run_process(const Words& command);
// The command that starts `ranks` ranks. For 0 there is no launcher.
Words launcher(int ranks, const Words& mpirun_flags = {"--bind-to", "none"});
// Ranks of which one runs the shell commands `prelude` before the program. They may change "$@".
Words launcher_with_odd_rank(const std::string& prelude, const Words& mpirun_flags = {}, int ranks = 2, int odd = 0);

// A rank for each letter, which names the host that it takes itself to be on.
Words launcher_on_hosts(const std::string& hosts);

// One step at a rate that moves only weights of 0, so that a run's weights come out as they went in.
inline Words one_negligible_step() { return {"optimizer.params.lr=1e-30", "scheduler=null", "max_steps=1"}; }

Words operator+(Words first, const Words& second);

std::vector<Json> lines_of(const Path& path);
int occurrences(const std::string& text, const std::string& part);

void require_success(const Exit& exit);
// Status 2, and one error that has all the parts.
void check_refused(const Exit& exit, std::initializer_list<std::string> parts);

// One command with a fresh output_dir.
struct ProgramRun {
  ProgramRun(int ranks, const Words& arguments, const Words& assignments = {});
  ProgramRun(const Words& launch, const Words& arguments, const Words& assignments);

  // These three require that it ended well.
  std::vector<Json> metrics() const;
  Json json(const char* name) const;
  SavedTensors weights() const;

  Scratch scratch;
  Path folder = scratch / "out";
  Exit exit;
};

}  // namespace shardwise
