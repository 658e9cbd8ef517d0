#pragma once

#include <string>

#include "launcher/store/record.h"

namespace sgang::cli {

// The last line of the terminal, redrawn in place. Without a terminal it is never shown.
class ProgressLine {
 public:
  ProgressLine();
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { hide(); }

  bool live() const { return static_cast<bool>(screen_); }
  void show(const store::Record& record, const store::Status& status);
  // Before anything else is printed.
  void hide();

 private:
  Fd screen_;
  std::string shown_;
};

// "Priority: jobs of higher priority are ahead of it; it may start in 5m00s". Empty unless Slurm
// has said why the job waits.
std::string describe_wait(const store::Status& status);

// supervisor::keep(), and for a job that takes steps on a terminal, a ProgressLine under its
// output.
int keep_in_foreground(const store::Record& record);

}  // namespace sgang::cli
