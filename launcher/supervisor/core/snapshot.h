#pragma once

// All that a supervisor which takes over needs. The core works on these very structures, and a
// change to them is stored before any action that follows from it is carried out.

#include <set>

#include "launcher/queue/state/verdict.h"
#include "launcher/supervisor/core/events.h"

namespace sgang::supervisor {

using comm::MemberId;
using protocol::Recovery;
using queue::Ending;

// A rank, and the process that it has now.
struct SlotState {
  enum class Phase : uint8_t {
    vacant,
    launching,    // its agent has not reported yet
    idle,         // its agent has, and waits for the others; under rescue, its program has ended
    running,      // its agent has been told to start the program
    backing_off,  // the program starts again at `start_at`
    done,
  };

  int rank = 0;
  std::string home;  // the node of this allocation that has room for it
  int failures = 0;  // in a row, with no generation under way in between
  int errors = 0;    // of its programs' own making, each soon after the one before
  Time last_error;
  Phase phase = Phase::vacant;

  // Of its agent.
  uint64_t launch = 0;  // 0 if it came in a joining job
  uint64_t task = 0;
  protocol::Endpoint endpoint;
  bool retiring = false;

  // Of its program.
  MemberId member = 0;
  std::optional<int> pid;
  store::State state = store::State::Pending;
  std::optional<std::string> transport;
  Recovery declared = Recovery::restart;
  bool joined = false;     // it has been issued a generation
  bool has_state = false;  // it has reported that one got under way
  bool dismissed = false;
  int store_port = 0;  // once it has opened a kept loop
  Time start_at;       // when it was started, or will be after the back-off

  bool operator==(const SlotState&) const = default;
};

enum class Stage : uint8_t {
  preparing,
  running,
  stopping,  // the ranks have been told to save and exit
  draining,  // the agents have been released, before another launch or the end
  over,
};

// How far the work after the ranks' end has come.
enum class Wrapup : uint8_t { judging, tearing_down, recording, continuing };

struct JobState {
  Stage stage = Stage::preparing;
  Recovery recovery = Recovery::restart;
  std::optional<Ending> ending;
  std::string mpi;
  std::string own_address;

  // Of the present launch.
  uint64_t pmix_generation = 0;
  bool formed = false;       // a generation has got under way
  bool left_loop = false;    // a command has left its training loop
  bool finished = false;     // the engine has written its last checkpoint
  bool false_start = false;  // it failed before all of its agents had reported
  bool wait_for_rank_zero = false;

  // Of the present run of the programs. Under rescue a launch has several.
  bool stores_sent = false;
  bool halting = false;          // they are being ended, to start again on the same agents
  std::optional<uint64_t> loop;  // the kept loop that began last

  int64_t startup_ms = 0;         // from the start of a program to the first generation
  Time deadline;                  // of the present stop, halt or drain
  std::optional<Time> signal_at;  // when `linger` ends
  Time relaunch_at;
  int false_starts = 0;         // in a row, whether or not they were counted as failures
  bool agents_leaving = false;  // some have been released, and have yet to go
  Time fenced_until;            // a program on a node that is cut off may run until then

  // The newest member and generation when a failure was last counted.
  MemberId counted_member = 0;
  uint64_t counted_generation = 0;
  int doubtful_failures = 0;  // counted, though Slurm may have caused them
  int script_errors = 0;      // of a rescued script's own making, each soon after the one before
  Time last_script_error;

  std::set<std::string> lost_nodes;
  std::set<std::string> kept_nodes;  // empty while none has been given back
  bool give_back = false;

  bool terminated = false;   // by SIGTERM
  bool interrupted = false;  // by SIGINT
  std::optional<int64_t> grace_began_ms;

  Wrapup wrapup = Wrapup::judging;
  std::optional<queue::Verdict> verdict;
  bool slurm_running = true;  // when the verdict was reached

  // Before all the programs start, in a new launch or on the same agents.
  void forget_programs() {
    formed = left_loop = stores_sent = halting = false;
    loop.reset();
  }
  bool operator==(const JobState&) const = default;
};

struct Snapshot {
  JobState state;
  store::Status status;  // without its lists for people; the record's may be out of date
  std::vector<SlotState> slots;
};

// What has changed in a Snapshot.
struct SnapshotChanges {
  std::optional<JobState> state;
  std::optional<store::Status> status;
  std::vector<SlotState> slots;

  bool empty() const { return !state && !status && slots.empty(); }
  void apply_to(Snapshot& snapshot) &&;
};

// Finds what has changed in the state and the status since it last looked.
class ChangeDetector {
 public:
  void add_changes(const JobState& state, const store::Status& status, SnapshotChanges& changes);

 private:
  std::optional<JobState> state_;
  store::Status status_;
};

// The record's status, brought up to date from a snapshot's.
store::Status merge_status(store::Status recorded, const store::Status& snapshot);

}  // namespace sgang::supervisor
