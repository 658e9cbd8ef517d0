#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/clock.h"
#include "base/error.h"
#include "comm/core/buffer.h"
#include "comm/core/generation.h"

namespace sgang::comm {

// The recoverable error: a generation has ended, and its survivors may form another.
class Broken : public Error {
 public:
  Broken(std::optional<MemberId> lost, const std::string& what) : Error("{}", what), lost_(lost) {}
  // The member whose loss ended it, where one is known.
  std::optional<MemberId> lost() const { return lost_; }

 private:
  std::optional<MemberId> lost_;
};

// The ranks started different operations. It ends the generation too, and another would fare no
// better.
class Disagreement : public InputError {
 public:
  using InputError::InputError;
};

enum class Verb : uint8_t {
  allreduce,
  reduce_scatter,
  allgather,
  broadcast,
  barrier,
  send,
  receive
};

// All operations work in place. For reduce_scatter and allgather, rank r's part of the buffer is
// share_of(count, size, r).
struct Operation {
  Verb verb = Verb::barrier;
  Buffer buffer;
  Reduction reduction = Reduction::sum;
  int peer = 0;              // the root of a broadcast; the other end of a send or receive
  Duration timeout = 30min;  // from its start; running out breaks the generation
  // On device memory, it follows the work that is queued here. It is whole when wait() returns.
  void* stream = nullptr;

  bool pairwise() const { return verb == Verb::send || verb == Verb::receive; }
};

// Stands for an operation that has been started.
enum class Ticket : uint64_t {};

// The operations of one generation. Every rank starts the same collectives in the same order. That
// order must work even if each operation blocked; sends and receives that follow each other count
// as one. On NCCL, if one of two ranks starts a send to the other and a receive from it as one, the
// other must too.
//
// One thread at a time may use a communicator, but any thread may call interrupt(). Once it has
// thrown Broken it always will. The buffers of unfinished operations must then stay allocated and
// unchanged until it is destroyed, since a peer that has not yet noticed may still read them.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual const Generation& generation() const = 0;
  virtual int rank() const = 0;
  int size() const { return static_cast<int>(generation().members.size()); }

  virtual Ticket start(const Operation& operation) = 0;
  virtual void wait(Ticket ticket) = 0;
  // Waits for one of them, and returns its place in the list. Only UCX lets a later send or receive
  // finish before an earlier one.
  virtual size_t wait_any(std::span<const Ticket> tickets) = 0;
  // Moves operations along without blocking, for a caller that computes between start and wait.
  // What a finished operation sent may need this too, if no other call is to follow.
  virtual void poll() = 0;
  // Ends every operation, present and future, with this error.
  virtual void interrupt(const Broken& cause) = 0;

  // What carries data to a peer: "shm", "tcp", "infiniband", or the back end's own name for it.
  virtual std::string transport(int peer) = 0;

  void run(const Operation& operation) { wait(start(operation)); }
};

// A rank's place in a generation that is yet to be issued. Its address goes into that generation.
class Endpoint {
 public:
  virtual ~Endpoint() = default;
  virtual std::string address() const = 0;
  // Equal for endpoints that can share memory, or 0 if the back end has no use for that.
  virtual uint64_t host() const { return 0; }
  // May be called once.
  virtual std::unique_ptr<Communicator> connect(Generation generation, MemberId self) = 0;
};

// The position of a member in its generation.
int rank_of(const Generation& generation, MemberId self);

// UCX, MPI or NCCL.
class Backend {
 public:
  virtual ~Backend() = default;
  // Shares no state with earlier endpoints, which a dead peer may have left in any condition.
  virtual std::unique_ptr<Endpoint> open() = 0;
};

}  // namespace sgang::comm
