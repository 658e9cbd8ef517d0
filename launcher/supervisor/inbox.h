#pragma once

#include <poll.h>

#include <functional>
#include <future>
#include <list>
#include <mutex>

#include "base/fd.h"
#include "launcher/supervisor/core/events.h"

namespace sgang::supervisor {

// Brings events from other threads to the supervisor's loop. Whatever may block, on a file server
// or on slurmctld, runs in such a thread.
class Inbox {
 public:
  Inbox();

  // From any thread.
  void post(Event event);
  // Runs it in a thread of its own. An Error that it throws becomes a warning.
  void in_background(std::function<void()> work);
  void await_background() { threads_.clear(); }

  pollfd interest() const { return {bell_.get(), POLLIN, 0}; }
  std::vector<Event> take();

 private:
  Fd bell_;
  std::mutex mutex_;
  std::vector<Event> events_;
  std::list<std::future<void>> threads_;
};

}  // namespace sgang::supervisor
