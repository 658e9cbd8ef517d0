#pragma once

#include <set>

#include "launcher/plan/place.h"
#include "launcher/process/stopwatch.h"
#include "launcher/queue/state/verdict.h"
#include "launcher/supervisor/allocation.h"
#include "launcher/supervisor/roster.h"
#include "launcher/supervisor/server.h"

namespace sgang::supervisor {

using queue::Ending;

// A job's ranks in one allocation: starts them, watches them, and replaces or restarts them.
// gang.cpp starts and stops them; gang_events.cpp takes in what their agents say; gang_recovery.cpp
// answers their failures and changes their number.
class Gang {
 public:
  // With `echo`, the ranks' output also goes to srun's streams.
  Gang(const spec::Submission& submission, Journal& journal, Server& server, Allocation& allocation,
       bool echo);

  void launch();
  // Takes over the ranks of a supervisor that died, or launches if there were none.
  void adopt();

  void handle(const std::vector<Server::Event>& events);
  void tick();

  // The ranks get restart.grace to save and exit.
  void stop(Ending ending);
  // The ranks are ended now.
  void end(Ending ending);
  const std::optional<Ending>& ending() const { return ending_; }
  // The ending is decided and the ranks are gone.
  bool over() const { return mode_ == Mode::over; }
  // The last launch failed before all of its agents had reported.
  bool false_start() const { return false_start_; }

 private:
  enum class Mode : uint8_t {
    running,
    stopping,
    draining,  // waiting for released agents to go, before a relaunch or the end
    over,
  };
  enum class Phase : uint8_t {
    vacant,
    launching,  // its agent has not reported yet
    running,
    resting,  // its program failed, and starts again at `due`
    done,
  };
  struct Slot {
    int rank = 0;
    std::string name;
    store::RankStatus view;
    Phase phase = Phase::vacant;
    uint64_t launch = 0;  // 0 for a guest, which came in a joining job
    uint64_t task = 0;
    Server::Client client = 0;
    MemberId member = 0;
    std::optional<Clock::time_point> due;  // to hear from its agent by, or to start again at
    Clock::time_point heard;
    std::optional<Clock::time_point> aborted;
    std::string home;   // the node of this allocation that has room for it
    std::string fatal;  // what its program said before failing for good
    int failures = 0;   // in a row, without having joined
    bool retiring = false;
    bool adopted = false;
    protocol::Endpoint endpoint;

    bool live() const { return phase != Phase::vacant && phase != Phase::done; }
  };

  // A command that takes steps is treated as the engine is, until it has left its loop.
  bool engine() const { return job_.takes_steps() && !past_steps_; }
  store::Status& status() { return journal_.status(); }
  store::Ledger& ledger() { return journal_.ledger(); }
  bool serves(const Slot& slot) const { return slot.rank >= job_.ranks() - job_.servers(); }
  int count(const std::function<bool(const Slot&)>& test) const;
  int live() const;
  // Less the parameter servers, whose number is fixed.
  int live_workers() const;
  bool has_veterans() const;

  void expect(Slot& slot, uint64_t launch, uint64_t task);
  void enlist(Slot& slot);
  void admit(Slot& slot);
  void start(Slot& slot);
  spec::RestartPolicy policy(const Slot& slot) const;
  void check_success();
  void signal(const Slot& slot);
  void release(Slot& slot, Phase next);
  void watch_stop();
  void drain();
  void finish_draining();
  void set_quorum(size_t members, int servers = 0);
  void deliver_letters();
  void publish();

  void handle(const Server::Event& event);
  void greet(Server::Client client, const protocol::Hello& hello);
  Slot* slot_for(const protocol::Hello& hello);
  void hear(Slot& slot, const protocol::Message& message);
  void joined(Slot& slot, const protocol::Joined& joined);
  void ready(Slot& slot, const protocol::Ready& ready);
  void leave_steps(const Slot& slot);
  void warned(Slot& slot);
  void exited(Slot& slot, const protocol::Exited& exit);

  void program_failed(Slot& slot, const std::string& what, const std::string& detail, int code);
  void fail_for_good(const Slot& slot, int code);
  void agent_lost(Slot& slot, const std::string& what, bool with_node);
  void give_up(const Slot& failed, Ending ending);
  void give_up_alone(Ending ending);
  bool strike(const Slot& slot, const std::string& reason, int code);
  void relaunch(const Slot& slot, const std::string& reason, int code);
  void rest(Slot& slot, int failures);
  void lose_node(const std::string& node);
  bool call_the_roll();
  void launch_at_home(Slot& slot);
  void watch();
  void watch_progress();
  std::vector<std::string> full_or_lost_nodes() const;
  void resize();
  bool replace_servers();
  void give_back_nodes();
  void retire(Slot& slot);

  const spec::Submission& submission_;
  const spec::JobSpec& job_;
  std::string encoded_job_;
  Journal& journal_;
  Server& server_;
  Allocation& allocation_;
  bool echo_;

  std::vector<Slot> slots_;  // by rank
  std::map<Server::Client, Slot*> by_client_;
  std::set<Server::Client> leaving_;
  std::set<std::string> lost_nodes_;
  Roster roster_;
  Quorum quorum_;
  uint64_t pmix_generation_ = 0;
  std::string own_address_;
  std::optional<plan::Placement> placement_;
  std::vector<int> deciders_;  // the ranks that must succeed
  int size_ = 0;

  Mode mode_ = Mode::running;
  std::optional<Ending> ending_;
  bool concluded_ = false;  // the engine has written its last checkpoint
  bool past_steps_ = false;
  bool false_start_ = false;
  bool roll_called_ = false;
  bool give_back_ = false;
  bool told_unsaved_ = false;
  uint64_t joined_generation_ = 0;
  // The newest member and generation at the last strike. Failures among no newer ones are its
  // echoes.
  std::pair<MemberId, uint64_t> struck_at_;

  // Generations in a row that broke with no step taken and no rank to blame.
  std::set<uint64_t> fruitless_;

  process::Stopwatch stopwatch_;
  Clock::time_point now_ = stopwatch_.now();
  Clock::time_point progressed_ = now_;
  Clock::time_point deadline_;
  std::optional<Clock::time_point> signal_at_;    // when `linger` ends
  std::optional<Clock::time_point> saved_since_;  // in a stop, with no step left to save
  Clock::time_point relaunch_at_;
  Clock::time_point next_beat_;
  Clock::time_point published_;
  bool changed_ = true;
};

}  // namespace sgang::supervisor
