#include "launcher/jobfile/checks/stepping.h"

#include "base/text.h"

namespace sgang::spec {

void complete_stepping(JobFile& file) {
  JobSpec& job = file.job;
  if (job.train && job.stepping) {
    const char* const key = file.given({"reproducible"}) ? "reproducible" : "shards";
    file.where(key).refuse("{0} here is for a command; did you mean train.{0}?", key);
  }
  if (job.train) return;
  const bool saves = file.given({"checkpoint", "every"}) || file.given({"checkpoint", "keep"});
  if (!job.stepping && (saves || job.elastic())) job.stepping.emplace();
  if (!job.stepping) return;

  const auto refuse = [&](const std::string& key, std::string_view what) {
    file.where(key).refuse(
        "a command with checkpoint.every, reproducible or a range of replicas trains through "
        "sgang.Run, which {}",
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
