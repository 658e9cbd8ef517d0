#pragma once

// What the supervisor, the rank agents and the engine say to each other. An agent passes the
// engine's messages to the supervisor and back, so only agents hold the job's secret.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "comm/core/generation.h"

namespace sgang::protocol {

using comm::MemberId;

inline constexpr int version = 2;

struct GpuUse {
  std::string uuid;
  std::string name;
  std::optional<int> utilization;  // in percent
  uint64_t memory_used = 0;
  uint64_t memory_total = 0;
};

// Between any two neighbours: the sender is alive. See lease.h for the supervisor's.
struct Beat {
  std::vector<GpuUse> gpus;  // now and then, from an agent
  uint64_t step = 0;         // how many steps the rank has committed, as far as is known
  bool saving = false;       // a released agent is writing rescued state, and must be waited for
};

// Where a task is, and a port that is free for its program.
struct Endpoint {
  std::string node;
  std::string address;
  int port = 0;

  bool operator==(const Endpoint&) const = default;
};

// A task's place among all.
struct Place {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  int node_rank = 0;
  int nodes = 1;
  int restarts = 0;
  // False for a task that starts without waiting for the others. Its agent then takes the fields
  // about nodes, from local_rank to nodes and `even`, from Slurm's variables.
  bool on_node_known = true;
  // The rest is known only once the tasks have met.
  int cross_rank = 0;  // among the tasks of this local rank
  int cross_size = 1;
  bool even = true;  // every node has as many
  std::string address;
  Endpoint master;
  std::vector<Endpoint> peers;  // by rank, where the job needs them all
};

// From an agent to the supervisor.

struct Hello {
  int protocol = version;
  std::string secret;
  // Which of the supervisor's launches, and which task of it. In a joining job, 0 and its job id.
  uint64_t launch = 0;
  uint64_t task = 0;
  uint64_t tasks = 0;  // in its step
  Endpoint endpoint;
  MemberId member = 0;  // the program last started, for a supervisor that has taken over
};
struct Started {
  MemberId member = 0;
  int pid = 0;
};
struct Exited {
  MemberId member = 0;
  int code = 0;
  int signal = 0;
  bool frozen = false;  // the agent killed it for that
  std::vector<std::string> last_lines;
  bool out_of_memory = false;  // the kernel killed it, or a process that it started
};
// The process that has the rank's line has died, and Exited will follow. See lifeline.h.
struct Died {};
// The task has been told to end, by Slurm or by hand. The engine sends this too.
struct Warned {};
// The program has opened its first kept loop, and the agent's store of rescued state listens here.
// Once in each run of the program.
struct Keeping {
  int port = 0;
};
// From the agent that has the program's rank 0. Not for a loop that was restored as finished.
struct LoopBegan {
  uint64_t loop = 0;  // counts a script's loops from 0
  uint64_t step = 0;  // where it goes on
  uint64_t total = 0;
  bool from_disk = false;
};
struct LoopEnded {};
// A line for the job's events. It is never repeated.
struct Notice {
  std::string text;
};

// From the supervisor to an agent.

struct Start {
  MemberId member = 0;
  Place place;
  // The generation to form through PMIx, or 0 to ask the supervisor for one.
  uint64_t pmix_generation = 0;
  bool echo = false;  // the program's output goes to the task's streams as well as to its log
  std::string record;
  std::string job;
  std::string exports;  // in hexadecimal: what `setup` changed, where srun has not passed that on
  // The newest step that this submission is known to have saved or resumed from, or 0.
  uint64_t saved_step = 0;
};
struct Signal {
  int number = 0;
};
// The agent ends, and its program with it.
struct Release {
  bool last = false;       // no agent of this allocation will follow it on its node
  bool succeeded = false;  // the job's ending is a success
};
// Where every agent's store is, by rank. Sent once all have said Keeping, and after a takeover.
struct Stores {
  std::vector<Endpoint> stores;
};
// The agent lets its program copy its state, kills it, and reports Exited. That may take tens of
// seconds. An agent with no program ignores it.
struct Halt {};

// From the engine to the supervisor.

// What the job does when one of its ranks dies.
enum class Recovery : uint8_t { restart, in_place, rescue };
// What the sender can survive. It holds from the sender's next Joined until its Concluded. The
// engine always recovers in place, and does not send this.
struct Declare {
  Recovery recovery = Recovery::restart;
};
// The sender has left its generation, if it had one, and waits for the next.
struct Ready {
  std::string address;
  std::string cause;  // why it left, if it was not asked to
  uint64_t host = 0;  // Endpoint::host()
};
// Asks for the addresses of these ranks. The answer is Addresses, or the generation's Abort.
struct Fetch {
  uint64_t generation = 0;
  std::vector<int> ranks;
};
struct Joined {
  uint64_t generation = 0;
  uint64_t step = 0;      // where the generation starts
  std::string transport;  // to the next rank in the ring
};
struct Resumed {
  uint64_t step = 0;
};
struct Stepped {
  uint64_t step = 0;
  uint64_t total = 0;
  double loss = 0;                // NaN if it is not known
  double samples_per_second = 0;  // 0 if it is not known
  double lr = 0;
  double loss_scale = 1;
  uint64_t skipped_steps = 0;
  uint64_t memory = 0;  // the sender's peak, in bytes
  uint64_t gpu_memory = 0;
};
struct Evaluated {
  uint64_t step = 0;
  double loss = 0;
  double accuracy = 0;
};
// The supervisor sends this too, ahead of each Issue. Any agent may send it for rescued state, also
// one that has no program or has been released.
struct Saved {
  uint64_t step = 0;
  std::optional<uint64_t> loop;  // of rescued state; unset for the loop that began last
};
// An error that starting again would not cure.
struct Failed {
  std::string reason;
  bool fails_rank = false;  // to an agent: also if the rank's command goes on and ends well
};
// A command has left its training loop for good, and what it does from here on is its own affair.
struct Concluded {};

// From the supervisor to the engine.

struct RoleSize {
  std::string name;
  int count = 0;
};
struct SlotRange {
  int first = 0;
  int count = 0;
};
// Members with consecutive slots and ids, in blocks of equal size. Each block is on the host after
// the last block's, and if `cycle` is not 0, the hosts start again after that many.
struct MemberRun {
  int slot = 0;
  MemberId id = 0;
  int host = 0;
  int block_size = 1;
  int blocks = 1;
  int cycle = 0;
};
// A list of members, by how it differs from another. MemberList applies it.
struct Difference {
  uint64_t base = 0;            // the generation that it differs from, or 0 for an empty list
  std::vector<RoleSize> roles;  // only if `base` is 0
  int first_server = 0;         // the slots from here on are parameter servers'
  // Both are in the order of their slots. An added member replaces any that had its slot.
  std::vector<SlotRange> removed;
  std::vector<MemberRun> added;
};
struct Address {
  int rank = 0;
  std::string bytes;
};

// The answer to Ready: the receiver is `rank` of `size` in this generation.
struct Issue {
  uint64_t generation = 0;
  int rank = 0;
  int size = 0;
  Difference difference;
  std::vector<Address> addresses;  // rank 0's and some others; the rest can be fetched
};
struct Addresses {
  uint64_t generation = 0;
  std::vector<Address> addresses;
};
// Leave this generation at once.
struct Abort {
  uint64_t generation = 0;
  MemberId lost = 0;  // 0 if no member is to blame
  std::string reason;
};
// Leave this generation together, at the end of a step.
struct Regroup {
  uint64_t generation = 0;
};
// Agree on a step, write a checkpoint and exit.
struct Stop {};
// The answer to Ready when the sender is no longer needed.
struct Dismiss {};

// Between ranks that form a generation without a supervisor: one of them or all, with addresses.
struct Peers {
  comm::Generation generation;
};

using Message = std::variant<Beat, Hello, Started, Exited, Warned, Start, Signal, Release, Ready,
                             Joined, Resumed, Stepped, Evaluated, Saved, Failed, Issue, Abort,
                             Regroup, Stop, Dismiss, Concluded, Declare, Fetch, Addresses, Peers,
                             Keeping, LoopBegan, LoopEnded, Notice, Stores, Halt, Died>;

std::string encode(const Message& message);
// Throws Error for anything that is not a message.
Message decode(std::string_view text);

// For std::visit with one lambda for each kind of message.
template <typename... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <typename... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

}  // namespace sgang::protocol
