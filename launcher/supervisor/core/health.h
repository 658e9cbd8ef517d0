#pragma once

#include "launcher/supervisor/core/context.h"
#include "launcher/supervisor/core/exits.h"
#include "launcher/supervisor/core/roster.h"

namespace sgang::supervisor {

// Notices what does not happen: an agent that does not report or falls silent, and a job that takes
// no step.
class Health {
 public:
  Health(Context& context, const Slots& slots, const Roster& roster);

  // Its agent must report within that time. With none, it may take until another of its launch has.
  void expect_report(const Slot& slot, std::optional<Duration> within);
  void reported(const Slot& slot);
  void heard(const Slot& slot) { timers_[slot.rank].heard = context_.now.time; }
  Time last_heard(const Slot& slot) const { return timers_[slot.rank].heard; }
  // The agents that are overdue.
  std::vector<Failure> find_silent();

  // Each rank says in its beats how many steps it has committed.
  void is_at(const Slot& slot, uint64_t step) { timers_[slot.rank].step = step; }
  uint64_t highest_step() const;
  void progressed() { progressed_ = context_.now.time; }
  void aborted(const Slot& slot);
  bool is_aborted(const Slot& slot) const { return timers_[slot.rank].aborted.has_value(); }
  // It has left its generation, or has a new program.
  void clear_abort(const Slot& slot) { timers_[slot.rank].aborted.reset(); }
  bool stalled();
  std::string stall_text() const;
  // The ranks that have not answered an Abort. In a stop, also those that have not followed a rank
  // which left their generation at `left_at`. In a stall, also those that have not asked to join.
  std::vector<Failure> find_stuck(std::optional<Time> left_at);

 private:
  struct Timers {
    Time heard;
    std::optional<Time> report_by;
    std::optional<Time> aborted;
    uint64_t step = 0;
  };

  bool node_lives(const std::string& node) const;
  Time await_prolog(Time due);
  void check_by(Time time) { next_check_ = std::min(next_check_, time); }

  Context& context_;
  const Slots& slots_;
  const Roster& roster_;
  std::vector<Timers> timers_;        // by rank
  std::optional<Time> first_report_;  // in the last launch of all the ranks
  // All the slots are walked only at these times, so a message costs the same however many they
  // are.
  Time next_check_ = Time::max();
  Time next_stall_check_;
  Time progressed_;
  bool told_of_prolog_ = false;
};

}  // namespace sgang::supervisor
