#pragma once

#include <poll.h>

#include <list>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"

namespace sgang::web {

// Listens on loopback, and reads requests with no thread for each. Every user of a login node can
// connect, so a connection that is slow, silent or endless must cost the others nothing.
class Reception {
 public:
  struct Request {
    Fd connection;  // does not block
    std::string text;
  };

  // With 0, on any port that is free.
  explicit Reception(int port);
  int port() const;

  // Returns the requests that have become whole, after waiting for one until `deadline` or until
  // `also` is ready.
  std::vector<Request> wait(Clock::time_point deadline, pollfd also);

 private:
  struct Unfinished {
    Request request;
    Clock::time_point deadline;
  };
  // True if there is more to wait for.
  static bool read_more(Request& request, std::vector<Request>& whole);

  Fd listener_;
  std::list<Unfinished> unfinished_;  // the oldest first
};

}  // namespace sgang::web
