#pragma once

#include <functional>
#include <list>
#include <map>
#include <set>

#include "comm/ucx/shared_memory.h"
#include "comm/ucx/worker.h"

namespace sgang::comm::ucx {

// What ranks tell each other outside any operation.
struct Note {
  enum class Kind : uint8_t {
    lost,       // `rank` has been lost; or it is -1, and the sender has left for another reason
    disagreed,  // `witness` started `ours`, and `rank` started `theirs`
    question,   // how many collectives have you started? The sender waits in number `ours`.
    answer,     // `ours`
  };
  Kind kind = Kind::lost;
  int32_t sender = 0;
  int32_t witness = 0;
  int32_t rank = -1;
  uint64_t ours = 0;
  uint64_t theirs = 0;
};

// A rank's ways to the others in one generation: shared memory on its host, and UCX beyond it.
class Links {
 public:
  Links(const Context& context, const std::string& host);

  std::string address() const;
  // The host key in such an address.
  static uint64_t host_in(const std::string& address);
  // The generation must last for as long as look_up() is called.
  void connect(const Generation& generation, int rank);

  // A peer's address must be known before anything is sent to it or awaited from it. This fetches
  // those that are not, and throws Broken if the wait is interrupted.
  void look_up(std::vector<int> peers);
  bool knows(int peer) const { return known_[peer]; }
  bool knows_all() const { return unknown_ == 0; }

  int rank() const { return rank_; }
  const Topology& topology() const { return *topology_; }
  // The peer's place in shared memory, or -1 if it is on another host.
  int place(int peer) const { return places_[peer]; }
  SharedMemory& memory() { return memory_; }
  Worker& worker() { return worker_; }
  std::string transport(int peer) { return place(peer) >= 0 ? "shm" : worker_.transport(peer); }

  Request send(int peer, Lane lane, Signature signature, const void* data, size_t bytes);
  // Takes the peer's next message in that lane, whatever its signature.
  Request receive(int peer, Lane lane, void* data, size_t bytes);
  static Signature signature_in(ucp_tag_t tag);

  // True if anything happened.
  bool progress() { return has_network_ && worker_.progress(); }
  // Why the peer cannot be reached, or null. Throws InputError if the fault is this node's limit.
  const char* trouble(int peer);
  // For a message about such trouble: " between port A of X and port B of Y", or empty.
  std::string route(int peer) const;
  // Returns when there may be something to do, after Worker::wake(), or after `longest`.
  void sleep(Duration longest);

  // It may be lost, and is if the peer is not reading.
  void tell(int peer, Note note);
  std::optional<Note> hear();
  // Tells them why this rank leaves, and waits until those on the network are leaving too.
  void take_leave(const std::vector<int>& peers, const Note& why, Duration longest);
  // Waits until all that was sent has left.
  void flush(Duration longest);

 private:
  void set_address(int peer, const std::string& address);
  void listen();
  void progress_until(const std::function<bool()>& done, Duration longest);

  SharedMemory memory_;
  // Before the worker, which may use them until it has gone.
  Note heard_;
  std::list<Note> told_;
  Worker worker_;
  const Generation* generation_ = nullptr;
  std::vector<bool> known_;
  std::map<int, std::string> ports_;  // of the peers on RDMA
  size_t unknown_ = 0;
  std::optional<Topology> topology_;
  std::vector<int> places_;
  int rank_ = 0;
  bool has_network_ = false;
  Request hearing_;
  std::list<Request> telling_;
  std::set<int> leaving_;  // peers on the network that have said so
};

}  // namespace sgang::comm::ucx
