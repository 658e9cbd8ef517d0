#pragma once

#include "launcher/supervisor/core/policy.h"

namespace sgang::supervisor {

// The policy for programs that start again: when one rank fails, all are restarted. Every launch
// begins under it, and a program that has left its training loop returns to it.
class Restart final : public Policy {
 public:
  Restart(Context& context, Agents& agents) : context_(context), agents_(agents) {}

  void take_over() override;
  void admit(const Slot& slot) override;
  Decision ready(const Slot& slot, const protocol::Ready& ready) override;
  Decision exited(const Slot& slot, const protocol::Exited& exit) override;
  Decision failed(const Slot& slot, const Failure& failure) override;
  Decision unreachable(const Slot&, Ending ending) override {
    return Decision::end(std::move(ending));
  }
  void stop() override;
  Decision tick() override;
  std::vector<Failure> take_unanswered() override { return std::exchange(failures_, {}).all(); }
  const FirstFailure& failures() const { return failures_; }

 private:
  Decision exited_in_a_stop(const Slot& slot, const protocol::Exited& exit);
  void fail(const Slot& slot, Failure failure);
  Decision answer(const Failure& failure);
  Decision check_success() const;
  Decision check_rendezvous();
  void signal();

  Context& context_;
  Agents& agents_;
  FirstFailure failures_;
  std::vector<int> asking_;  // the ranks that have exited with one of restart.requeue_on_exit
  std::string request_;      // the first of them, in words
  bool told_unsaved_ = false;
  // For the program's first generation, which needs every rank.
  const Slot* waiting_ = nullptr;
  const Slot* ended_without_joining_ = nullptr;
};

}  // namespace sgang::supervisor
