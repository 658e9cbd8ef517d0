#pragma once

// Slurm's commands. Each call here is one request to slurmctld.

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "launcher/job/job_spec.h"
#include "launcher/process/process.h"
#include "launcher/slurm/job_info.h"

namespace sgang::slurm {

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

// Nothing if Slurm does not know the job. Throws Refusal if it cannot be asked.
std::optional<JobInfo> query(JobId job);
// All of this user's that Slurm still knows, or with `node`, those that run there.
std::vector<JobInfo> query_own(const std::string& node = "");

struct PastJob {
  std::string id;  // as JobId::text()
  std::string name;
  std::string state;
  int64_t submitted_ms = 0;
  int64_t end_ms = 0;
};
// How those of these jobs ended that slurmdbd knows, oldest first. None where there is no slurmdbd.
std::vector<PastJob> query_past(const std::vector<std::string>& ids);

// The jobs of these arrays that have not begun.
int count_waiting(const std::vector<uint64_t>& arrays);

// One line for each partition, of NAME=VALUE words.
std::string describe_partitions();

// These three make one request between them, at most.
// Empty where Slurm is not installed.
std::string cluster_name();
// Whether it holds a task to its memory by polling the task's own process group, and no other.
bool limits_memory_by_process_group();
// SlurmdTimeout: how long Slurm may take to notice that a node has died.
spec::Seconds node_timeout();

// These make no request.
std::optional<JobId> current_job();
// Inside a task of an array, the job as that task.
spec::JobSpec as_current_task(spec::JobSpec job);
// Whether srun offers this --mpi.
bool has_mpi(std::string_view plugin);
// The options of srun, and of the site's plugins, that take a value.
std::vector<std::string> srun_options_with_values();

}  // namespace sgang::slurm
