#include "launcher/store/observer.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/store/aftermath.h"
#include "launcher/store/queue.h"

namespace sgang::store {
namespace {

// Between making a record and handing it to Slurm or a supervisor: sbatch may be slow to answer.
constexpr int64_t handover_ms = 60'000;
// Between the clocks of the submitting host and of slurmctld.
constexpr int64_t clock_error_ms = 300'000;

Status read_status(const Record& record) {
  Status status = record.status();
  const auto job = record.origin().slurm_job;
  if (job && std::ranges::count(status.slurm_jobs, *job) == 0) status.slurm_jobs.push_back(*job);
  return status;
}

bool is_current(const Record& record, const Status& status) {
  return has_ended(status.state) || status.state == State::Suspended || record.supervised(status);
}

std::optional<LastWord> kept_word(const Record& record, const Status& status) {
  const auto word = record.last_word();
  return word && word->heartbeat_ms == status.heartbeat_ms ? word : std::nullopt;
}

void go_by_the_record(Status& status, const std::string& why) {
  status.heard.error = why;
  status.reason = "as last stored, for Slurm cannot be asked: " + why;
}

std::map<std::string, slurm::JobInfo> queue_by_id(const std::vector<slurm::JobId>& ids) {
  std::map<std::string, slurm::JobInfo> jobs;
  if (ids.size() == 1) {
    if (const auto job = slurm::query(ids[0])) jobs[ids[0].text()] = *job;
  } else if (!ids.empty()) {
    for (const slurm::JobInfo& job : slurm::query_own()) {
      jobs[job.id.ends_with("+0") ? split(job.id, '+').front() : job.id] = job;
    }
  }
  return jobs;
}

}  // namespace

void Observer::ask(const std::vector<Observed>& doubtful) {
  std::map<fs::path, Answer> answers;
  std::vector<slurm::JobId> ids;
  for (const auto& [record, status] : doubtful) {
    try {
      const Origin origin = record.origin();
      const auto id = batch_job(origin);
      if (!id || origin.sandbox != sandbox_id() || kept_word(record, status)) continue;
      answers[record.path()] = {status.heartbeat_ms, id};
      ids.push_back(*id);
    } catch (const Error&) {
      continue;  // Reported when it is read again.
    }
  }
  if (ids.empty()) return;
  answers_ = std::move(answers);
  std::map<std::string, slurm::JobInfo> queue;
  try {
    queue = queue_by_id(ids);
  } catch (const slurm::Refusal& refusal) {
    for (auto& [path, answer] : answers_) answer.error = refusal.what();
  }
  asked_ = Clock::now();

  std::vector<std::string> forgotten;
  for (auto& [path, answer] : answers_) {
    const auto found = queue.find(answer.id->text());
    if (found != queue.end() && stands_for(found->second, Record(path))) {
      answer.job = found->second;
      if (!answer.job->ended()) continue;
      answer.last_word = {answer.heartbeat_ms, answer.job->state, answer.job->end_ms.value_or(0)};
    } else if (answer.error.empty()) {
      forgotten.push_back(answer.id->text());
    }
  }
  std::multimap<std::string, slurm::PastJob> past;
  for (const slurm::PastJob& job : slurm::query_past(forgotten)) past.emplace(job.id, job);

  for (auto& [path, answer] : answers_) {
    const Record record(path);
    for (auto [at, end] = past.equal_range(answer.id->text()); at != end && !answer.job; ++at) {
      const slurm::PastJob& job = at->second;
      const std::string name =
          answer.id->task ? fmt::format("{}_{}", job.name, *answer.id->task) : job.name;
      // A requeue for preemption or a dead node leaves a line too, which is not the job's end.
      const bool requeued = job.end_ms + clock_error_ms < answer.heartbeat_ms;
      if (name != record.name() || requeued ||
          job.submitted_ms + clock_error_ms < record.submitted_ms()) {
        continue;
      }
      answer.last_word = {answer.heartbeat_ms, job.state, job.end_ms};
    }
    try {
      if (answer.last_word) record.save(*answer.last_word);
    } catch (const Error&) {
      continue;  // Over its quota, or someone else's: Slurm is asked again next time.
    }
  }
}

void Observer::correct(const Record& record, Status& status) const {
  const Origin origin = record.origin();
  const auto id = batch_job(origin);
  std::optional<LastWord> word = kept_word(record, status);
  if (id && !word && origin.sandbox.empty() && !sandbox_id().empty()) {
    return go_by_the_record(status, "the job is on the cluster outside this sandbox");
  }
  if (id && origin.sandbox == sandbox_id() && !word) {
    const auto found = answers_.find(record.path());
    // It has changed since Slurm was asked.
    if (found == answers_.end() || found->second.heartbeat_ms != status.heartbeat_ms ||
        found->second.id != id) {
      return;
    }
    const Answer& answer = found->second;
    if (!answer.error.empty()) return go_by_the_record(status, answer.error);
    if (const auto& job = answer.job; job && !job->ended()) {
      if (status.state == State::Running) {
        status.settle(State::Restarting,
                      "its supervisor is silent, and Slurm has the job as " + job->state,
                      std::nullopt);
      }
      if (job->state != "PENDING") return;
      status.heard.waits_for = job->reason;
      status.heard.expected_start_ms = job->start_ms;
      if (job->reason != "None") status.reason = job->reason;
      return;
    }
    word = answer.last_word;
  }
  if (status.boot_id.empty() && !id && unix_ms() - status.heartbeat_ms < handover_ms) return;
  settle_unsupervised(record, origin, word, status);
}

std::vector<Observed> Observer::observe(const std::vector<Record>& records,
                                        std::vector<std::string>* problems) {
  std::vector<Observed> seen;
  std::vector<Observed> doubtful;
  const auto tolerantly = [&](const Record& record, const auto& action) {
    try {
      action();
    } catch (const Error& error) {
      if (problems == nullptr) throw;
      std::error_code ignored;
      if (fs::exists(record.path(), ignored)) problems->emplace_back(error.what());
    }
  };
  for (const Record& record : records) {
    tolerantly(record, [&] {
      Status status = read_status(record);
      (is_current(record, status) ? seen : doubtful).push_back({record, std::move(status)});
    });
  }
  if (!asked_ || Clock::now() - *asked_ >= pause_) ask(doubtful);
  for (const Observed& before : doubtful) {
    tolerantly(before.record, [&] {
      // The supervisor may have started, or finished, in the meantime.
      Status status = read_status(before.record);
      if (!is_current(before.record, status)) correct(before.record, status);
      seen.push_back({before.record, std::move(status)});
    });
  }
  std::map<std::string_view, size_t> order;
  for (const Record& record : records) order.emplace(record.path().native(), order.size());
  std::ranges::sort(seen, {},
                    [&](const Observed& one) { return order[one.record.path().native()]; });
  return seen;
}

}  // namespace sgang::store
