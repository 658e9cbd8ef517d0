#pragma once

#include "launcher/plan/place.h"
#include "launcher/supervisor/core/health.h"

namespace sgang::supervisor {

// The means that every policy has: to launch agents, start their programs, tell them things and
// release them. It keeps the slots, the roster and the watch on their health in step.
class Agents {
 public:
  explicit Agents(Context& context);
  Agents(const Agents&) = delete;
  Agents& operator=(const Agents&) = delete;

  Slots slots;
  Roster roster;
  Health health;

  // Takes the slots from a supervisor that has died. Their agents will call again.
  void adopt(const std::vector<SlotState>& states);
  bool awaits_calls() const { return !held_.empty(); }
  void launch_all();
  void launch_at_home(const Slot& slot);
  // For an agent that has come in a joining job.
  void expect_joiner(const Slot& slot, uint64_t slurm_job);
  void connect(const Slot& slot, const event::Connected& connected);
  void srun_ended(uint64_t launch) { sruns_.erase(launch); }
  void end_launches();

  // Starts a new program, or with `again`, the one whose Start did not arrive.
  void start(const Slot& slot, bool again = false);
  void start_later(const Slot& slot, Duration delay);
  void start_those_due();
  // Starts a new program on every agent. None may have one.
  void start_all_again();

  void send(const Slot& slot, SharedMessage message);
  void send(const Slot& slot, protocol::Message message);
  void send_to_running(protocol::Message message);
  // Tells every agent where the others' stores of rescued state are.
  void send_stores();
  // Sends what the roster has to say.
  void deliver();
  // Renews the agent's lease.
  void answer_beat(const Slot& slot);

  // The program is gone, and the others must go on without it.
  void lose_program(const Slot& slot, const std::string& what);
  // Tells the agent to end, with its program.
  void release(const Slot& slot, Phase next);
  void release_all();
  // No more generations: the training is over, and ranks that have yet to join are not needed.
  void close_roster();
  // For an agent that has no slot.
  void turn_away(const event::Connected& connected);
  // Closes the connection to an agent that has gone or is silent. If it lives, it will call again.
  void disconnect(const Slot& slot, bool silent);
  void lose_node(const std::string& node);

  // An agent that has been released, and has not yet gone.
  struct Leaving {
    std::string node;
    Time heard;
    bool has_program = false;
  };
  std::map<AgentId, Leaving> leaving;
  void has_left(AgentId agent);
  bool sruns_running() const { return !sruns_.empty(); }
  // Nothing starts in its place until its program has surely been ended by its own agent.
  void fence(Time last_heard);

 private:
  void expect(const Slot& slot, uint64_t launch, uint64_t task);
  void enlist(const Slot& slot);
  void fence_briefly();
  void fence_from(Time terminated);
  uint64_t known_saved_step() const;
  void reset_roster();
  protocol::Release release_order(bool last) const;
  plan::Place place_of(const Slot& slot);

  Context& context_;
  std::optional<plan::Placement> placement_;
  std::set<uint64_t> sruns_;
  std::set<std::pair<Time, int>> backing_off_;
  std::map<int, std::vector<SharedMessage>>
      held_;  // by rank, for agents that have yet to call again
};

}  // namespace sgang::supervisor
