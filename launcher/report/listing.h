#pragma once

#include "base/json.h"
#include "launcher/queue/observer.h"

namespace sgang::report {

struct Summary {
  std::string name;
  std::string stamp;
  std::string project;
  std::string cluster;
  store::State state = store::State::Pending;
  std::string kind;
  std::string reason;  // its first line
  // 0 for none.
  uint64_t slurm_job = 0;
  int64_t submitted_ms = 0;
  int64_t started_ms = 0;
  int64_t ended_ms = 0;
  uint64_t total_steps = 0;

  uint64_t step = 0;
  int restarts = 0;
  int ranks = 0;
  int gpus = 0;
  bool shares_name = false;  // with a job of another project or cluster
};

struct Listing {
  std::vector<Summary> jobs;                // the latest submission of each, oldest first
  std::vector<queue::Observed> unfinished;  // those of them that have not ended
  std::vector<std::string> warnings;
};

// The summaries of jobs that have ended are kept in an index in the home, so that their records
// need not be read again. It is only a cache: each line is checked against its record's file.
Listing list_jobs(queue::Observer& observer);

// To be removed by whoever changes a record in another way than through its status.
fs::path index_file();

// On one line.
std::string as_json(const Summary& job);

}  // namespace sgang::report
