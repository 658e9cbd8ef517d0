#include "launcher/store/queue.h"

#include <fcntl.h>

#include <algorithm>

#include "base/clock.h"
#include "base/text.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/plan.h"
#include "launcher/plan/task.h"
#include "launcher/store/lookup.h"
#include "launcher/store/observer.h"

namespace sgang::store {

std::optional<slurm::JobId> batch_job(const Origin& origin) {
  if (!origin.slurm_job) return std::nullopt;
  return slurm::JobId{*origin.slurm_job, origin.array_task};
}

uint64_t submit_script(spec::Submission submission, const fs::path& script,
                       const std::string& output, const fs::path& record) {
  spec::JobSpec& job = submission.job;
  if (job.slurm_option("output") == nullptr) job.slurm.push_back({"output", output});
  replace_file(script, plan::batch_script(submission, process::sgang_program()),
               Durability::cached);
  process::Environment environment = plan::outside_any_job(process::current_environment());
  environment["SGANG_HOME"] = home();
  if (spec::has_secrets_to_carry(job)) {
    environment[spec::secrets_variable] = spec::pack_secrets(job, environment);
  }
  return slurm::submit(plan::as_arguments(plan::sbatch_options(job)), script, {"--record", record},
                       environment);
}

slurm::JobId enqueue(const Record& record, std::vector<std::string> excluded_nodes) {
  spec::Submission submission = record.submission();
  spec::JobSpec& job = submission.job;
  const bool again = record.origin().slurm_job.has_value();
  std::erase_if(job.slurm, [&](const spec::SlurmOption& option) {
    return again &&
           (option.name == "begin" || option.name == "dependency" || option.name == "hold");
  });
  // Twice Slurm's default SlurmdTimeout, after which it knows of a dead node itself.
  constexpr Duration unnoticed = 10min;
  if (again) {
    for (const auto& [node, when] : record.status().ledger.lost_nodes) {
      if (unix_ms() - when < unnoticed.count()) excluded_nodes.push_back(node);
    }
  }
  const auto submit = [&](const std::vector<std::string>& nodes) {
    spec::Submission copy = submission;
    plan::exclude(copy.job.slurm, nodes);
    return submit_script(std::move(copy), record.script(),
                         plan::literal_output(record.slurm_output()), record.path());
  };
  uint64_t id = 0;
  try {
    id = submit(excluded_nodes);
  } catch (const slurm::Refusal& refusal) {
    // Without those nodes the partition may be too small, and the job must wait for them.
    if (excluded_nodes.empty() ||
        std::string_view(refusal.what()).find("node") == std::string::npos)
      throw;
    id = submit({});
  }
  // In case the id has been given out before.
  ::unlink(record.succession(id).c_str());
  record.save(Origin{.slurm_job = id, .sandbox = sandbox_id()});
  return {id};
}

std::optional<slurm::JobId> succeed(const Record& record, slurm::JobId old,
                                    const std::vector<std::string>& excluded_nodes,
                                    const std::function<void()>& before) {
  const fs::path mark = record.succession(old.number);
  if (!Fd(::open(mark.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600))) return std::nullopt;
  try {
    if (before) before();
    return enqueue(record, excluded_nodes);
  } catch (const Error&) {
    ::unlink(mark.c_str());
    throw;
  }
}

bool stands_for(const slurm::JobInfo& job, const Record& record) {
  // An array's script, or one that the user handed to sbatch, is elsewhere, and can be known only
  // by its id.
  std::error_code ignored;
  return job.command.find(record.id()) != std::string::npos ||
         !fs::exists(record.script(), ignored);
}

std::optional<slurm::JobInfo> queued_job(const Record& record) {
  const Origin origin = record.origin();
  const auto id = batch_job(origin);
  if (!id || origin.sandbox != sandbox_id() || other_cluster_of(record)) return std::nullopt;
  const auto job = slurm::query(*id);
  return job && stands_for(*job, record) ? job : std::nullopt;
}

Status observe(const Record& record) { return Observer().observe({record}).front().status; }

}  // namespace sgang::store
