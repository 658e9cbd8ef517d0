#pragma once

#include <string>

namespace sgang::process {

// How a process has ended.
struct Exit {
  int code = 0;
  int signal = 0;

  static Exit from_wait(int status);
  bool ok() const { return code == 0 && signal == 0; }
  // As a shell gives it: 128 + n for a signal.
  int status() const { return signal != 0 ? 128 + signal : code; }
  // "exited with status 1", "was killed by SIGKILL"
  std::string text() const;
};

}  // namespace sgang::process
