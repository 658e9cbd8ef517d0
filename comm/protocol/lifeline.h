#pragma once

// Tells an agent of its program's death at once. The kernel reports an exit, and closes the
// sockets, only when it has freed the process's memory, which takes seconds if there is much.
// Before that it releases the process's robust mutexes. A lifeline is one, in a file beside the
// agent's socket.

#include <pthread.h>

#include <memory>

#include "base/file.h"

namespace sgang::protocol {

// One that could not be made or opened does nothing, and the death is then heard of later.
class Lifeline {
 public:
  Lifeline() = default;
  static Lifeline create(const fs::path& socket);
  static Lifeline open(const fs::path& socket);
  static fs::path path_beside(const fs::path& socket);

  // The program's side. One thread does both.
  void lock() const;
  void unlock() const;

  // The agent's side. Waits until it is let go, and says whether its holder has died.
  bool await_death() const;

 private:
  explicit Lifeline(const Fd& file);

  std::shared_ptr<pthread_mutex_t> mutex_;
};

}  // namespace sgang::protocol
