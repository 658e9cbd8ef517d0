#pragma once

#include <string>

#include "base/error.h"
#include "launcher/job/job_spec.h"
#include "launcher/slurm/job_info.h"
#include "launcher/store/status.h"

namespace sgang::queue {

// Why the ranks stopped in this allocation.
struct Ending {
  enum class Kind : uint8_t {
    succeeded,
    failed,
    cancelled,
    suspended,
    warned,  // by a signal; only Slurm knows whether it is preemption or scancel
    time_limit,
    asked,  // by one of restart.requeue_on_exit
    lost_nodes,
    restart,  // they have saved so as to start again in this allocation, which needs no verdict
  };

  Kind kind = Kind::failed;
  std::string reason;
  int exit_code = exit_failure;
  bool doubtful = false;  // a failure that Slurm may have caused, by ending the job

  bool operator==(const Ending&) const = default;
};

// For a program that has taken steps, and whose ranks have all exited with 0. `failure` is what one
// has reported all the same, if any has.
Ending after_steps(const store::Status& status, const std::string& failure);

// What becomes of the job once its ranks have stopped.
struct Verdict {
  enum class Action : uint8_t { none, requeue, hold, resubmit };

  store::State state = store::State::Failed;
  std::string reason;
  int exit_code = exit_failure;
  Action action = Action::none;
  bool needs_progress = false;  // the job fails if it comes to this again with no new step saved
  bool counts_toward_cap = false;

  bool operator==(const Verdict&) const = default;
};

struct Circumstances {
  bool can_requeue = true;
  // A requeue would ask only for the nodes that were kept, or wait for a dead one; or the job is
  // heterogeneous, and backfill would not look at it again until something else changed.
  bool must_move = false;
  bool false_start = false;               // the ranks had no chance to make progress
  int slurm_restarts = 0;                 // when this allocation began
  std::optional<slurm::JobInfo> slurm;    // its answer, where the job might go on
  std::optional<int64_t> grace_began_ms;  // a preemption's, if an answer came while it lasted
};

Verdict judge(Ending ending, const spec::JobSpec& job, const store::Status& status,
              const Circumstances& circumstances);

}  // namespace sgang::queue
