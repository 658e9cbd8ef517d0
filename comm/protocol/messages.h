#pragma once

// What the supervisor, the rank agents and the engine say to each other. An agent passes the
// engine's messages to the supervisor and back, so only agents hold the job's secret.

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "comm/core/generation.h"

namespace sgang::protocol {

using comm::MemberId;

inline constexpr int version = 1;

// Between any two neighbours: the sender is alive.
struct Beat {};

// From an agent to the supervisor.

struct Hello {
  int protocol = version;
  std::string secret;
  // Which of the supervisor's launches, and which task of it. In a joining job, 0 and its job id.
  uint64_t launch = 0;
  uint64_t task = 0;
  std::string node;
  // For a supervisor that has taken over: the program last started, and its generation.
  MemberId member = 0;
  uint64_t generation = 0;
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
};
// The task has been told to end, by Slurm or by hand. The engine sends this too.
struct Warned {};

// From the supervisor to an agent.

struct Start {
  MemberId member = 0;
  int rank = 0;
  int size = 0;
  int restarts = 0;
  // The generation to form through PMIx, or 0 to ask the supervisor for one.
  uint64_t pmix_generation = 0;
  bool echo = false;  // the program's output goes to the task's streams as well as to its log
  std::string record;
  std::string job;
};
struct Signal {
  int number = 0;
};
// The agent ends, and its program with it.
struct Release {};

// From the engine to the supervisor.

// The sender has left its generation, if it had one, and waits for the next.
struct Ready {
  std::string address;
  std::string cause;  // why it left, if it was not asked to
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
  double loss = 0;
  double samples_per_second = 0;
};
struct Evaluated {
  uint64_t step = 0;
  double loss = 0;
  double accuracy = 0;
};
struct Saved {
  uint64_t step = 0;
};
// An error that starting again would not cure.
struct Failed {
  std::string reason;
};

// From the supervisor to the engine.

struct Issue {
  comm::Generation generation;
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

using Message =
    std::variant<Beat, Hello, Started, Exited, Warned, Start, Signal, Release, Ready, Joined,
                 Resumed, Stepped, Evaluated, Saved, Failed, Issue, Abort, Regroup, Stop, Dismiss>;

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
