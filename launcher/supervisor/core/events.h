#pragma once

// All that the core hears of the world, and all that it asks the world to do.

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/clock.h"
#include "comm/protocol/messages.h"
#include "launcher/slurm/job_info.h"
#include "launcher/store/status.h"

namespace sgang::supervisor {

using Time = Clock::time_point;

struct Now {
  Time time;            // stands still while Slurm has the job suspended
  int64_t unix_ms = 0;  // for what is stored, or compared with Slurm's times
};

// Names one connection of an agent. 0 is none.
using AgentId = uint64_t;

// What is fixed for as long as the allocation lasts.
struct Allocation {
  slurm::JobId id;
  std::string node_list;  // for people
  std::string batch_host;
  int nodes = 1;
  int ranks = 1;  // that it has room for
  int slurm_restarts = 0;
  bool foreground = false;
  bool ranks_need_peers = false;  // each is told every other's address
};

// Of `setup`, `teardown` or the copying of data.
struct HookFailure {
  std::string reason;
  int exit_code = 0;
};

namespace event {

// Time has passed. One follows each batch of other events.
struct Tick {};

struct Connected {
  AgentId agent = 0;
  protocol::Hello hello;
  std::string own_address;  // at which it reached this host; empty for loopback
};
struct Received {
  AgentId agent = 0;
  protocol::Message message;
};
struct Disconnected {
  AgentId agent = 0;
};
struct SrunEnded {
  uint64_t launch = 0;
  std::string how;  // "exited with status 1"
};
struct Signalled {
  int number = 0;
};

// The user's request has changed, or has been read as ReadRequest asked.
struct RequestRead {
  store::Request request;
  bool asked_for = false;
};
// Writes to the record have begun to fail or hang, or have ceased to.
struct RecordOutage {
  bool ongoing = false;
};
// The job has gone on in another Slurm job, having given this supervisor up for dead.
struct Superseded {};

// The loop has met an error that it cannot work around.
struct Broke {
  std::string error;
};

// From the work that Prepare and TearDown start.
struct HookNews {
  std::optional<std::string> note;
  std::optional<std::string> running;  // the hook's name; empty when it has ended
};
struct CheckpointsFound {
  std::string directory;       // as the ranks see it
  std::string real_directory;  // as this host does
};

// Each of the rest answers one action.
struct Prepared {
  std::optional<HookFailure> failure;
  std::string mpi;  // for srun's option; empty for the site's default
};
struct TornDown {
  std::vector<HookFailure> failures;
  std::optional<bool> has_checkpoints;  // of a command, if its directory can be seen
  bool removed_checkpoints = false;     // they were all rescued state, which nobody had asked for
};
struct Flushed {
  bool written = true;
};
struct JobQueried {
  std::optional<slurm::JobInfo> job;  // nothing if Slurm does not know it, or did not answer
  bool answered = true;
};
struct NodesProbed {
  std::vector<std::string> dead;
};
struct JoinersSubmitted {
  uint64_t array = 0;
  std::string error;
};
struct JoinersCounted {
  std::optional<int> waiting;
};
// For Requeue and Move.
struct Continued {
  std::string error;
};

}  // namespace event

using Event = std::variant<event::Tick, event::Connected, event::Received, event::Disconnected,
                           event::SrunEnded, event::Signalled, event::RequestRead,
                           event::RecordOutage, event::Superseded, event::Broke, event::HookNews,
                           event::CheckpointsFound, event::Prepared, event::TornDown,
                           event::Flushed, event::JobQueried, event::NodesProbed,
                           event::JoinersSubmitted, event::JoinersCounted, event::Continued>;

// Shared, so that a message for many agents is encoded once.
using SharedMessage = std::shared_ptr<const protocol::Message>;

namespace action {

struct Send {
  AgentId agent = 0;
  SharedMessage message;
};
// Sends the message, with the job and its record filled in.
struct StartProgram {
  AgentId agent = 0;
  std::shared_ptr<protocol::Start> start;
};
// Closes the connection, with no Disconnected.
struct Drop {
  AgentId agent = 0;
};

// Starts an srun with an agent for each rank that the allocation has room for.
struct Launch {
  uint64_t launch = 0;
  std::string mpi;
};
// Starts an srun with one agent.
struct LaunchOne {
  uint64_t launch = 0;
  int rank = 0;
  std::string node;
  std::vector<int> ranks_on_node;  // that began there, in order
};
struct EndLaunches {};
// Finds the nodes on which no task can start.
struct ProbeNodes {};
struct QueryJob {};
struct KeepNodes {
  std::vector<std::string> nodes;
};

struct SubmitJoiners {
  int count = 0;
  std::string partition;
  std::string own_address;
  std::vector<std::string> avoided;
};
struct CountJoiners {
  std::vector<uint64_t> arrays;
};
struct CancelJoiners {
  std::vector<uint64_t> arrays;
  bool only_waiting = false;
};

// Runs `setup`, fetches data, and checks that the job may continue the checkpoints.
struct Prepare {
  bool again = false;  // ranks of this job have been started before
};
// Ends the hook that Prepare or TearDown is running.
struct InterruptHook {};
// Looks at the checkpoints; and for a job that has ended, runs `teardown` and copies data back.
struct TearDown {
  store::State state = store::State::Failed;
  int exit_code = 0;
  bool took_steps = false;
  bool kept_state = false;  // its agents have held rescued state
};

// A line for the job's log.
struct Log {
  std::string text;
};
// Writes Core::status() to the record. With `flush`, Flushed follows once it is there, or once the
// record has been out of reach for too long.
struct Publish {
  bool flush = false;
};
struct ReadRequest {};
struct ClearSuspendRequest {};
// Removes the file by which joining jobs find the supervisor.
struct ForgetContact {};

struct Requeue {
  bool hold = false;
  bool only_if_running = true;
};
// Submits a new batch job to carry on from this one.
struct Move {
  bool again = false;  // a supervisor that died may have begun this
};
// Cancels the batch job that the record now names.
struct CancelJob {};
// Once the actions before it are done.
struct Exit {
  int code = 0;
  std::string message;  // for standard error, where the record is not to be touched
};

}  // namespace action

using Action = std::variant<action::Send, action::StartProgram, action::Drop, action::Launch,
                            action::LaunchOne, action::EndLaunches, action::ProbeNodes,
                            action::QueryJob, action::KeepNodes, action::SubmitJoiners,
                            action::CountJoiners, action::CancelJoiners, action::Prepare,
                            action::InterruptHook, action::TearDown, action::Log, action::Publish,
                            action::ReadRequest, action::ClearSuspendRequest, action::ForgetContact,
                            action::Requeue, action::Move, action::CancelJob, action::Exit>;

}  // namespace sgang::supervisor
