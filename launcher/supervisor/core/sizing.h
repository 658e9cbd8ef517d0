#pragma once

#include "launcher/supervisor/core/agents.h"
#include "launcher/supervisor/core/joining_jobs.h"

namespace sgang::supervisor {

// Keeps a job that recovers in place at the size that is wanted: fills vacant slots from its own
// nodes or from joining jobs, retires ranks, and gives nodes back.
class Sizing {
 public:
  Sizing(Context& context, Agents& agents, JoiningJobs& joining_jobs)
      : context_(context), agents_(agents), joining_jobs_(joining_jobs) {}

  // Gives an ending if too few ranks are left to go on.
  std::optional<Ending> resize();
  // The slot for an agent that has come in a joining job, or null if it is not needed.
  const Slot* slot_for_joiner() const;
  // It leaves between two steps.
  void retire(const Slot& slot);

 private:
  // Whether the allocation has a node on which to start an agent for it.
  bool has_home(const Slot& slot) const;
  int wanted_workers() const;
  std::optional<Ending> fill_vacancies();
  void shrink();
  void give_back_nodes();
  std::vector<std::string> full_or_lost_nodes() const;

  Context& context_;
  Agents& agents_;
  JoiningJobs& joining_jobs_;
  // When the vacant slots were last looked at: Slots::version(), and the number wanted.
  std::pair<uint64_t, int> looked_at_;
};

}  // namespace sgang::supervisor
