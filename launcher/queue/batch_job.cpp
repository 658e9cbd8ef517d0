#include "launcher/queue/batch_job.h"

#include "base/text.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/inheritance.h"
#include "launcher/plan/plan.h"
#include "launcher/queue/lookup.h"

namespace sgang::queue {

std::optional<slurm::JobId> batch_job(const store::Origin& origin) {
  if (!origin.slurm_job) return std::nullopt;
  return slurm::JobId{*origin.slurm_job, origin.array_task};
}

slurm::Batch write_script(spec::Submission submission, const fs::path& script,
                          const std::string& output, const fs::path& record) {
  spec::JobSpec& job = submission.job;
  if (job.slurm_option("output") == nullptr) job.slurm.push_back({"output", output});
  replace_file(script, plan::batch_script(submission, process::sgang_program()),
               Durability::cached);
  process::Environment environment = plan::outside_any_job(process::current_environment());
  environment["SGANG_HOME"] = store::home();
  if (spec::has_secrets_to_carry(job)) {
    environment[spec::secrets_variable] = spec::pack_secrets(job, environment);
  }
  return {plan::as_arguments(plan::sbatch_options(job)),
          script,
          {"--record", record},
          std::move(environment)};
}

bool stands_for(const slurm::JobInfo& job, const store::Record& record) {
  // An array's script, or one that the user handed to sbatch, is elsewhere, and can be known only
  // by its id.
  std::error_code ignored;
  return job.command.find(record.id()) != std::string::npos ||
         !fs::exists(record.script(), ignored);
}

std::optional<slurm::JobInfo> queued_job(const store::Record& record, slurm::JobId id) {
  if (record.origin().sandbox != store::sandbox_id() || other_cluster_of(record))
    return std::nullopt;
  const auto job = slurm::query(id);
  return job && stands_for(*job, record) ? job : std::nullopt;
}

}  // namespace sgang::queue
