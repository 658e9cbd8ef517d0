#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "launcher/job/job_spec.h"
#include "launcher/supervisor/core/snapshot.h"

namespace sgang::supervisor {

using Phase = SlotState::Phase;

struct Slot : SlotState {
  const spec::Role* role = nullptr;
  int index = 0;  // in its role
  std::string name;
  bool server = false;   // one of the engine's parameter servers
  bool decides = false;  // the job has succeeded when all such ranks have

  AgentId agent = 0;
  // Its Start has been sent again. Until the agent answers that, it speaks of the program before.
  bool awaits_start = false;
  std::string fatal;  // what its program said before failing for good

  bool live() const { return phase != Phase::vacant && phase != Phase::done; }
  bool in_joining_job() const { return launch == 0; }
  const std::string& node() const { return endpoint.node.empty() ? home : endpoint.node; }
  // Forgets all that belonged to its last program.
  void clear_program();
};

// A job's ranks. A rank is a number that outlives its process. No call here walks over all of them.
class Slots {
 public:
  // How many slots are in each condition that a decision depends on.
  struct Counts {
    int live = 0;
    int launching = 0;
    int running = 0;
    int without_pid = 0;  // of the live
    int workers = 0;      // live, and no parameter server
    int staying = 0;      // the workers that are not retiring
    int in_joining_jobs = 0;
    int keeping = 0;    // whose programs have opened a kept loop
    int undecided = 0;  // ranks that decide the job's success, and have not succeeded
  };

  // Write access to one slot. The counts and indexes are true again when it is destroyed.
  class Edit {
   public:
    Edit(Slots& slots, Slot& slot) : slots_(slots), slot_(slot) { slots_.remove(slot_); }
    Edit(const Edit&) = delete;
    Edit& operator=(const Edit&) = delete;
    ~Edit() { slots_.insert(slot_); }

    Slot* operator->() const { return &slot_; }
    Slot& operator*() const { return slot_; }

   private:
    Slots& slots_;
    Slot& slot_;
  };

  explicit Slots(const spec::JobSpec& job);

  int size() const { return static_cast<int>(slots_.size()); }
  auto begin() const { return slots_.begin(); }
  auto end() const { return slots_.end(); }
  const Slot& operator[](int rank) const { return slots_.at(rank); }
  Edit edit(const Slot& slot) { return {*this, slots_[slot.rank]}; }

  const Counts& counts() const { return counts_; }
  bool has_deciders() const { return has_deciders_; }
  const std::set<int>& vacant() const { return vacant_; }
  // Null if there is none.
  const Slot* of_agent(AgentId agent) const;
  const Slot* of_task(uint64_t launch, uint64_t task) const;
  // The live slots whose agents that launch starts.
  std::vector<int> of_launch(uint64_t launch) const;
  // The ranks whose home it is, in order.
  std::vector<int> at_home_on(const std::string& node) const;

  // Grows with every edit.
  uint64_t version() const { return version_; }
  // The slots that have been edited since the last call.
  std::vector<SlotState> take_changes();

 private:
  void count(const Slot& slot, int sign);
  void remove(const Slot& slot);
  void insert(const Slot& slot);

  // What a slot is filed under just now.
  struct Keys {
    AgentId agent = 0;
    std::optional<std::pair<uint64_t, uint64_t>> task;
    std::string home;
    bool vacant = false;
    bool changed = false;
  };

  std::vector<Slot> slots_;
  std::vector<Keys> keys_;
  Counts counts_;
  bool has_deciders_ = false;
  std::set<int> vacant_;
  std::unordered_map<AgentId, int> by_agent_;
  std::map<std::pair<uint64_t, uint64_t>, int> by_task_;
  std::set<std::pair<std::string, int>> by_home_;
  uint64_t version_ = 0;
  std::vector<int> changed_;
};

}  // namespace sgang::supervisor
