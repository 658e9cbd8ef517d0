// cancel, suspend, resume and scale: finding the job, and what is printed. queue/state/commands.h
// has what they do.

#include "launcher/cli/control.h"

#include <set>

#include "base/json.h"
#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/conflicts.h"
#include "launcher/host/buckets.h"
#include "launcher/host/image.h"
#include "launcher/job/secrets.h"
#include "launcher/queue/batch_job.h"
#include "launcher/queue/lookup.h"
#include "launcher/queue/record_access.h"
#include "launcher/queue/state/attempt.h"
#include "launcher/queue/state/commands.h"
#include "launcher/secrets/values.h"
#include "launcher/slurm/config.h"
#include "launcher/store/command_lock.h"

namespace sgang::cli {
namespace {

using store::Record;
using store::State;

// Returns why the status could not be written, if so.
std::optional<std::string> cancel_job(const Record& record) {
  const spec::JobSpec job = record.submission().job;
  queue::RecordAccess access(record);
  const queue::Cancellation done =
      queue::cancel(access, job, !job.teardown.empty() || host::has_buckets(job));
  if (!done.by_supervisor) {
    host::remove_fetched_images(job);
    if (!job.teardown.empty() && !done.unsaved)
      log_line("teardown has not run, since the job had no nodes");
  }
  if (const std::string kept = host::where_the_data_is(job); !kept.empty()) log_line(kept);
  return done.unsaved;
}

// Before the running tasks, whose places the waiting ones would take. Returns the ids of the
// records that it has cancelled.
std::set<std::string> cancel_waiting_tasks(const std::vector<queue::Observed>& tasks) {
  std::vector<std::string> scancel{"scancel", "--quiet"};
  std::vector<Record> waiting;
  for (const auto& [task, status] : tasks) {
    queue::RecordAccess access(task);
    queue::request_cancel(access);
    const auto job = access.batch_job();
    if (!job || !job->task || status.state != State::Pending || task.supervised(status)) continue;
    scancel.push_back(job->text());
    waiting.push_back(task);
  }
  if (!waiting.empty()) slurm::run({scancel});
  std::set<std::string> cancelled;
  for (const Record& task : waiting) {
    queue::RecordAccess access(task);
    queue::record_cancelled(access);
    cancelled.insert(task.id());
  }
  return cancelled;
}

// Gives a few words on the environment that the job will have, unless that is simply its own.
// Slurm has `kept` the environment of a job that it holds, and of no other.
std::string check_environment(const Record& record, bool kept, bool new_environment) {
  const auto own = record.environment();
  if (!own)
    return kept ? "" : "its record does not say what environment it had, and it gets this one";
  const std::vector<std::string> differences =
      own->differences(store::EnvironmentDigests::of(process::current_environment()));
  if (differences.empty()) return "";
  if (kept) return "it has its own environment, and not this shell's";
  if (new_environment) return "in its new environment " + join(differences, "; ");
  throw InputError(
      "Slurm no longer has the environment of {}, and this one is not the same:\n  {}\n"
      "Put these right, or pass --this-environment to go on in this one.",
      record.name(), join(differences, "\n  "));
}

// Slurm no longer holds their values.
void require_secrets(const spec::JobSpec& job) {
  for (const spec::Secret* secret : spec::secrets_for_nodes(job)) {
    if (secret->file.empty() && !job.has_setup()) {
      spec::secret_bytes(*secret, process::current_environment());
    }
  }
}

void require_resumable(const Record& record, const spec::JobSpec& job, store::CommandLock& lock) {
  if (!record.is_latest()) throw InputError("{} has been submitted again since", job.name);
  const store::Owner owner = record.owner();
  if (!fs::exists(owner.project)) {
    throw InputError("the project of {0} is gone; if it has moved, run `sgang adopt {1}` there",
                     job.name, owner.project);
  }
  if (!owner.on(slurm::cluster_name())) {
    throw InputError("{} belongs to the cluster {}; resume it there", job.name, owner.cluster);
  }
  lock_checkpoints(lock, {&job, 1});
  if (const auto conflict = DirectoryUsers(owner).conflict_with(job, true))
    throw InputError("{}", *conflict);
}

}  // namespace

void require_this_cluster(const Record& record, const store::Status& status) {
  if (store::has_ended(status.state)) return;
  if (const auto cluster = queue::other_cluster_of(record)) {
    throw InputError("{} is on the cluster {}, and has not ended; run this there", record.name(),
                     *cluster);
  }
}

Record record_to_control(const std::string& name) {
  Record record = queue::find_job(name, queue::Purpose::control).only_record();
  require_this_cluster(record, record.status());
  return record;
}

Ended end_jobs(std::vector<queue::Observed> jobs) {
  std::erase_if(jobs,
                [](const queue::Observed& job) { return store::has_ended(job.status.state); });
  Ended ended{.any = !jobs.empty()};
  const auto done = jobs.size() > 1 ? cancel_waiting_tasks(jobs) : std::set<std::string>();
  for (const auto& [record, status] : jobs) {
    if (done.contains(record.id()) || store::has_ended(record.status().state)) continue;
    if (auto unsaved = cancel_job(record)) ended.unsaved = std::move(unsaved);
  }
  return ended;
}

int cancel(const std::vector<std::string>& names, bool json) {
  const store::CommandLock lock(names);
  // A mistyped name stops it before anything has ended.
  std::vector<queue::Job> named;
  for (const std::string& name : names) {
    named.push_back(queue::require_job(name, queue::Purpose::cancel));
    for (const Record& record : named.back().records) require_this_cluster(record, record.status());
  }
  Json results = Json::array();
  for (const queue::Job& job : named) {
    const std::string& name = job.name;
    const auto [active, unsaved] = end_jobs(queue::Observer().observe(job.records));
    const std::vector<queue::Observed> jobs = queue::Observer().observe(job.records);
    for (const auto& [record, status] : jobs) {
      // Neither its request nor its status could be written.
      if (status.state == State::Suspended && unsaved) throw Error("{}", *unsaved);
      results.push_back({{"name", record.name()}, {"state", store::name_of(status.state)}});
    }
    if (json) continue;
    const std::string_view state = store::name_of(jobs.front().status.state);
    if (job.is_array) {
      fmt::print("every task of {} has ended\n", name);
    } else if (active) {
      fmt::print("{} {}\n", name, lower(state));
    } else {
      fmt::print("{} has already ended: {}\n", name, state);
    }
  }
  if (json) fmt::print("{}\n", dump_json(results, 2));
  return 0;
}

int suspend(const std::string& name) {
  const store::CommandLock lock({name});
  const Record record = record_to_control(name);
  queue::RecordAccess access(record);
  queue::suspend(access, record.submission().job, queue::observe(record));
  fmt::print("{0} is suspended; `sgang resume {0}` continues it\n", name);
  return 0;
}

int resume(const std::string& name, bool new_environment) {
  store::CommandLock lock({name});
  const Record record = record_to_control(name);
  const spec::JobSpec job = record.submission().job;
  const store::Status seen = queue::observe(record);
  if (seen.state == State::Suspended) require_resumable(record, job, lock);
  queue::RecordAccess access(record);
  const auto check = [&](bool resubmits) {
    const std::string environment = check_environment(record, !resubmits, new_environment);
    if (!environment.empty()) log_line(environment);
    if (resubmits) require_secrets(job);
    return new_environment ? environment : "";
  };
  const queue::Resumption resumed = queue::resume(access, job, seen, new_environment, check);
  const auto unsaved = queue::failure_of([&] {
    if (!resumed.resubmitted) return;
    store::Owner owner = record.owner();
    owner.cluster = slurm::cluster_name();
    record.save(owner);
    record.save(store::EnvironmentDigests::of(process::current_environment()));
  });
  for (const auto& warning : {resumed.warning, unsaved}) {
    if (warning) log_line("sgang: warning: " + *warning);
  }
  fmt::print("{} resumes as Slurm job {}\n", name, resumed.id.number);
  return 0;
}

int scale(const std::string& name, int replicas, const std::string& partition) {
  const store::CommandLock lock({name});
  const Record record = record_to_control(name);
  if (!partition.empty()) slurm::control({"show", "partition", partition});
  const spec::JobSpec job = record.submission().job;
  const store::Status status = queue::observe(record);
  const bool resizes =
      (job.takes_steps() || status.ledger.takes_steps) && !status.ledger.loop_is_kept;
  if (job.elastic() && !resizes && !store::has_ended(status.state)) {
    throw InputError(
        "{} has made no sgang.Run, so it keeps the size that Slurm gives it; suspend and resume it "
        "to start on what is free then",
        name);
  }
  queue::RecordAccess access(record);
  queue::scale(access, job, status, replicas, partition);
  fmt::print("{} will run on {}\n", name, counted(replicas, "replica"));
  return 0;
}

}  // namespace sgang::cli
