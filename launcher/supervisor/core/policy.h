#pragma once

#include "launcher/supervisor/core/agents.h"

namespace sgang::supervisor {

// What a policy wants done with the job as a whole.
struct Decision {
  enum class Kind : uint8_t {
    carry_on,
    stop,      // the ranks get restart.grace to save and exit
    end,       // the ranks are ended now
    relaunch,  // all the ranks start again, for the ending's reason
  };

  Kind kind = Kind::carry_on;
  Ending ending;

  static Decision stop(Ending ending) { return {Kind::stop, std::move(ending)}; }
  static Decision end(Ending ending) { return {Kind::end, std::move(ending)}; }
  static Decision relaunch(std::string reason) {
    return {Kind::relaunch, {.reason = std::move(reason)}};
  }
  explicit operator bool() const { return kind != Kind::carry_on; }
};

// For an error that starting again would not cure.
inline Decision fail_for_good(Context& context, const Slot& slot, const std::string& why,
                              int code) {
  // A command reports no loss for the step that fails, and an older one would mislead.
  if (!context.job.train) context.status.loss.reset();
  return Decision::end({Ending::Kind::failed, slot.name + ": " + why, code});
}

// One way for a job to outlive its ranks' failures. A policy acts on single ranks itself, and
// leaves the job as a whole to the Gang. It is asked only while the job is running or stopping.
//
// A supervisor that takes over makes a new one, so what it must not forget belongs in JobState or
// SlotState.
class Policy {
 public:
  virtual ~Policy() = default;

  // After the slots have been adopted from a supervisor that died.
  virtual void take_over() = 0;
  // The slot's agent has reported, and has no program yet.
  virtual void admit(const Slot& slot) = 0;
  // The slot's program waits for a generation.
  virtual Decision ready(const Slot& slot, const protocol::Ready& ready) = 0;
  // The process that takes its steps has died. Its cause comes with exited().
  virtual void died(const Slot& /*slot*/) {}
  virtual Decision exited(const Slot& slot, const protocol::Exited& exit) = 0;
  // Its agent has gone or is to be evicted, or the policy before this one has left this unanswered.
  virtual Decision failed(const Slot& slot, const Failure& failure) = 0;
  // The ranks live, but their generations keep breaking, as this one has just said.
  virtual Decision unreachable(const Slot& slot, Ending ending) = 0;
  // Asks the ranks to save and exit.
  virtual void stop() = 0;
  // Once after each batch of events.
  virtual Decision tick() = 0;
  // For the policy that follows this one.
  virtual std::vector<Failure> take_unanswered() { return {}; }
};

}  // namespace sgang::supervisor
