#pragma once

#include <exception>
#include <map>

#include "base/clock.h"
#include "launcher/slurm/client.h"
#include "launcher/store/record.h"

namespace sgang::queue {

struct Observed {
  store::Record record;
  store::Status status;
};

// Gives stored statuses, corrected by what Slurm says where no supervisor is there to keep them
// current. For any number of records it runs squeue once at most, and sacct once at most, and
// neither for jobs that have ended or are supervised.
class Observer {
 public:
  // Until `pause` has passed since it last asked Slurm, it goes by that answer.
  explicit Observer(Duration pause = {}) : pause_(pause) {}

  // A record that cannot be read throws Error, or with `problems` is noted there and left out.
  std::vector<Observed> observe(const std::vector<store::Record>& records,
                                std::vector<std::string>* problems = nullptr);

 private:
  // What Slurm said of a record's batch job, when the record was as these three describe it.
  struct Answer {
    int64_t heartbeat_ms = 0;
    int64_t changed_ms = 0;
    std::optional<slurm::JobId> id;

    std::optional<slurm::JobInfo> job;
    std::optional<store::SlurmEnd> end;
    std::string error;
  };

  // What one record holds.
  struct Reading {
    store::Status status;
    store::Origin origin;
    std::optional<store::SlurmEnd> kept_end;
    store::Request request;
    bool doubtful = true;  // no supervisor keeps it current
    std::exception_ptr failure;
  };

  void ask(const std::vector<store::Record>& records, const std::vector<Reading>& readings);
  void correct(const store::Record& record, Reading& reading) const;

  Duration pause_;
  std::optional<Clock::time_point> asked_;
  std::map<std::string, Answer> answers_;  // by the record's path
};

// The status of one record.
store::Status observe(const store::Record& record);

// Whether the job keeps its name and its checkpoint directory from other jobs: it has not ended,
// and if it is suspended, Slurm still holds it.
bool is_active(const store::Record& record);

}  // namespace sgang::queue
