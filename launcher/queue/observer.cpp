#include "launcher/queue/observer.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/queue/batch_job.h"
#include "launcher/queue/state/inference.h"
#include "launcher/slurm/config.h"
#include "launcher/store/parallel.h"

namespace sgang::queue {
namespace {

// The most that we allow between the clocks of the submitting host and of slurmctld.
constexpr int64_t clock_error_ms = 300'000;
// Longer than a job takes to stop. What Slurm printed before that is from an earlier allocation.
constexpr int64_t recent_output_ms = 300'000;

std::optional<store::SlurmEnd> kept_end(const store::Record& record, const store::Status& status,
                                        const store::Origin& origin) {
  const auto end = record.slurm_end();
  const bool applies = end && end->heartbeat_ms == status.heartbeat_ms &&
                       (!end->slurm_job || end->slurm_job == origin.slurm_job);
  return applies ? end : std::nullopt;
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

void Observer::ask(const std::vector<store::Record>& records,
                   const std::vector<Reading>& readings) {
  std::map<std::string, Answer> answers;
  std::map<std::string, std::string> clusters;
  for (size_t i = 0; i < records.size(); ++i) {
    const Reading& reading = readings[i];
    const auto id = batch_job(reading.origin);
    if (!reading.doubtful || !id || reading.origin.sandbox != store::sandbox_id() ||
        reading.kept_end)
      continue;
    answers[records[i].path()] = {reading.status.heartbeat_ms, reading.status.last_change_ms(), id};
    // Inside a sandbox, the sandbox's id has already shown that the job is this cluster's.
    if (store::sandbox_id().empty()) clusters[records[i].path()] = records[i].owner().cluster;
  }
  if (answers.empty()) return;
  answers_ = std::move(answers);
  std::map<std::string, slurm::JobInfo> queue;
  try {
    std::vector<slurm::JobId> ids;
    for (auto& [path, answer] : answers_) {
      if (const store::Owner owner{clusters[path]};
          owner.cluster.empty() || owner.on(slurm::cluster_name())) {
        ids.push_back(answer.id.value());
      } else {
        answer.error = "the job is on the cluster " + owner.cluster;
      }
    }
    queue = queue_by_id(ids);
  } catch (const slurm::Refusal& refusal) {
    for (auto& [path, answer] : answers_) answer.error = refusal.what();
  }
  asked_ = Clock::now();

  std::vector<std::string> forgotten;
  for (auto& [path, answer] : answers_) {
    if (!answer.error.empty()) continue;
    const auto found = queue.find(answer.id->text());
    if (found != queue.end() && stands_for(found->second, store::Record(path))) {
      answer.job = found->second;
      if (!answer.job->ended()) continue;
      answer.end = {answer.heartbeat_ms, answer.job->state, answer.job->end_ms.value_or(0),
                    answer.id->number};
    } else {
      forgotten.push_back(answer.id->text());
    }
  }
  std::multimap<std::string, slurm::PastJob> past;
  for (const slurm::PastJob& job : slurm::query_past(forgotten)) past.emplace(job.id, job);

  for (auto& [path, answer] : answers_) {
    if (!answer.error.empty() || (answer.job && !answer.end)) continue;
    const store::Record record(path);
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
      answer.end = {answer.heartbeat_ms, job.state, job.end_ms, answer.id->number};
    }
    try {
      if (answer.end) record.save(*answer.end);
    } catch (const Error&) {
      continue;  // The disk is full, or the record is not ours: Slurm is asked again next time.
    }
  }
}

void Observer::correct(const store::Record& record, Reading& reading) const {
  store::Status& status = reading.status;
  const std::string& sandbox = reading.origin.sandbox;
  Evidence evidence{.now_ms = unix_ms(),
                    .request = reading.request,
                    .batch_job = batch_job(reading.origin),
                    .sandbox_ended = !sandbox.empty() && sandbox != store::sandbox_id(),
                    .end = reading.kept_end};
  if (evidence.batch_job && !evidence.end && !evidence.sandbox_ended) {
    if (sandbox != store::sandbox_id()) {
      evidence.slurm_error = "the job is on the cluster outside this sandbox";
    } else {
      const auto found = answers_.find(record.path());
      // It has changed since Slurm was asked.
      if (found == answers_.end() || found->second.changed_ms != status.last_change_ms() ||
          found->second.id != evidence.batch_job) {
        return;
      }
      const Answer& answer = found->second;
      evidence.slurm_error = answer.error;
      evidence.end = answer.end;
      if (!answer.end) evidence.queued = answer.job;
    }
  }
  if (evidence.slurm_error.empty() && !evidence.queued) {
    std::error_code ignored;
    evidence.claimed =
        evidence.batch_job && fs::exists(record.succession(evidence.batch_job->number), ignored);
    evidence.output = record.slurm_output_since(status.heartbeat_ms - recent_output_ms);
  }
  infer_state(status, evidence);
}

std::vector<Observed> Observer::observe(const std::vector<store::Record>& records,
                                        std::vector<std::string>* problems) {
  std::vector<Reading> readings(records.size());
  const auto for_each_doubtful = [&](const auto& action) {
    store::for_each_in_parallel(records.size(), [&](size_t i) {
      try {
        if (readings[i].doubtful) action(records[i], readings[i]);
      } catch (const std::exception&) {
        readings[i] = {.doubtful = false, .failure = std::current_exception()};
      }
    });
  };
  const auto read = [](const store::Record& record, Reading& reading) {
    store::Status& status = reading.status = record.status();
    reading.origin = record.origin();
    if (const auto job = reading.origin.slurm_job;
        job && std::ranges::count(status.slurm_jobs, *job) == 0) {
      status.slurm_jobs.push_back(*job);
    }
    if (!store::has_ended(status.state)) {
      reading.request = record.request().value_or(store::Request{});
    }
    reading.doubtful = !is_settled(status, reading.request) && !record.supervised(status);
    reading.kept_end = reading.doubtful ? kept_end(record, status, reading.origin) : std::nullopt;
  };
  for_each_doubtful(read);
  if (!asked_ || Clock::now() - *asked_ >= pause_) ask(records, readings);
  for_each_doubtful([&](const store::Record& record, Reading& reading) {
    // The supervisor may have started, or finished, in the meantime.
    read(record, reading);
    if (reading.doubtful) correct(record, reading);
  });

  std::vector<Observed> seen;
  for (size_t i = 0; i < records.size(); ++i) {
    try {
      if (readings[i].failure) std::rethrow_exception(readings[i].failure);
      seen.push_back({records[i], std::move(readings[i].status)});
    } catch (const Error& error) {
      if (problems == nullptr) throw;
      std::error_code ignored;
      if (fs::exists(records[i].path(), ignored)) problems->emplace_back(error.what());
    }
  }
  return seen;
}

store::Status observe(const store::Record& record) {
  return Observer().observe({record}).front().status;
}

bool is_active(const store::Record& record) {
  const store::Status status = observe(record);
  if (status.state != store::State::Suspended) return !store::has_ended(status.state);
  // Before Slurm is asked, since the supervisor clears the request once the job is held.
  const bool to_be_held = record.request().value_or(store::Request{}).suspend;
  const auto id = batch_job(record.origin());
  const auto job = id ? queued_job(record, *id) : std::nullopt;
  if (!job || job->ended() || fs::exists(record.succession(id->number))) return false;
  return job->state == "PENDING" || job->held() || to_be_held;
}

}  // namespace sgang::queue
