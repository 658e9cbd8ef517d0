#pragma once

#include <poll.h>

#include <initializer_list>
#include <vector>

#include "base/fd.h"

namespace sgang::process {

// Turns signals into input for an event loop. Make it before any thread, which inherits the block.
// SIGPIPE is blocked too, so that a closed stream is an error and not a death.
class Signals {
 public:
  struct Received {
    int number = 0;
    bool from_terminal = false;  // and so sent to the whole foreground group
  };

  Signals(std::initializer_list<int> numbers);

  // Whether this thread has that signal blocked, as it has under a Signals that takes it.
  static bool holds(int number);

  pollfd interest() const { return {fd_.get(), POLLIN, 0}; }
  std::vector<Received> take();
  // Blocks until there is one, or `timeout_ms` has passed.
  std::vector<Received> wait(int timeout_ms = -1);

 private:
  Fd fd_;
};

}  // namespace sgang::process
