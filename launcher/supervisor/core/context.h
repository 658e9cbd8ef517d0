#pragma once

#include <algorithm>

#include "launcher/job/job_spec.h"
#include "launcher/supervisor/core/snapshot.h"

namespace sgang::supervisor {

// What all parts of the core share: the job, its state, the time, and the actions decided on.
struct Context {
  const spec::JobSpec& job;
  Allocation allocation;
  store::Status status;
  JobState state;
  store::Request request;
  bool record_outage = false;

  Now now;
  Time wake_at = Time::max();
  std::vector<Action> actions;
  bool status_changed = true;  // in a way that should be published soon

  store::Ledger& ledger() { return status.ledger; }
  bool running() const { return state.stage == Stage::running; }
  // Whether sgang writes the checkpoints of the program that runs now, and so can requeue it
  // freely.
  bool saves_steps() const { return job.train || status.ledger.takes_steps; }

  template <typename Kind>
  void act(Kind action) {
    actions.emplace_back(std::move(action));
  }
  // Adds to the job's story, in its status and its log.
  void note(std::string text) {
    status.note(now.unix_ms, text);
    status_changed = true;
    act(action::Log{std::move(text)});
  }
  // There will be a Tick by then.
  void wake_by(Time time) { wake_at = std::min(wake_at, time); }
  // If that time has not come yet, there will be a Tick when it does.
  bool reached(Time time) {
    if (now.time < time) wake_by(time);
    return now.time >= time;
  }
  bool reached_unix(int64_t ms) { return reached(now.time + Duration(ms - now.unix_ms)); }
};

}  // namespace sgang::supervisor
