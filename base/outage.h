#pragma once

// A shared file system may fail every call for some seconds, and then work again.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"

namespace sgang {

// How long an outage is waited for: 30 s, or SGANG_OUTAGE_SECONDS.
Duration longest_outage();

// Whether the message gives a cause of the system's that an outage can bring about.
bool may_be_outage(const std::exception& error);

// An outage has lasted too long.
class Unreachable : public Error {
 public:
  using Error::Error;
};

// The pauses between tries, from the first failure on.
class Outage {
 public:
  explicit Outage(Duration patience = longest_outage()) : patience_(patience) {}
  // Sleeps until it is time for the next try. False, at once, if there is to be none.
  bool wait(std::string_view cause);

 private:
  Duration patience_;
  std::optional<Clock::time_point> deadline_;
  Duration pause_ = 50ms;
};

// Calls `work` until it does not fail as in an outage. Throws Unreachable with its last error.
template <typename Work>
auto outlast_outage(const Work& work, Duration patience = longest_outage()) {
  for (Outage outage(patience);;) {
    try {
      return work();
    } catch (const Unreachable&) {
      throw;
    } catch (const std::exception& error) {
      if (!may_be_outage(error)) throw;
      if (!outage.wait(error.what())) throw Unreachable("{}", error.what());
    }
  }
}

// Throws an error that may_be_outage() unless the file or directory can be opened.
void require_reachable(const fs::path& path);

// outlast_outage() for work that reads these files or directories of the user's, and may report one
// that is out of reach in words of its own, such as "there is no data here".
void read_inputs(const std::vector<fs::path>& inputs, const std::function<void()>& work);

// For a directory that was there earlier. Making it anew during an outage would hide what it holds,
// so it is made only if it has not come back in time.
void await_directory(const fs::path& path, Duration patience = longest_outage());

// Makes only the last part of the path, for the same reason.
void make_subdirectory(const fs::path& path);

}  // namespace sgang
