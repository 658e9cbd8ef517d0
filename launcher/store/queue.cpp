#include "launcher/store/queue.h"

#include <fcntl.h>

#include <algorithm>
#include <csignal>

#include "base/clock.h"
#include "base/text.h"
#include "launcher/plan/plan.h"
#include "launcher/plan/task.h"
#include "launcher/spec/secrets.h"

namespace sgang::store {
namespace {

// Between making a record and handing it to Slurm or a supervisor: sbatch may be slow to answer.
constexpr int64_t handover_ms = 60'000;

void settle_without_supervisor(Status& status, const std::optional<slurm::JobInfo>& job,
                               const Origin& origin, bool cancelled) {
  // Slurm keeps no trace of an array's task that was cancelled while it waited.
  cancelled |=
      !job && origin.array_task && origin.sandbox == sandbox_id() && status.ledger.supervisors == 0;
  if (cancelled || (job && job->state == "CANCELLED")) {
    status.settle(State::Cancelled, "cancelled", 128 + SIGTERM);
  } else if (job) {
    status.settle(State::Failed, "Slurm ended the job as " + job->state, exit_failure);
  } else if (origin.sandbox != sandbox_id() && !origin.sandbox.empty()) {
    status.settle(State::Failed, "its sandbox ended before it did", exit_failure);
  } else {
    status.settle(State::Failed, "it was killed before it could say why", exit_failure);
  }
}

}  // namespace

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

slurm::JobId enqueue(const Record& record, const std::vector<std::string>& excluded_nodes) {
  spec::Submission submission = record.submission();
  spec::JobSpec& job = submission.job;
  const bool again = record.origin().slurm_job.has_value();
  std::erase_if(job.slurm, [&](const spec::SlurmOption& option) {
    return again &&
           (option.name == "begin" || option.name == "dependency" || option.name == "hold");
  });
  plan::exclude(job.slurm, excluded_nodes);
  const uint64_t id = submit_script(submission, record.script(),
                                    plan::literal_output(record.slurm_output()), record.path());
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
    try {
      return enqueue(record, excluded_nodes);
    } catch (const slurm::Refusal& refusal) {
      // Without those nodes the partition may be too small, and the job must wait for them.
      if (std::string_view(refusal.what()).find("node") == std::string::npos) throw;
      return enqueue(record);
    }
  } catch (const Error&) {
    ::unlink(mark.c_str());
    throw;
  }
}

std::optional<slurm::JobInfo> queued_job(const Record& record) {
  const Origin origin = record.origin();
  const auto id = batch_job(origin);
  if (!id || origin.sandbox != sandbox_id()) return std::nullopt;
  auto job = slurm::query(*id);
  // The id may have been given out again. An array's script, or one that the user handed to sbatch,
  // is elsewhere, and can be known only by its id.
  std::error_code ignored;
  if (job && fs::exists(record.script(), ignored) &&
      job->command.find(record.id()) == std::string::npos) {
    return std::nullopt;
  }
  return job;
}

Status observe(const Record& record) {
  const auto read = [&] {
    Status status = record.status();
    const auto job = record.origin().slurm_job;
    if (job && std::ranges::count(status.slurm_jobs, *job) == 0) status.slurm_jobs.push_back(*job);
    return status;
  };
  Status status = read();
  const auto current = [&] {
    return has_ended(status.state) || status.state == State::Suspended || record.supervised(status);
  };
  if (current()) return status;

  const Origin origin = record.origin();
  std::optional<slurm::JobInfo> job;
  try {
    job = queued_job(record);
  } catch (const slurm::Refusal& refusal) {
    status.reason = fmt::format("as last stored, for Slurm cannot be asked: {}", refusal.what());
    return status;
  }
  // The supervisor may have started, or finished, in the meantime.
  if (status = read(); current()) return status;

  if (job && !job->ended()) {
    if (status.state == State::Running) status.settle(State::Restarting, "", std::nullopt);
    if (job->state == "PENDING" && job->reason != "None") status.reason = job->reason;
    return status;
  }
  const bool handing_over =
      status.boot_id.empty() && !origin.slurm_job && unix_ms() - status.heartbeat_ms < handover_ms;
  if (!handing_over) {
    settle_without_supervisor(status, job, origin, record.request().value_or(Request{}).cancel);
  }
  return status;
}

}  // namespace sgang::store
