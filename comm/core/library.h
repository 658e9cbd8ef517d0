#pragma once

#include <span>

#include "comm/core/communicator.h"

namespace sgang::comm {

// MPI's or NCCL's own collectives, for one generation. Its calls do not wait, and may throw Broken.
class Library {
 public:
  virtual ~Library() = default;

  virtual std::string name() const = 0;
  // An operation has been started, and will be issued in its turn unless it is empty.
  virtual void expect(const Operation& /*operation*/) {}
  // One collective, or sends and receives that must go together. Never a barrier or an empty
  // collective, and only when the last call's have finished.
  virtual void issue(std::span<const Operation> operations) = 0;
  virtual bool finished() = 0;
  // Gives up what is under way. No other call follows.
  virtual void abort() = 0;
  // From any thread, but never during another call: ends work that the caller's own thread may be
  // blocked behind. Only expect() and abort() may follow.
  virtual void unblock() {}
};

// Queues operations for a library, and adds what it lacks: deadlines, interruption, and a check
// that the ranks agree on a collective, without which it would hang or corrupt memory.
std::unique_ptr<Communicator> make_communicator(std::unique_ptr<Library> library,
                                                Generation generation, int rank);

}  // namespace sgang::comm
