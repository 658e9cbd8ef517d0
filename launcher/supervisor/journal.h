#pragma once

#include <condition_variable>
#include <thread>

#include "launcher/store/record.h"
#include "launcher/supervisor/inbox.h"

namespace sgang::supervisor {

// The supervisor's side of the job's record. A thread does the reading and writing, so that a
// stalled file server cannot delay a recovery or make the supervisor look dead. It posts
// RequestRead, RecordOutage, Flushed and Superseded.
//
// Nothing is written while someone else has claimed this Slurm job, taking its supervisor for dead.
class Journal {
 public:
  // `number` counts the job's supervisors, and names this one's log.
  Journal(store::Record record, slurm::JobId id, uint64_t number, store::Request request,
          Inbox& inbox);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  void log(const std::string& text);
  // Has them written soon.
  void publish(store::Status status, std::optional<store::History> history, bool flush);
  // Posts RecordOutage for a write that hangs.
  void check();
  void read_request();

 private:
  // What has yet to be written.
  struct Unwritten {
    std::optional<store::Status> status;
    std::optional<store::History> history;
    std::string lines;
    bool flush = false;
  };

  void work();
  // False if that failed, and may work later.
  bool write(Unwritten& unwritten);
  void read(bool asked_for);
  bool claimed() const;

  store::Record record_;
  slurm::JobId id_;
  fs::path log_path_;
  Inbox& inbox_;

  // The thread's own.
  store::Request request_;
  std::optional<Clock::time_point> failing_since_;
  bool warned_ = false;
  bool superseded_ = false;

  std::mutex mutex_;  // guards all below
  std::condition_variable changed_;
  Unwritten unwritten_;
  bool read_wanted_ = false;
  std::optional<Clock::time_point> busy_since_;
  bool failing_ = false;
  bool outage_posted_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace sgang::supervisor
