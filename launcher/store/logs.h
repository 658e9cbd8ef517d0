#pragma once

// Each process of a job writes a file of its own, since appends from two hosts can overwrite each
// other on NFS. A line is a UTC time, a space and the text. The name is SOURCE.NUMBER.log.

#include <functional>
#include <map>
#include <string>

#include "launcher/store/record.h"

namespace sgang::store {

fs::path log_path(const Record& record, const std::string& source, uint64_t number);
std::string stamp_line(std::string_view text);

// Merges a record's logs by time, holding one block of each in memory.
class LogReader {
 public:
  // `source` is "worker-0", "sgang" for the supervisor, or "slurm".
  using Sink = std::function<void(const std::string& source, std::string_view text)>;

  explicit LogReader(Record record) : record_(std::move(record)) {}
  // Passes on the whole lines that have appeared since the last call.
  void read(const Sink& sink);

 private:
  struct Cursor {
    fs::path path;
    off_t offset = 0;
    std::string block;
    size_t at = 0;

    std::optional<std::string_view> peek();
  };

  Record record_;
  std::map<std::string, Cursor> cursors_;
  Cursor slurm_{record_.slurm_output()};
};

}  // namespace sgang::store
