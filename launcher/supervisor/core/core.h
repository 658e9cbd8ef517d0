#pragma once

#include "launcher/supervisor/core/conclusion.h"
#include "launcher/supervisor/core/gang.h"

namespace sgang::supervisor {

// All that a supervisor decides, as a pure function of events and time: the same events at the same
// times give the same actions. Its caller repeats these steps:
//
//   1. Wait for events, until wake_at() at the latest.
//   2. handle() each of them, and then a Tick.
//   3. Store take_changes(), for a supervisor that may take over.
//   4. Carry out take_actions(), in order.
class Core {
 public:
  // What the job's record holds.
  struct Recorded {
    store::Status status;
    store::Request request;
    store::History history;
  };

  // With a snapshot, it takes over from a supervisor that has died in this allocation.
  Core(const spec::JobSpec& job, Allocation allocation, Recorded recorded,
       const std::optional<Snapshot>& snapshot, Now now);
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;

  void handle(const Event& event, Now now);
  SnapshotChanges take_changes();
  // Exchanges them for the caller's list, whose memory is used again.
  void take_actions(std::vector<Action>& actions);
  Time wake_at() const { return context_.wake_at; }

  // As of the last Publish, and perhaps newer.
  const store::Status& status() const { return context_.status; }
  std::optional<store::History> take_history() { return progress_.take_history(); }
  const JobState& state() const { return context_.state; }

 private:
  void begin();
  void take_over(const Snapshot& snapshot);

  void on(const event::Tick& tick);
  void on(const event::Signalled& signalled);
  void on(const event::RequestRead& read);
  void on(const event::RecordOutage& outage) { context_.record_outage = outage.ongoing; }
  void on(const event::Superseded& superseded);
  void on(const event::Broke& broke) { gang_.stop({Ending::Kind::failed, broke.error}); }
  void on(const event::HookNews& news);
  void on(const event::CheckpointsFound& found);
  void on(const event::Prepared& prepared);
  void on(const event::JobQueried& answer);
  void on(const event::JoinersSubmitted& answer) { joining_jobs_.submitted(answer); }
  void on(const event::JoinersCounted& answer) { joining_jobs_.counted(answer); }

  void stop_if_due();
  void prepare();
  void describe_ranks();
  void publish(bool flush);

  Context context_;
  Agents agents_{context_};
  Progress progress_;
  JoiningJobs joining_jobs_{context_};
  SlurmWatch slurm_{context_};
  Gang gang_{context_, agents_, joining_jobs_, progress_};
  Conclusion conclusion_{context_, slurm_, joining_jobs_};
  ChangeDetector changes_;

  enum class Preparation : uint8_t { not_begun, running, interrupted } preparation_{};
  bool idle_ = false;                // the job had ended before this allocation began
  bool asked_about_launch_ = false;  // Slurm has been asked why a launch failed
  bool asked_why_ = false;           // or why the ranks were warned
  uint64_t described_ = 0;           // the Slots::version() that status.ranks shows
  std::optional<Time> published_;
};

}  // namespace sgang::supervisor
