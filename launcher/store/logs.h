#pragma once

// Each process of a job writes a file of its own, since appends from two hosts can overwrite each
// other on NFS. A line is a UTC time, a space and the text. The name is SOURCE.NUMBER.log.

#include <functional>
#include <map>
#include <string>

#include "launcher/store/log_file.h"
#include "launcher/store/record.h"

namespace sgang::store {

fs::path log_path(const Record& record, const std::string& source, uint64_t number);
std::string stamp_line(std::string_view text);

struct LogLine {
  std::string_view time;    // for Slurm's own lines, which have none, that of its last
  std::string_view source;  // "worker-0", "sgang" for the supervisor, "setup", "slurm"
  std::string_view text;
};

struct LogFilter {
  std::function<bool(const std::string& source)> source;  // empty for all
  std::optional<int64_t> since_ms;
  std::string text;  // a part of the line, in any case
};

// Those that have a log, sorted.
std::vector<std::string> log_sources(const Record& record);

// Merges a record's logs by time, holding one block of each in memory.
class LogReader {
 public:
  explicit LogReader(Record record, LogFilter filter = {});

  // Before the first read(), passes over all but the last lines, reading only those. A search gives
  // up after `most_bytes`, and then this is false.
  bool keep_last(size_t lines, size_t most_bytes = SIZE_MAX);
  // Passes on the whole lines that have appeared since the last call.
  void read(const std::function<void(const LogLine&)>& sink);

 private:
  struct Cursor {
    std::string source;
    LogFile file;
    off_t offset = 0;
  };

  void find_files();
  bool matches(std::string_view text) const;

  Record record_;
  LogFilter filter_;
  std::string since_;
  std::map<std::string, Cursor> cursors_;  // by file name
};

}  // namespace sgang::store
