// Commands that change a job after it is submitted. They leave a request in its record, which the
// supervisor reads several times a second.

#include "launcher/cli/steer.h"

#include <csignal>
#include <thread>

#include "base/clock.h"
#include "base/json.h"
#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/follow.h"
#include "launcher/cli/rivals.h"
#include "launcher/host/buckets.h"
#include "launcher/host/image.h"
#include "launcher/job/secrets.h"
#include "launcher/store/lookup.h"
#include "launcher/store/observer.h"
#include "launcher/store/queue.h"

namespace sgang::cli {
namespace {

using store::Record;
using store::State;

void request(const Record& record, const std::function<void(store::Request&)>& change) {
  store::Request wanted = record.request().value_or(store::Request{});
  change(wanted);
  record.save(wanted);
}

void require_not_ended(const Record& record, const store::Status& status) {
  if (store::has_ended(status.state)) {
    throw InputError("{} has ended: {}", record.name(), store::name_of(status.state));
  }
}

// The status once no supervisor is writing it, which takes as long as the ranks need to save.
store::Status await_supervisor(const Record& record) {
  const spec::JobSpec job = record.submission().job;
  const auto deadline =
      Clock::now() + job.restart.grace + 30s + (job.teardown.empty() ? 0s : job.teardown_timeout);
  const store::Status status = watch(record, [&](const store::Status& seen) {
    return !record.supervised(seen) || Clock::now() > deadline;
  });
  if (!at_rest(status) && record.supervised(status)) {
    throw Error("{} has been told, but has not stopped yet", record.name());
  }
  return status;
}

void settle(const Record& record, State state, const std::string& word, std::optional<int> code) {
  store::Status status = record.status();
  status.settle(state, word, code);
  status.note(unix_ms(), word);
  record.save(status);
}

void cancel_job(const Record& record, const store::Status& status) {
  request(record, [](store::Request& wanted) { wanted.cancel = true; });
  const auto tell_slurm = [&] {
    if (const auto id = store::batch_job(record.origin()); id && store::queued_job(record))
      slurm::cancel(*id);
  };
  const spec::JobSpec job = record.submission().job;
  // Once told, Slurm would give `teardown` and the copying back only its KillWait.
  const bool tears_down =
      (!job.teardown.empty() || host::has_buckets(job)) && record.supervised(status);
  if (!tears_down) tell_slurm();
  await_supervisor(record);
  if (!store::has_ended(record.status().state)) {
    if (tears_down) tell_slurm();
    host::remove_fetched_images(job);
    if (!job.teardown.empty()) log_line("teardown has not run, since the job had no nodes");
    settle(record, State::Cancelled, "cancelled", 128 + SIGTERM);
  }
  if (const std::string kept = host::where_the_data_is(job); !kept.empty()) log_line(kept);
}

// Before the running tasks, whose places the waiting ones would take.
void cancel_waiting_tasks(const std::vector<store::Observed>& tasks) {
  std::vector<std::string> scancel{"scancel", "--quiet"};
  std::vector<Record> waiting;
  for (const auto& [task, status] : tasks) {
    request(task, [](store::Request& wanted) { wanted.cancel = true; });
    const auto job = store::batch_job(task.origin());
    if (!job || !job->task || status.state != State::Pending || task.supervised(status)) continue;
    scancel.push_back(job->text());
    waiting.push_back(task);
  }
  if (!waiting.empty()) slurm::run({scancel});
  for (const Record& task : waiting) settle(task, State::Cancelled, "cancelled", 128 + SIGTERM);
}

// Gives a few words on the environment that the job will have, unless that is simply its own.
std::string check_environment(const Record& record, bool held, bool new_environment) {
  const auto own = record.environment();
  // Slurm keeps the environment of a job that it holds, and of no other.
  const bool kept = held && !new_environment;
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

}  // namespace

void require_this_cluster(const Record& record, const store::Status& status) {
  if (store::has_ended(status.state)) return;
  if (const auto cluster = store::other_cluster_of(record)) {
    throw InputError("{} is on the cluster {}, and has not ended; run this there", record.name(),
                     *cluster);
  }
}

Record record_to_steer(const std::string& name) {
  Record record = store::find_job(name, store::Purpose::steer).only_record();
  require_this_cluster(record, record.status());
  return record;
}

bool end_jobs(std::vector<store::Observed> jobs) {
  std::erase_if(jobs,
                [](const store::Observed& job) { return store::has_ended(job.status.state); });
  if (jobs.size() > 1) cancel_waiting_tasks(jobs);
  for (const auto& [record, status] : jobs) {
    if (!store::has_ended(record.status().state)) cancel_job(record, status);
  }
  return !jobs.empty();
}

int cancel(const std::vector<std::string>& names, bool json) {
  // A mistyped name stops it before anything has ended.
  std::vector<store::Job> named;
  for (const std::string& name : names) {
    named.push_back(store::require_job(name, store::Purpose::cancel));
    for (const Record& record : named.back().records) require_this_cluster(record, record.status());
  }
  Json results = Json::array();
  for (const store::Job& job : named) {
    const std::string& name = job.name;
    const bool active = end_jobs(store::Observer().observe(job.records));
    const std::vector<store::Observed> jobs = store::Observer().observe(job.records);
    for (const auto& [record, status] : jobs) {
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
  const Record record = record_to_steer(name);
  require_not_ended(record, store::observe(record));
  request(record, [](store::Request& wanted) { wanted.suspend = true; });
  const store::Status status = await_supervisor(record);
  require_not_ended(record, status);
  if (const auto job = store::batch_job(record.origin()); job && status.state != State::Suspended) {
    slurm::control({"uhold", job->text()});
    settle(record, State::Suspended, "suspended", exit_resumable);
  }
  fmt::print("{0} is suspended; `sgang resume {0}` continues it\n", name);
  return 0;
}

int resume(const std::string& name, bool new_environment) {
  const Record record = record_to_steer(name);
  if (const State state = store::observe(record).state; state != State::Suspended) {
    throw InputError("{} is not suspended: it is {}", name, store::name_of(state));
  }
  if (!record.is_latest()) throw InputError("{} has been submitted again since", name);
  store::Owner owner = record.owner();
  if (!fs::exists(owner.project)) {
    throw InputError("the project of {0} is gone; if it has moved, run `sgang adopt {1}` there",
                     name, owner.project);
  }
  if (!owner.on(slurm::cluster_name())) {
    throw InputError("{} belongs to the cluster {}; resume it there", name, owner.cluster);
  }
  if (const auto rival = Rivals(owner).of(record.submission().job, true))
    throw InputError("{}", *rival);
  // The supervisor records the suspension before it has Slurm hold the job.
  for (const auto deadline = Clock::now() + 30s;
       record.supervised(record.status()) && Clock::now() < deadline;) {
    std::this_thread::sleep_for(20ms);
  }
  const auto job = store::queued_job(record);
  const bool held = job && job->held();
  const std::string environment = check_environment(record, held, new_environment);
  if (!environment.empty()) log_line(environment);
  request(record, [](store::Request& wanted) { wanted.suspend = false; });
  const store::Status before = record.status();
  settle(record, State::Restarting,
         new_environment && !environment.empty() ? "resumed; " + environment : "resumed",
         std::nullopt);
  try {
    if (held && !new_environment) {
      slurm::control({"release", store::batch_job(record.origin()).value().text()});
    } else {
      // Slurm no longer holds their values.
      for (const spec::JobSpec stored = record.submission().job;
           const spec::Secret* secret : spec::secrets_for_nodes(stored)) {
        if (secret->file.empty() && !stored.has_setup()) {
          spec::secret_bytes(*secret, process::current_environment());
        }
      }
      const auto old = store::batch_job(record.origin());
      store::enqueue(record);
      if (held) slurm::cancel(old.value());
      owner.cluster = slurm::cluster_name();
      record.save(owner);
      record.save(store::EnvironmentDigests::of(process::current_environment()));
    }
  } catch (const Error&) {
    record.save(before);
    throw;
  }
  fmt::print("{} resumes as Slurm job {}\n", name, record.origin().slurm_job.value_or(0));
  return 0;
}

int scale(const std::string& name, int replicas, const std::string& partition) {
  const Record record = record_to_steer(name);
  require_not_ended(record, store::observe(record));
  const spec::JobSpec job = record.submission().job;
  if (!job.elastic()) {
    throw InputError("{} has a fixed size; only a job with replicas: {{min, max}} can be scaled",
                     name);
  }
  if (const spec::Role& workers = job.roles.front();
      replicas < workers.min_replicas || replicas > workers.max_replicas) {
    throw InputError("{} runs on {} to {} replicas, not {}", name, workers.min_replicas,
                     workers.max_replicas, replicas);
  }
  if (!partition.empty()) slurm::control({"show", "partition", partition});
  request(record, [&](store::Request& wanted) {
    wanted.replicas = replicas + job.servers();
    wanted.partition = partition;
  });
  fmt::print("{} will run on {}\n", name, counted(replicas, "replica"));
  return 0;
}

}  // namespace sgang::cli
