#pragma once

// What a program's exit means: that it is done, the first failure, or a consequence of another.

#include "launcher/supervisor/core/slots.h"

namespace sgang::supervisor {

// The failure of one rank's program or agent.
struct Failure {
  int rank = 0;
  std::string what;    // "was killed by SIGKILL"
  std::string reason;  // with the rank's name, its node and its last lines
  int code = exit_failure;
  std::string fatal;         // why starting again would not help, if the program has said so
  bool of_program = false;   // and not of its agent
  bool lost_node = false;    // nothing has come from its node
  bool evicted = false;      // its agent lives, and has to be told to end it
  bool consequence = false;  // it looks like the result of a peer's failure
  bool doubtful = false;     // Slurm does the same to a job that it is ending

  Ending ending() const { return {Ending::Kind::failed, reason, code, doubtful}; }
};

inline bool succeeded(const protocol::Exited& exit) { return exit.code == 0 && exit.signal == 0; }

Failure program_failure(const Slot& slot, const protocol::Exited& exit, bool engine);
Failure agent_failure(const Slot& slot, const std::string& what, bool lost_node);

// Picks the failure to blame among those that come together. The rank that failed first is often
// not the first to exit: its peers see its connections close while it is still cleaning up.
class FirstFailure {
 public:
  // How long a consequence waits for its cause to be reported.
  static constexpr Duration patience = 5s;

  void add(Failure failure, Time now);
  const std::vector<Failure>& all() const { return all_; }
  // The one to blame so far. There must be one.
  const Failure& blamed() const { return all_[blamed_]; }
  // Until when another may take the blame from it.
  Time open_until() const { return blamed().consequence ? first_ + patience : first_; }

 private:
  std::vector<Failure> all_;
  size_t blamed_ = 0;
  Time first_;
};

}  // namespace sgang::supervisor
