#pragma once

#include "launcher/supervisor/core/joining_jobs.h"
#include "launcher/supervisor/core/slurm_watch.h"

namespace sgang::supervisor {

// The work after the ranks are gone: learns from Slurm and the record why they stopped, runs the
// teardown, records the verdict, and has the job requeued, held or moved.
class Conclusion {
 public:
  Conclusion(Context& context, SlurmWatch& slurm, JoiningJobs& joining_jobs)
      : context_(context), slurm_(slurm), joining_jobs_(joining_jobs) {}

  void on(const event::RequestRead& read);
  void on(const event::TornDown& torn_down);
  void on(const event::Flushed& flushed);
  void on(const event::Continued& continued);
  void on(const event::Superseded& superseded);
  // Only once the gang is over.
  void tick();
  // Whether the status must be written now, with a Flushed to follow.
  bool take_flush() { return std::exchange(flush_, false); }
  // The heartbeat stops while Slurm is awaited. This host may be the one that is cut off, and the
  // agents elsewhere then move the job.
  bool keeps_heartbeat() const { return awaiting_ == Awaiting::teardown; }

 private:
  enum class Awaiting : uint8_t { start, slurm, request, teardown, flush, answer, retry, nothing };

  void start();
  void ask_slurm();
  void slurm_has_answered();
  void read_request();
  queue::Verdict judge() const;
  void accept(queue::Verdict verdict);
  bool kept_state() const;
  void tear_down();
  void record();
  void carry_out();
  void confirm_requeue();
  bool retry(bool unanswered);
  void give_up(const std::string& error);
  void finish();

  Context& context_;
  SlurmWatch& slurm_;
  JoiningJobs& joining_jobs_;
  Awaiting awaiting_ = Awaiting::start;
  bool superseded_ = false;
  bool flush_ = false;
  bool recorded_ = false;             // the verdict
  bool taken_over_ = false;           // in the midst of continuing the job
  std::optional<std::string> error_;  // of the last request to continue it
  int tries_ = 0;
  Time first_failure_;  // of those tries
  Time retry_at_;
};

}  // namespace sgang::supervisor
