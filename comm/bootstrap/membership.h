#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "comm/bootstrap/rendezvous.h"
#include "comm/core/communicator.h"
#include "comm/protocol/lifeline.h"
#include "comm/protocol/messages.h"

namespace sgang::comm {

// One process's place in a job: the generations that it passes through, and its line to whoever
// runs the job.
class Membership {
 public:
  virtual ~Membership() = default;

  // Leaves the present generation, if there is one, and waits for the next. `cause` is the error
  // that ended it, or empty. Null if this process is no longer needed. The communicator lasts until
  // the next call.
  virtual Communicator* join(const std::string& cause) = 0;
  // Destroys the communicator, after which the buffers that it was given may go.
  virtual void leave() = 0;
  // Whether the survivors of a death get another generation. For a command that has the agent's
  // line, that is so from its report of Declare{in_place} to that of Concluded.
  virtual bool supervised() const = 0;

  // Requests reach ranks at different times, so the ranks must agree on a step to act at.
  virtual bool stop_requested() const = 0;
  virtual bool regroup_requested() const = 0;

  virtual void report(const protocol::Message& message) = 0;

  // The newest step that the supervisor knows this submission to have saved or resumed from, or 0.
  virtual uint64_t saved_step() const { return 0; }

  // How many steps this rank has committed. It goes to the supervisor with each heartbeat.
  void set_step(uint64_t step) { step_.store(step, std::memory_order_relaxed); }
  uint64_t step() const { return step_.load(std::memory_order_relaxed); }

 private:
  std::atomic<uint64_t> step_ = 0;
};

struct Identity {
  MemberId id = 1;
  std::string name = "rank-0";
  // The generation to form through PMIx, or 0 for none.
  uint64_t pmix_generation = 0;
  // The socket to the rank agent, or -1. The membership takes it over.
  int agent = -1;
  protocol::Lifeline lifeline;
  // What holds until it reports Declare.
  protocol::Recovery recovery = protocol::Recovery::in_place;
  // In place of PMIx.
  std::optional<Rendezvous> rendezvous;
  // In place of either, where the back end has found the members itself.
  std::optional<Generation> first_generation;
  // Membership::saved_step() as of the start of this process.
  uint64_t saved_step = 0;

  // As srun or mpirun left it. With neither the process is alone.
  static Identity from_environment();
  // Asks the rank's agent for its line to the supervisor. Nothing if there is no agent, or it has
  // turned this process away. Throws Error if its socket cannot be reached.
  static std::optional<Identity> from_agent();
};

std::unique_ptr<Membership> make_membership(std::unique_ptr<Backend> backend, Identity identity);

// Asks the supervisor to stop this rank, or with none, makes stop_requested() true. Safe in a
// signal handler.
void request_stop();

// Set by a signal handler, to ask for a checkpoint. The rank clears it when it votes for one.
inline std::atomic<bool> save_requested = false;

}  // namespace sgang::comm
