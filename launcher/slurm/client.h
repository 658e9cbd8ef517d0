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
// For an salloc or srun that the caller starts itself. Inside a job it changes nothing.
void allocate_on_chosen_cluster(process::Command& command);
// Returns its standard output, and passes on its warnings.
std::string run(process::Command command);

struct Batch {
  std::vector<std::string> options;
  fs::path script;
  std::vector<std::string> arguments;  // the script's
  process::Environment environment;
};
// Runs sbatch once. Submitter also copes with one that gets no answer.
uint64_t submit(const Batch& batch);
// The partition that Slurm would put such a job in, or empty if it does not say. Queues nothing.
std::string test_submission(std::vector<std::string> options, process::Environment environment);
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

// Whether srun can use this --mpi. It lists the files of its plugins, and PMIx's needs a library
// that may be missing. These two make one request between them, at most.
bool has_mpi(std::string_view plugin);
// Empty unless srun lists PMIx and cannot load it.
const std::string& pmix_error();

// These make no request.
std::optional<JobId> current_job();
// Inside a task of an array, the job as that task.
spec::JobSpec as_current_task(spec::JobSpec job);
// Whether srun names this --mpi.
bool lists_mpi(std::string_view plugin);
// The options of srun, and of the site's plugins, that take a value.
std::vector<std::string> srun_options_with_values();

}  // namespace sgang::slurm
