#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "launcher/store/record.h"
#include "launcher/supervisor/tally.h"

namespace sgang::supervisor {

// The supervisor's side of the job's record. A thread does the reading and writing, so that a
// stalled file server cannot delay a recovery or make the supervisor look dead.
class Journal {
 public:
  // With `echo`, notes also go to standard error.
  Journal(store::Record record, uint64_t slurm_job, bool echo);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  const store::Record& record() const { return record_; }
  store::Status& status() { return status_; }
  store::Ledger& ledger() { return status_.ledger; }
  Tally& tally() { return tally_; }

  // Adds to the job's story, in its status and its log.
  void note(const std::string& text);
  // Has the status written soon.
  void publish();
  // Returns when it is written, with the logs, or the record has been out of reach for too long.
  void flush();
  // Writes to the record fail or hang, and it may yet come back.
  bool in_outage();
  store::Request request();
  // The job has gone on in another Slurm job, having given this supervisor up for dead. Nothing is
  // written after that.
  bool replaced() const;

 private:
  void work();

  store::Record record_;
  bool echo_;
  store::Status status_;
  Tally tally_{status_, record_.history(), Clock::now()};
  fs::path log_path_;
  fs::path succession_;

  std::mutex mutex_;  // guards all below
  std::condition_variable changed_;
  std::optional<store::Status> unwritten_;
  std::optional<store::History> unwritten_history_;
  std::string unlogged_;
  store::Request request_;
  bool writing_ = false;
  Clock::time_point writing_since_;
  bool in_outage_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace sgang::supervisor
