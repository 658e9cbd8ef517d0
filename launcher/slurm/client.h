#pragma once

// Slurm's commands. Each call here is one request to slurmctld.

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "launcher/process/process.h"
#include "launcher/spec/job_spec.h"

namespace sgang::slurm {

// For a task of an array, the array's number and the task's index. The number alone would mean the
// whole array, even where it is also the task's own.
struct JobId {
  uint64_t number = 0;
  std::optional<uint32_t> task;

  std::string text() const;
  bool operator==(const JobId&) const = default;
};

// A command failed. The text is Slurm's own, word for word.
class Refusal : public Error {
 public:
  using Error::Error;
};

void require_command(const std::string& name);
// Returns its standard output, and passes on its warnings.
std::string run(process::Command command);

uint64_t submit(const std::vector<std::string>& options, const fs::path& script,
                const std::vector<std::string>& script_arguments, process::Environment environment);
void cancel(JobId job);
void control(std::vector<std::string> arguments);

struct JobInfo {
  std::string state;  // "PENDING", "RUNNING", "COMPLETING", "CANCELLED", ...
  std::string reason;
  std::string batch_host;
  std::string command;
  int restarts = 0;
  bool preempted = false;
  std::optional<spec::Seconds> time_left;  // none if there is no limit
  std::optional<spec::Seconds> time_limit;

  bool ended() const;
};
// Nothing if Slurm does not know the job. Throws Refusal if it cannot be asked.
std::optional<JobInfo> query(JobId job);

// The jobs of these arrays that have not begun.
int count_waiting(const std::vector<uint64_t>& arrays);

// An array's tasks that have not ended, by id, with why each waits. Nothing if Slurm cannot be
// asked.
std::optional<std::map<std::string, std::string>> live_tasks(uint64_t array);

// One line for each partition, of NAME=VALUE words.
std::string describe_partitions();

// These make no request.
std::optional<JobId> current_job();
// Inside a task of an array, the job as that task.
spec::JobSpec as_current_task(spec::JobSpec job);
// Whether srun offers this --mpi.
bool has_mpi(std::string_view plugin);
// The options of srun, and of the site's plugins, that take a value.
std::vector<std::string> srun_options_with_values();

}  // namespace sgang::slurm
