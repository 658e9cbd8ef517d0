// Commands that change a job after it is submitted. They leave a request in its record, which the
// supervisor reads several times a second.

#include <csignal>
#include <thread>

#include "base/clock.h"
#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/follow.h"
#include "launcher/cli/rivals.h"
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
  const auto deadline = Clock::now() + record.submission().job.restart.grace + 30s;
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
  status.note(word);
  record.save(status);
}

}  // namespace

int cancel(const std::string& name) {
  const Record record = Record::require(name);
  if (const store::Status status = store::observe(record); store::has_ended(status.state)) {
    fmt::print("{} has already ended: {}\n", name, store::name_of(status.state));
    return 0;
  }
  request(record, [](store::Request& wanted) { wanted.cancel = true; });
  if (const auto job = record.origin().slurm_job; job && store::queued_job(record))
    slurm::cancel(*job);
  await_supervisor(record);
  if (!store::has_ended(record.status().state))
    settle(record, State::Cancelled, "cancelled", 128 + SIGTERM);
  fmt::print("{} {}\n", name, lower(store::name_of(record.status().state)));
  return 0;
}

int suspend(const std::string& name) {
  const Record record = Record::require(name);
  require_not_ended(record, store::observe(record));
  request(record, [](store::Request& wanted) { wanted.suspend = true; });
  const store::Status status = await_supervisor(record);
  require_not_ended(record, status);
  if (const auto job = record.origin().slurm_job; job && status.state != State::Suspended) {
    slurm::control({"uhold", std::to_string(*job)});
    settle(record, State::Suspended, "suspended", exit_resumable);
  }
  fmt::print("{0} is suspended; `sgang resume {0}` continues it\n", name);
  return 0;
}

int resume(const std::string& name) {
  const Record record = Record::require(name);
  if (const State state = store::observe(record).state; state != State::Suspended) {
    throw InputError("{} is not suspended: it is {}", name, store::name_of(state));
  }
  if (const auto rival = checkpoint_rival(record.submission().job)) throw InputError("{}", *rival);
  // The supervisor records the suspension before it has Slurm hold the job.
  for (const auto deadline = Clock::now() + 30s;
       record.supervised(record.status()) && Clock::now() < deadline;) {
    std::this_thread::sleep_for(20ms);
  }
  request(record, [](store::Request& wanted) { wanted.suspend = false; });
  const auto job = store::queued_job(record);
  const store::Status before = record.status();
  settle(record, State::Restarting, "resumed", std::nullopt);
  try {
    if (job && !job->ended() && job->reason.find("eld") != std::string::npos) {
      slurm::control({"release", std::to_string(record.origin().slurm_job.value_or(0))});
    } else {
      store::enqueue(record);
    }
  } catch (const Error&) {
    record.save(before);
    throw;
  }
  fmt::print("{} resumes as Slurm job {}\n", name, record.origin().slurm_job.value_or(0));
  return 0;
}

int scale(const std::string& name, int replicas, const std::string& partition) {
  const Record record = Record::require(name);
  require_not_ended(record, store::observe(record));
  const spec::JobSpec job = record.submission().job;
  if (!job.elastic()) {
    throw InputError("{} has a fixed size; only a job with replicas: {{min, max}} can be scaled",
                     name);
  }
  if (replicas < job.least_ranks() || replicas > job.ranks()) {
    throw InputError("{} runs on {} to {} replicas, not {}", name, job.least_ranks(), job.ranks(),
                     replicas);
  }
  if (!partition.empty()) slurm::control({"show", "partition", partition});
  request(record, [&](store::Request& wanted) {
    wanted.replicas = replicas;
    wanted.partition = partition;
  });
  fmt::print("{} will run on {}\n", name, counted(replicas, "replica"));
  return 0;
}

}  // namespace sgang::cli
