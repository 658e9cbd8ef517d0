#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/queue/state/job_access.h"

namespace sgang::queue {

// What an agent does after it has lost its supervisor. If the record shows that the supervisor is
// really gone, one agent moves the job to a new batch job, or ends it if it is out of restarts or
// the user has asked for that.
class Fallback {
 public:
  // The agent's own Slurm job, and how often Slurm had requeued that when the agent started.
  struct Allocation {
    slurm::JobId id;
    int restarts = 0;
  };

  // `own` is empty for the agent of a joining job.
  Fallback(JobAccess& job, const spec::JobSpec& spec, std::optional<Allocation> own)
      : job_(job), spec_(spec), own_(own), began_ms_(job.now_ms()) {}

  // True when there is no more to do. After false or an Error, call it again later.
  bool attempt();
  // For how long to do so, and how often.
  static std::chrono::milliseconds patience(const spec::JobSpec& spec) {
    return 3 * spec.restart.silence + std::chrono::seconds(30);
  }
  static std::chrono::milliseconds interval(const spec::JobSpec& spec) {
    return std::chrono::milliseconds(spec.restart.silence) / 2 + std::chrono::milliseconds(500);
  }

 private:
  bool is_abandoned(const store::Status& status);
  void outlast_programs(const store::Status& status);
  void take_over(store::Status status, const std::string& batch_host);
  void announce(store::Status& status, store::State state, const std::string& reason);

  JobAccess& job_;
  const spec::JobSpec& spec_;
  std::optional<Allocation> own_;
  int64_t began_ms_;
};

}  // namespace sgang::queue
