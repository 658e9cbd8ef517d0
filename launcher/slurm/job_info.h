#pragma once

// What Slurm says of a job.

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "launcher/job/units.h"

namespace sgang::slurm {

// For a task of an array, the array's number and the task's index. The number alone would mean the
// whole array, even where it is also the task's own.
struct JobId {
  uint64_t number = 0;
  std::optional<uint32_t> task;

  std::string text() const;
  bool operator==(const JobId&) const = default;
};

// Whether a command's error says that slurmctld was out of reach or too busy, and not that it has
// refused. The request may have taken effect all the same.
inline bool is_no_answer(std::string_view error) {
  return std::ranges::any_of(
      std::array{"Socket timed out", "Unable to contact slurm controller", "Connection timed out",
                 "Connection reset by peer", "Zero Bytes were transmitted", "in standby mode",
                 "Communication connection failure", "Rate limit exceeded"},
      [&](const char* words) { return error.find(words) != std::string_view::npos; });
}

// Whether sbatch's error may be that of MaxSubmitJobs or GrpSubmitJobs.
inline bool is_submit_limit(std::string_view error) {
  return error.find("job submit limit") != std::string_view::npos;
}

struct JobInfo {
  std::string id;  // "12", "12_3" in an array, "12+1" for a part of a heterogeneous job
  uint64_t own_number = 0;
  std::string state;  // "PENDING", "RUNNING", "COMPLETING", "CANCELLED", ...
  std::string reason;
  std::string batch_host;
  std::string command;
  int restarts = 0;
  std::optional<spec::Seconds> time_left;  // none if there is no limit
  std::optional<spec::Seconds> time_limit;
  std::optional<int64_t> start_ms;  // while it waits, Slurm's estimate
  std::optional<int64_t> end_ms;
  // When its grace time began, or once Slurm has acted on it, when it ran out.
  std::optional<int64_t> preempted_ms;

  bool running() const;
  bool ended() const;
  // Also while Slurm still cleans up after the run that was requeued.
  bool held() const;
};

}  // namespace sgang::slurm
