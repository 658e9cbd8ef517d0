#pragma once

#include "launcher/supervisor/core/policy.h"
#include "launcher/supervisor/core/sizing.h"

namespace sgang::supervisor {

// The policy for programs that go on in place: the survivors of a failure keep their processes and
// their state, and form the roster's next generation with a replacement or without.
class Regroup final : public Policy {
 public:
  Regroup(Context& context, Agents& agents, Sizing& sizing);

  void take_over() override;
  void admit(const Slot& slot) override { agents_.start(slot); }
  Decision ready(const Slot& slot, const protocol::Ready& ready) override;
  void died(const Slot& slot) override;
  Decision exited(const Slot& slot, const protocol::Exited& exit) override;
  Decision failed(const Slot& slot, const Failure& failure) override;
  Decision unreachable(const Slot& slot, Ending ending) override;
  void stop() override;
  Decision tick() override;

 private:
  Decision engine_finished(const Slot& slot, const protocol::Exited& exit);
  Decision program_failed(const Slot& slot, const Failure& failure);
  bool count(const Slot& slot, const Failure& failure);
  Decision give_up(const Slot& failed, Ending ending);
  // Whether each rank has the whole state.
  bool replicated() const;
  bool rank_zero_can_come() const;
  void update_quorum();
  bool restarts_if_stuck() const;
  Decision watch_replacements();
  void leave_stuck_ranks_behind();
  Decision watch_stop();

  Context& context_;
  Agents& agents_;
  Sizing& sizing_;
  std::optional<Quorum> quorum_;
  Time next_look_;                   // at the replacements
  std::optional<Time> saved_since_;  // in a stop, with no step left to save
  std::optional<Time> waiting_since_;
};

}  // namespace sgang::supervisor
