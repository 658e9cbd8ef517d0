#pragma once

#include "launcher/supervisor/core/agents.h"

namespace sgang::supervisor {

// The stage between a launch and whatever follows it: releases the agents, waits until their
// programs are gone, and finds out whether the allocation's nodes are all still there. Where they
// are not, it gives the job an ending, so that the job moves.
class Drain {
 public:
  Drain(Context& context, Agents& agents) : context_(context), agents_(agents) {}

  void begin();
  // Agents that the last supervisor has released may still be ending their programs.
  void take_over();
  void on(const event::NodesProbed& probed);
  // A released agent has said that it is still writing rescued state.
  void wait_for_save();
  // The user, or the job's successor, will not have that waited for.
  void hurry() { hurried_ = true; }
  bool finished();

 private:
  bool must_fence() const;
  bool agents_have_left();
  bool nodes_are_probed();

  Context& context_;
  Agents& agents_;
  enum class Probe : uint8_t { not_asked, asked, answered } probe_ = Probe::not_asked;
  Time not_before_;
  bool hurried_ = false;
};

}  // namespace sgang::supervisor
