#pragma once

#include <exception>
#include <map>

#include "base/clock.h"
#include "launcher/slurm/client.h"
#include "launcher/store/record.h"

namespace sgang::store {

struct Observed {
  Record record;
  Status status;
};

// Gives stored statuses, put right by Slurm's word where no supervisor is there to keep them
// current. For any number of records it runs squeue once at most, and sacct once at most, and
// neither for jobs that have ended or are supervised.
class Observer {
 public:
  // Until `pause` has passed since it last asked Slurm, it goes by what it heard then.
  explicit Observer(Duration pause = {}) : pause_(pause) {}

  // A record that cannot be read throws Error, or with `problems` is noted there and left out.
  std::vector<Observed> observe(const std::vector<Record>& records,
                                std::vector<std::string>* problems = nullptr);

 private:
  // What Slurm said of a record's batch job, when the record was as these two describe it.
  struct Answer {
    int64_t heartbeat_ms = 0;
    std::optional<slurm::JobId> id;

    std::optional<slurm::JobInfo> job;
    std::optional<LastWord> last_word;
    std::string error;
  };

  // What one record holds.
  struct Reading {
    Status status;
    Origin origin;
    std::optional<LastWord> word;
    bool doubtful = true;  // no supervisor keeps it current
    std::exception_ptr failure;
  };

  void ask(const std::vector<Record>& records, const std::vector<Reading>& readings);
  void correct(const Record& record, Reading& reading) const;

  Duration pause_;
  std::optional<Clock::time_point> asked_;
  std::map<std::string, Answer> answers_;  // by the record's path
};

}  // namespace sgang::store
