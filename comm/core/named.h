#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "comm/core/named_runner.h"
#include "comm/core/negotiation.h"
#include "comm/core/relay.h"

namespace sgang::comm {

struct NamedOptions {
  // Not called in a generation that has no named operation, or only one rank.
  std::function<std::unique_ptr<ControlChannel>()> open_channel;
  cuda::Device* device = nullptr;
  StallOptions stalls;
};

// Adds operations that the ranks match by name, in whatever order they start them.
//
// A thread that waits for one does the work itself, and otherwise a background thread does. Either
// uses the inner communicator only while this rank has a named operation that is not finished, and
// the ordered calls first wait for those. So the two kinds never meet.
//
// Any threads may make the named calls at once, but not during an ordered one. Every rank takes
// part in a generation's first named operation.
class NamedCommunicator final : public Relay {
 public:
  using Handle = std::shared_ptr<NamedOperation>;

  NamedCommunicator(std::unique_ptr<Communicator> communicator, NamedOptions options);
  // Operations that are not finished end as Broken.
  ~NamedCommunicator() override;

  Ticket start(const Operation& operation) override;
  void wait(Ticket ticket) override;
  size_t wait_any(std::span<const Ticket> tickets) override;
  void poll() override;
  void interrupt(const Broken& cause) override;
  std::string transport(int peer) override;

  // One with no name is matched by its place among those of the same ranks that have none. A name
  // is free again once its operation has finished and await() has been called for any. Tensors on
  // a device follow the work that is in `stream` now.
  Handle submit(NamedRequest request, std::vector<void*> data, void* stream = nullptr);
  // True if it has finished, with or without an error. With no time to wait, it only looks.
  bool await(const NamedOperation& operation, Duration longest);
  // Others' operations that need this rank now fail, until they have shut down too.
  void shut_down();
  // For rank 0 at its end: coordinates until the others have gone, or one needs this rank.
  void serve_the_rest();

 private:
  using Lock = std::unique_lock<std::mutex>;

  std::string name_for(const NamedRequest& request);
  void run_alone(const Handle& operation);
  void enqueue(NamedRequest request);
  void finish_named();
  template <typename Done>
  void drive_until(Lock& lock, Clock::time_point deadline, const Done& done);

  // For the thread whose turn it is, without the lock.
  template <typename Done>
  void drive(Clock::time_point deadline, bool eager, const Done& done);
  bool advance();
  void run_batch(std::vector<Match> batch);
  void fail(const Broken& cause, const std::exception_ptr& error);

  void finish(const Handle& operation);
  void work_in_background();
  void wake_background();

  NamedOptions options_;
  // Of the thread whose turn it is.
  NamedRunner runner_;
  std::unique_ptr<ControlChannel> channel_;
  std::optional<Negotiation> negotiation_;
  std::vector<Handle> running_;  // kept after a failure, since peers may still read their memory

  std::atomic<size_t> unfinished_ = 0;
  std::atomic<bool> has_unsent_ = false;
  std::atomic<bool> turn_wanted_ = false;  // from the background thread
  std::atomic<bool> interrupted_ = false;

  std::mutex mutex_;  // guards all below
  std::condition_variable progressed_;
  std::condition_variable background_needed_;
  std::map<RequestKey, Handle> operations_;
  std::vector<RequestKey> finished_names_;
  std::map<std::vector<int>, uint64_t> unnamed_;
  std::vector<NamedRequest> unsent_;
  std::optional<Broken> interruption_;
  std::exception_ptr failure_;
  bool driving_ = false;
  bool has_chores_ = false;  // messages to send, or as the coordinator, to listen for
  bool serves_others_ = false;
  int waiters_ = 0;
  uint64_t waiters_turns_ = 0;
  bool background_asleep_ = false;
  bool closing_ = false;
  std::thread background_;
};

}  // namespace sgang::comm
