#include "launcher/cli/site_settings.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/cli/site_files.h"
#include "launcher/slurm/client.h"
#include "launcher/slurm/config.h"

namespace sgang::cli {
namespace {

// A site may keep users from the command, and a job then does without. But a controller that was
// only busy must not leave a job without its site's range of ports.
bool settings_are_known() {
  try {
    slurm::settings();
    return true;
  } catch (const slurm::Refusal& refusal) {
    if (slurm::is_no_answer(refusal.what())) throw;
    return false;
  }
}

// UCX has no transport for Slingshot and takes TCP, but NCCL's plugin uses the fabric itself.
bool needs_slingshot(const spec::JobSpec& job) {
  const spec::Role& workers = job.roles.front();
  std::string network = get_env("NCCL_NET").value_or("");
  for (const auto& [name, value] : job.env_of(workers)) {
    if (name == "NCCL_NET") network = value.value_or("");
  }
  return workers.gpus.count > 0 && job.collectives != engine::Collectives::ucx &&
         lower(network) != "socket";
}

// Slurm gives each job network ids of its own, and a job on one node none.
void forbid_joining_jobs(spec::JobSpec& job) {
  if (!job.elastic() || job.policy.joining_jobs == 0 || !needs_slingshot(job)) return;
  job.policy.joining_jobs = 0;
  log_line(fmt::format(
      "warning: {} will not grow beyond the allocation that it starts in, since on Slingshot NCCL "
      "cannot reach a joining job; `env: {{NCCL_NET: Socket}}` lets it grow, over TCP",
      job.name));
}

}  // namespace

spec::PortRange site_ports() {
  if (site().ports) return *site().ports;
  return settings_are_known() ? slurm::srun_ports() : spec::PortRange{};
}

void fit_to_site(spec::Submission& submission) {
  spec::JobSpec& job = submission.job;
  job.ports = site_ports();
  if (!settings_are_known()) return;
  job.confines_gpus = slurm::confines_gpus();
  submission.keeps_group = slurm::limits_memory_by_process_group();
  if (slurm::isolates_job_networks()) forbid_joining_jobs(job);
}

}  // namespace sgang::cli
