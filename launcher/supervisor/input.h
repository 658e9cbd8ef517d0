#pragma once

#include "launcher/process/process.h"

namespace sgang::supervisor {

// The standard input of the supervisor's sruns. They run in a process group of their own, so that
// Ctrl-C is the supervisor's to answer, and from there cannot read a terminal themselves.
class Input {
 public:
  // Without `wanted`, the ranks read nothing.
  explicit Input(bool wanted);

  int descriptor() const { return source_ ? source_.get() : STDIN_FILENO; }
  // Passes on what has been typed. It never blocks.
  void relay();

 private:
  Fd source_;
  Fd sink_;
};

}  // namespace sgang::supervisor
