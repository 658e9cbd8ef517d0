#pragma once

// The launchers that a command will start, as far as its text tells: behind wrappers, in variables
// and strings, and in script files. That sizes a job, and says who must run its command. What a
// launcher then does is decided when it starts: see launcher/rank/launch.

#include <set>

#include "launcher/command/launchers.h"

namespace sgang::spec {

struct FoundLaunch {
  Launcher launcher;
  // It is the command itself, or starts a command of its line. sgang puts itself before those.
  bool direct = false;
  bool literal = false;      // no variable was filled in
  bool conditional = false;  // it lies in an `if`, a loop or the like
  // Neither the hook nor a stand-in may see it start, as with `/opt/mpi/bin/mpirun` in a script.
  bool may_escape = false;
};

// A line or a file on the way to a launcher.
struct LaunchingScript {
  std::string text;
  std::set<size_t> launches;  // the offsets of its commands that lead to one
};

struct Launches {
  std::vector<FoundLaunch> all;
  std::vector<LaunchingScript> scripts;
  // It may start a program with no launcher instead, as a script that serves both ways.
  bool optional = false;
  // It asks which rank it is, and so was written to run in every rank.
  bool tests_rank = false;
  // It uses a rank's number that it has not set, which a command that runs once would not.
  bool reads_rank = false;
  bool sources_program = false;  // a file that it sources starts one
  // It may keep sgang's start-up hook from a launcher, as by replacing PYTHONPATH.
  bool hides_hook = false;
  bool starts_srun = false;

  bool all_direct() const;
  // The one with the most ranks.
  const FoundLaunch& largest() const;
};

struct SearchSetting {
  Environment environment;
  bool complete = false;  // no other variable will be set, but those of a rank's place
  FileReader read;
};

// `command.arguments` have been expanded, and a word with "$" in it is not known.
Launches find_launches(const Command& command, SearchSetting setting);

inline constexpr std::string_view srun_in_rank =
    "the command runs in each rank already, so srun would wait for ever; leave it out";
// Whether an srun with these words would wait for the step that it is started from.
bool needs_own_step(const std::vector<std::string>& words);

}  // namespace sgang::spec
