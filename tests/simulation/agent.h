#pragma once

#include "comm/protocol/lease.h"
#include "comm/protocol/replay.h"
#include "network.h"
#include "program.h"

namespace sgang::simulation {

struct BatchJob;

// A rank agent. What it repeats to a new supervisor, and its fall-back, are the real code.
class Agent {
 public:
  Agent(World& world, BatchJob& job, Keeper& keeper, int node, uint64_t launch, uint64_t task);
  static void start_joiner(World& world, BatchJob& job);

  int node() const { return node_; }
  uint64_t launch() const { return hello_.launch; }
  uint64_t task() const { return hello_.task; }
  Keeper& keeper() const { return keeper_; }
  bool alive() const { return alive_; }

  // The step of the rescued state that it holds.
  uint64_t held_step() const { return held_step_; }
  void hold(uint64_t step) { held_step_ = std::max(held_step_, step); }

  void receive(Link& link, const SharedMessage& message);
  // From its program.
  void tell(protocol::Message message);
  void program_ended(protocol::Exited exit);
  // Slurm's SIGTERM.
  void terminate_soon();
  void kill(Death how);

 private:
  void call();
  void send_beat();
  void beat();
  void send(SharedMessage message);
  void leave(Death how);
  void save_and_leave();
  void fall_back();
  void exit();

  World& world_;
  BatchJob& job_;
  int run_;
  int restarts_;
  Keeper& keeper_;
  int node_;
  protocol::Hello hello_;
  protocol::Replay replay_;
  SharedMessage beat_;
  Link* link_ = nullptr;
  Program* program_ = nullptr;
  Fiber* falling_back_ = nullptr;
  protocol::Lease lease_;
  uint64_t held_step_ = 0;
  bool saving_ = false;
  bool writing_ = false;
  bool alive_ = true;
  bool has_heard_ = false;
  bool warned_ = false;
  bool leaving_ = false;
  bool lapsed_ = false;
  bool stop_falling_back_ = false;
};

}  // namespace sgang::simulation
