#pragma once

#include "launcher/supervisor/core/drain.h"
#include "launcher/supervisor/core/policy.h"
#include "launcher/supervisor/core/progress.h"
#include "launcher/supervisor/core/sizing.h"

namespace sgang::supervisor {

// A job's ranks in one allocation, through the stages running, stopping, draining and over. It
// holds one policy, which answers their failures.
class Gang {
 public:
  Gang(Context& context, Agents& agents, JoiningJobs& joining_jobs, Progress& progress);

  void launch();
  void take_over(const std::vector<SlotState>& slots);
  // The ranks get restart.grace to save and exit.
  void stop(Ending ending);
  // The ranks are ended now.
  void end(Ending ending);

  void on(const event::Connected& connected);
  void on(const event::Received& received);
  void on(const event::Disconnected& disconnected);
  void on(const event::SrunEnded& ended);
  void on(const event::NodesProbed& probed) { drain_.on(probed); }
  void tick();

  // Whether a launch has failed in a way that Slurm may be able to explain, since the last call.
  bool take_failed_launch() { return std::exchange(failed_launch_, false); }

 private:
  bool active() const;
  void set_policy(Recovery recovery);
  // The failures that were awaiting an answer are the new policy's to answer.
  void hand_over(const std::vector<Failure>& unanswered);
  void carry_out(Decision decision);

  const Slot* slot_for(const protocol::Hello& hello);
  void hear(const Slot& slot, const protocol::Message& message);
  bool hear_of_rescued_state(const protocol::Message& message);
  void ready(const Slot& slot, const protocol::Ready& ready);
  void joined(const Slot& slot, const protocol::Joined& joined);
  void go_on_in_place();
  void left_loop(const Slot& slot);
  void introduce_stores();
  void leave_rescue();
  void kept_loop_began(const protocol::LoopBegan& began);
  void warned(const Slot& slot);
  void lose(const Failure& failure);

  void watch_health();
  void watch_stop();
  void drain();
  void finish_draining();
  void tell_of_unsaved_steps();

  Context& context_;
  Agents& agents_;
  JoiningJobs& joining_jobs_;
  Progress& progress_;
  Sizing sizing_;
  Drain drain_;
  std::unique_ptr<Policy> policy_;

  // Generations in a row that broke with no step taken and no rank to blame.
  std::set<uint64_t> broken_generations_;
  uint64_t joined_generation_ = 0;
  bool failed_launch_ = false;
};

}  // namespace sgang::supervisor
