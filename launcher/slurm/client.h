#pragma once

// Slurm's commands. Each call here is one request to slurmctld.

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "launcher/process/process.h"
#include "launcher/spec/units.h"

namespace sgang::slurm {

using JobId = uint64_t;

// A command failed. The text is Slurm's own, word for word.
class Refusal : public Error {
 public:
  using Error::Error;
};

void require_command(const std::string& name);
// Returns its standard output, and passes on its warnings.
std::string run(process::Command command);

JobId submit(const std::vector<std::string>& options, const fs::path& script,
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
int count_waiting(const std::vector<JobId>& arrays);

// These make no request.
std::optional<JobId> current_job();
bool has_pmix();

}  // namespace sgang::slurm
