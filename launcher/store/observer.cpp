#include "launcher/store/observer.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/store/aftermath.h"
#include "launcher/store/parallel.h"
#include "launcher/store/queue.h"

namespace sgang::store {
namespace {

// Between making a record and handing it to Slurm or a supervisor: sbatch may be slow to answer.
constexpr int64_t handover_ms = 60'000;
// Between the clocks of the submitting host and of slurmctld.
constexpr int64_t clock_error_ms = 300'000;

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

void Observer::ask(const std::vector<Record>& records, const std::vector<Reading>& readings) {
  std::map<std::string, Answer> answers;
  std::map<std::string, std::string> clusters;
  for (size_t i = 0; i < records.size(); ++i) {
    const Reading& reading = readings[i];
    const auto id = batch_job(reading.origin);
    if (!reading.doubtful || !id || reading.origin.sandbox != sandbox_id() || reading.word)
      continue;
    answers[records[i].path()] = {reading.status.heartbeat_ms, id};
    // Inside a sandbox, its id has said so already.
    if (sandbox_id().empty()) clusters[records[i].path()] = records[i].owner().cluster;
  }
  if (answers.empty()) return;
  answers_ = std::move(answers);
  std::map<std::string, slurm::JobInfo> queue;
  try {
    std::vector<slurm::JobId> ids;
    for (auto& [path, answer] : answers_) {
      if (const Owner owner{clusters[path]};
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
    if (found != queue.end() && stands_for(found->second, Record(path))) {
      answer.job = found->second;
      if (!answer.job->ended()) continue;
      answer.last_word = {answer.heartbeat_ms, answer.job->state, answer.job->end_ms.value_or(0)};
    } else {
      forgotten.push_back(answer.id->text());
    }
  }
  std::multimap<std::string, slurm::PastJob> past;
  for (const slurm::PastJob& job : slurm::query_past(forgotten)) past.emplace(job.id, job);

  for (auto& [path, answer] : answers_) {
    if (!answer.error.empty() || (answer.job && !answer.last_word)) continue;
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

void Observer::correct(const Record& record, Reading& reading) const {
  Status& status = reading.status;
  const Origin& origin = reading.origin;
  const auto id = batch_job(origin);
  std::optional<LastWord> word = reading.word;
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
  std::vector<Reading> readings(records.size());
  const auto for_each_doubtful = [&](const auto& action) {
    for_each_in_parallel(records.size(), [&](size_t i) {
      try {
        if (readings[i].doubtful) action(records[i], readings[i]);
      } catch (const std::exception&) {
        readings[i] = {.doubtful = false, .failure = std::current_exception()};
      }
    });
  };
  const auto read = [](const Record& record, Reading& reading) {
    Status& status = reading.status = record.status();
    reading.origin = record.origin();
    if (const auto job = reading.origin.slurm_job;
        job && std::ranges::count(status.slurm_jobs, *job) == 0) {
      status.slurm_jobs.push_back(*job);
    }
    reading.doubtful = !is_current(record, status);
    reading.word = reading.doubtful ? kept_word(record, status) : std::nullopt;
  };
  for_each_doubtful(read);
  if (!asked_ || Clock::now() - *asked_ >= pause_) ask(records, readings);
  for_each_doubtful([&](const Record& record, Reading& reading) {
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

}  // namespace sgang::store
