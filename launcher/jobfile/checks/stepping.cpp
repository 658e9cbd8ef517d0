#include "launcher/jobfile/checks/stepping.h"

#include "base/text.h"

namespace sgang::spec {
namespace {

// For a command that starts on what Slurm gives it, and keeps that size until it starts again.
void check_range_of_replicas(const JobFile& file) {
  const JobSpec& job = file.job;
  for (const Role& role : job.roles) {
    if (role.min_replicas == role.max_replicas) continue;
    if (job.roles.size() > 1) {
      file.where("roles." + role.name + ".replicas")
          .refuse("a command with a range of replicas has one role");
    }
    for (int index = 0; index < role.least_tasks(); ++index) {
      if (job.success == "all" || decides_success(job, role, index)) return;
    }
    file.where("success").refuse(
        "success must be all, or name the role or a replica that it has at its smallest size");
  }
}

}  // namespace

void complete_stepping(JobFile& file) {
  JobSpec& job = file.job;
  if (job.train && job.stepping) {
    const char* const key = file.given({"reproducible"}) ? "reproducible" : "shards";
    file.where(key).refuse("{0} here is for a command; did you mean train.{0}?", key);
  }
  if (job.train) return;
  const bool saves = file.given({"checkpoint", "every"}) || file.given({"checkpoint", "keep"});
  // A range that comes from a launcher is for an ordinary program.
  const bool grows = job.elastic() && job.allows_recovery_in_place() &&
                     file.given({"roles", job.roles.front().name, "replicas"});
  if (!job.stepping && (saves || grows)) job.stepping.emplace();
  if (!job.stepping) return check_range_of_replicas(file);

  const auto refuse = [&](const std::string& key, std::string_view what) {
    file.where(key).refuse(
        "a command with checkpoint.every, checkpoint.keep, reproducible or shards trains through "
        "sgang.Run or is rescued, as with sgang.keep, and so {}",
        what);
  };
  const Role& workers = job.roles.front();
  if (job.roles.size() > 1) refuse("roles." + job.roles[1].name, "has one role");
  if (job.per_node) refuse("launch", "needs launch: per-rank");
  if (job.success != "all") refuse("success", "needs success: all");
  if (job.restart_policy(workers) == RestartPolicy::always)
    refuse("restart.policy", "cannot restart always");
  if (job.restart.signal != "TERM") refuse("restart.signal", "needs no signal to save");
  if (!job.restart.requeue_on_exit.empty())
    refuse("restart.requeue_on_exit", "is requeued without asking");
  if (job.stepping->reproducible && std::cmp_greater(workers.max_replicas, job.stepping->shards)) {
    file.where("reproducible")
        .refuse("{} are more than shards, which is {}", counted(workers.max_replicas, "replica"),
                job.stepping->shards);
  }
}

}  // namespace sgang::spec
