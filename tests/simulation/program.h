#pragma once

// A rank's program, and the collectives that it runs with its peers.

#include "comm/protocol/member_list.h"
#include "scheduler.h"

namespace sgang::simulation {

struct World;
class Agent;
class Keeper;
class Program;

enum class Death : uint8_t {
  by_itself,
  by_fault,
  with_its_node,
  by_slurm,
  by_lease,
  by_supervisor
};

enum class Collective : uint8_t { join, step, save, barrier };

// A set of ranks that run collectives together. A plain command's is its own, with no number.
struct Generation {
  World& world;
  const Keeper* keeper;
  uint64_t number;
  uint64_t launch;                // of a plain command
  std::vector<Program*> members;  // by rank; null until each has come
  std::vector<protocol::ListedMember> listed;

  // Of the collective that is under way.
  Collective collective = Collective::join;
  int arrived = 0;
  bool stop = false;
  bool regroup = false;
  bool broken = false;

  // Once all have arrived and can reach each other. Each then sees the end at a moment of its own,
  // so a death can leave some a step ahead.
  void try_to_complete();
  void break_for(const Program* lost, bool noticeably);
};

class Program {
 public:
  Program(World& world, Agent& agent, const protocol::Start& start);

  int node() const;
  const Keeper& keeper() const;
  bool alive() const { return alive_; }
  // Nothing has been done to it.
  bool healthy() const { return alive_ && !stuck_ && !failing_; }
  bool in_joining_job() const;
  uint64_t held_step() const;  // by its agent
  bool in_loop() const { return !left_loop_; }

  const int slot;
  const comm::MemberId member;
  const Ms started;
  const int launch_of_all;  // which of its keeper's
  const int attempt;
  Ms asked = 0;  // for a generation, most recently
  int rank = -1;
  bool has_state = false;
  uint64_t step = 0;
  Generation* generation = nullptr;

  void receive(const protocol::Message& message);
  // The task has had SIGTERM.
  void warn();
  // Its agent ends it.
  void terminate(Death how);
  void kill(Death how, int signal = 9);

  void crash(bool fatal);
  void break_link();
  void freeze();
  void hang() { stuck_ = true; }

  // What every member of a collective learns from it.
  struct Result {
    Collective collective = Collective::join;
    uint64_t step = 0;
    bool from_checkpoint = false;
    bool stop = false;
    bool regroup = false;
  };
  void complete_soon(const Result& result);
  void notice_broken_soon();

 private:
  void after(Ms delay, void (Program::*work)());
  bool in_place() const;
  void begin();
  void ask_for_generation(std::string cause);
  void enter(const protocol::Issue& issue);
  Generation& enter(uint64_t number, uint64_t launch, int own_rank, int size);
  void leave_generation(bool agreed);
  void broken();
  void arrive(Collective collective);
  void complete();
  void joined();
  void begin_kept_loop();
  void finish_kept_step();
  void hand_over_and_die(Death how, int signal, Ms longest);
  void go_on();
  bool save();
  void leave_loop();
  void finish();
  void fail(int code, std::string last_line, Ms delay);
  void exit(Death how, protocol::Exited exit);

  World& world_;
  Agent& agent_;
  int size_;
  uint64_t pmix_generation_;
  uint64_t known_saved_;
  protocol::MemberList list_;
  uint32_t epoch_ = 0;  // what was scheduled in an earlier one does not happen
  Result result_;
  uint64_t first_step_ = 0;
  uint64_t aborted_ = 0;  // a generation
  uint64_t regroup_ = 0;  // a generation
  bool alive_ = true;
  bool handles_warning_ = false;
  bool declared_ = false;
  bool stop_ = false;
  bool stopping_ = false;
  bool regrouping_ = false;
  bool left_loop_ = false;
  bool stuck_ = false;
  bool failing_ = false;
  bool terminating_ = false;
};

}  // namespace sgang::simulation
