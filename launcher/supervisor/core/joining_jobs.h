#pragma once

#include <functional>

#include "launcher/supervisor/core/context.h"

namespace sgang::supervisor {

// The Slurm jobs that wait in the queue to bring an elastic job one more replica each.
class JoiningJobs {
 public:
  explicit JoiningJobs(Context& context) : context_(context) {}

  // Keeps `missing` of them in the queue. `avoided` gives the nodes to keep them off.
  void seek(int missing, const std::function<std::vector<std::string>()>& avoided);
  void arrived();
  void submitted(const event::JoinersSubmitted& answer);
  void counted(const event::JoinersCounted& answer);
  void cancel_waiting();
  // Also those that run, and any that are being submitted.
  void cancel_all();
  bool submitting() const { return submitting_; }

 private:
  Duration next_pause();
  void recount();

  Context& context_;
  int queued_ = 0;
  std::string partition_;
  bool submitting_ = false;
  bool counting_ = false;
  bool unwanted_ = false;  // those that are being submitted
  Duration pause_{};
  Time next_submission_;
  Time next_count_;
};

}  // namespace sgang::supervisor
