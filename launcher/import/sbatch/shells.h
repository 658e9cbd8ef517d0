#pragma once

// Writes `setup`, `command` and `teardown`, so that together they do what the script's one shell
// did.

#include "launcher/import/sbatch/handover.h"
#include "launcher/import/sbatch/launch.h"

namespace sgang::import::sbatch {

class Shells {
 public:
  // `launch.before` is what is left for `setup`, and `first_lines` go before it.
  Shells(const Launch& launch, Statements on_exit, Words first_lines, Handover& handover,
         Script& script);

  // These three give text that ends with a line break, or none. Call `setup` last.
  std::string command(const std::string& line, bool restores_ranks);
  std::string teardown();
  std::string setup();

  // The statements of `launch.own`, as the line for command().
  std::string own_line() const;

 private:
  std::string finished_setup();

  const Launch& launch_;
  Statements on_exit_;
  Words first_lines_;
  Handover& handover_;
  Script& script_;
  Words options_;  // the `set` and `shopt` lines, which each shell needs
  Words limits_;   // the same for `ulimit` and `umask`
  bool stops_at_failure_ = false;
  bool may_exit_ = false;  // with 0, before the launch
};

}  // namespace sgang::import::sbatch
