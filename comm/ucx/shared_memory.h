#pragma once

// Queues between the ranks of one host. UCX has such queues too, but a reduction cannot read from
// them without a copy, and a writer that is killed in one blocks it for every other.

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "base/fd.h"
#include "comm/core/schedule.h"
#include "comm/core/signature.h"

namespace sgang::comm::ucx {

// Messages are in order within a lane.
enum class Lane : uint8_t { collective, pairwise, control, count };

// A message from `peer` had another signature.
struct Mismatch {
  int peer = 0;
  Signature theirs{};
};

// What another process of the host needs to find this one's memory.
struct MemoryAddress {
  uint64_t host = 0;
  uint64_t token = 0;  // in case the pid has become another process's
  int32_t pid = 0;
  int32_t memory = -1;
  int32_t bell = -1;
  int32_t lifeline = -1;
};

// The memory has no name, so nothing is left behind when a rank is killed. Each queue has one
// writer and one reader, and a fragment is there whole or not at all.
class SharedMemory {
 public:
  static constexpr size_t largest_fragment = size_t{32} << 10;
  // Enough to keep both sides busy, and little enough to stay in the cache.
  static constexpr size_t loans = 2;
  static constexpr size_t largest_loan = size_t{128} << 10;

  struct Fragment {
    Signature signature{};
    std::span<char> bytes;
  };

  // Ranks share memory if they can and have the same `host`.
  explicit SharedMemory(const std::string& host);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  const MemoryAddress& address() const { return address_; }
  // How many ranks the host has, and this one's place among them. Peers are named by their place
  // from here on.
  void set_peers(size_t count, int own);
  // Until then a peer can be read from, but seems to have gone.
  void set_address(int place, const MemoryAddress& address);

  // False if there is no room, or the peer has gone.
  bool push(int place, Lane lane, Signature signature, std::span<const char> bytes);
  // The oldest that has not been popped.
  std::optional<Fragment> peek(int place, Lane lane);
  void pop(int place, Lane lane);

  // A loan is a collective fragment that the peer changes where it lies. The memory of each is the
  // caller's to fill and read, except from lend() until the peer has popped it.
  bool can_lend(int place);
  char* loan(int place, size_t which);
  void lend(int place, Signature signature, size_t which, size_t bytes);
  // Whether it has popped the collective fragment that was sent so many ago.
  bool returned(int place, size_t ago);

  bool alive(int place);

  // Has peers ring the bell from now on. True if they might not have seen that in time for what
  // they are doing at this moment, so that the caller should look again first.
  bool prepare_to_sleep();
  int bell() const { return bell_.get(); }

 private:
  struct Slot;
  struct Header;
  struct Queue;
  struct Mailbox;
  struct Peer;

  Peer& reach(int place);
  static void wake(Peer& peer);
  static void publish(Peer& peer, Lane lane, Signature signature, size_t bytes, size_t loan);
  Mailbox& inbound(int place) const;

  Fd memory_;
  Fd bell_;
  Fd lifeline_;  // peers see it close when this process dies, or leaves the generation
  MemoryAddress address_;
  std::shared_ptr<char> own_;
  size_t bytes_ = 0;
  int place_ = 0;
  std::vector<Peer> peers_;
};

}  // namespace sgang::comm::ucx
