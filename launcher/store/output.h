#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "launcher/process/process.h"

namespace sgang::store {

// Carries a program's two streams to its log, and keeps the last lines. It has a thread of its own,
// so that a reader of the echo who is slow cannot make the agent look dead.
class Output {
 public:
  // With `echo`, the bytes also go on to the agent's own streams.
  Output(fs::path log, bool echo);
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  ~Output();

  std::map<int, int> descriptors() const;
  // Once the program has its copies of the descriptors.
  void handed_over();
  // Waits a moment for the streams to end.
  std::vector<std::string> last_lines();

 private:
  void carry();
  std::string take_lines(std::string& pending, bool at_end);

  fs::path log_;
  bool echo_;
  std::array<process::Pipe, 2> pipes_;

  std::mutex mutex_;  // guards all below
  std::condition_variable ended_;
  std::deque<std::string> last_lines_;
  bool at_end_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace sgang::store
