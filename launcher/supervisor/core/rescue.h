#pragma once

#include "launcher/supervisor/core/restart.h"

namespace sgang::supervisor {

// The policy for programs whose agents keep their state. It judges a failure as Restart does, but
// then halts the programs and starts them again on the same agents. A slot whose program has ended
// is idle and not done, since its agent's memory is needed until all are released together.
class Rescue final : public Policy {
 public:
  Rescue(Context& context, Agents& agents)
      : context_(context), agents_(agents), restart_(std::in_place, context, agents) {}

  void take_over() override;
  void admit(const Slot&) override {}
  Decision ready(const Slot& slot, const protocol::Ready& ready) override;
  Decision exited(const Slot& slot, const protocol::Exited& exit) override;
  Decision failed(const Slot& slot, const Failure& failure) override;
  Decision unreachable(const Slot& slot, Ending ending) override {
    return restart_->unreachable(slot, std::move(ending));
  }
  void stop() override;
  Decision tick() override;
  std::vector<Failure> take_unanswered() override { return restart_->take_unanswered(); }

 private:
  void make_idle(const Slot& slot, store::State state);
  Decision answer(Decision relaunch);
  bool has_every_agent() const;
  void halt(std::string reason);
  Decision watch_halt();
  void start_again();

  Context& context_;
  Agents& agents_;
  std::optional<Restart> restart_;  // for this run of the programs
  std::vector<int> exited_;         // the ranks whose exits it has yet to answer
};

}  // namespace sgang::supervisor
