#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "base/file.h"

namespace sgang::store {

// The lines of a log that may be growing, read from anywhere in either direction. It holds one
// window of the file, and no descriptor, since a job may have thousands of logs.
class LogFile {
 public:
  // The views hold until the next call.
  struct Line {
    off_t start = 0;
    off_t end = 0;
    std::string_view time;
    std::string_view text;
  };

  // The lines of a file that is not `stamped` all have the time of its last change.
  LogFile(fs::path path, bool stamped) : path_(std::move(path)), stamped_(stamped) {}

  // Takes in how long the file is now. Nothing beyond that is read.
  void refresh();

  // Nothing, where no whole line starts or ends there. A very long one comes in parts.
  std::optional<Line> at(off_t start);
  std::optional<Line> before(off_t end);
  off_t end_of_lines();
  // Where the first line of that time or later starts.
  off_t first_since(std::string_view time);

 private:
  // These bytes, and any that the window holds around them.
  void load(off_t from, off_t to);
  // Just after the last line break before `end`.
  off_t start_before(off_t end);
  Line line(off_t start, off_t end) const;

  fs::path path_;
  bool stamped_;
  off_t size_ = 0;
  std::string changed_;
  off_t window_start_ = 0;
  std::string window_;
};

}  // namespace sgang::store
