#pragma once

#include <span>

#include "comm/core/communicator.h"

namespace sgang::comm {

// MPI's or NCCL's own collectives, for one generation. Its calls do not wait, and may throw Broken.
class Library {
 public:
  virtual ~Library() = default;

  virtual std::string name() const = 0;
  // Whether its work is a GPU's. Then the caller may be blocked behind that work, so a thread moves
  // it along. And a collective may end with wrong values and no error, if another rank aborted it.
  virtual bool on_gpu() const { return false; }
  // An operation has been started, and will be issued in its turn unless it is empty.
  virtual void expect(const Operation& /*operation*/) {}
  // One collective, or sends and receives that must go together. Never a barrier or an empty
  // collective, and only when the last call's have finished.
  virtual void issue(std::span<const Operation> operations) = 0;
  virtual bool finished() = 0;
  // Gives up what is under way. No other call follows. On a GPU any thread may call it, at any time
  // and more than once, and whatever is called after it throws Broken or does nothing.
  virtual void abort() = 0;
};

// Queues operations for a library, and adds what it lacks: deadlines, interruption, a check that
// the ranks agree on a collective, without which it would hang or corrupt memory, and on a GPU a
// check that none of them has aborted it.
std::unique_ptr<Communicator> make_communicator(std::unique_ptr<Library> library,
                                                Generation generation, int rank);

}  // namespace sgang::comm
