#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"
#include "base/memory.h"

namespace sgang::comm::ucx {

using Context = std::shared_ptr<ucp_context>;
Context make_context();

// A send or receive in flight. An empty one has finished.
class Request {
 public:
  Request() = default;
  Request(ucp_worker_h worker, ucs_status_ptr_t handle);
  Request(Request&& other) noexcept { *this = std::move(other); }
  Request& operator=(Request&& other) noexcept;
  ~Request();

  // UCS_INPROGRESS, UCS_OK or the error.
  ucs_status_t status() const;
  // Of a receive that has ended.
  ucp_tag_t sender_tag() const;

 private:
  ucp_worker_h worker_ = nullptr;
  void* handle_ = nullptr;
  ucs_status_t immediate_ = UCS_OK;
};

// One UCX worker and its connections, which are made on first use. Not thread-safe, but for wake().
class Worker {
 public:
  explicit Worker(Context context);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  std::string address() const;
  // Once. A peer needs its address before it is connected to.
  void set_peers(size_t count) { peers_.resize(count); }
  void set_address(int peer, std::string address) { peers_[peer].address = std::move(address); }

  // Connecting is also what makes UCX watch a peer.
  void connect(int peer);
  bool connected(int peer) const { return peers_[peer].endpoint != nullptr; }
  // UCS_OK until the connection has failed.
  ucs_status_t health(int peer) const { return peers_[peer].health; }
  // For a peer that is being waited for: sees to it that health() notices its loss.
  void watch(int peer);
  std::string transport(int peer);

  Request send(int peer, ucp_tag_t tag, const void* data, size_t bytes);
  Request receive(ucp_tag_t tag, ucp_tag_t mask, void* data, size_t bytes);
  // Finishes when all that was sent has left.
  Request flush();

  // A receive that has begun cannot be cancelled, so its memory must last as long as the worker.
  void keep(Floats memory) { kept_.push_back(std::move(memory)); }

  // True if anything happened.
  bool progress() { return ucp_worker_progress(worker_) != 0; }
  // Returns when `also` can be read, after wake() or `longest`, or if the worker is `in_use`, when
  // there may be something to progress.
  void sleep(Duration longest, int also, bool in_use);
  void wake();

 private:
  struct Peer {
    std::string address;
    ucp_ep_h endpoint = nullptr;
    ucs_status_t health = UCS_OK;
    Clock::time_point next_ping;
  };

  Context context_;
  Fd wake_;
  ucp_worker_h worker_ = nullptr;
  int events_ = -1;
  std::vector<Peer> peers_;
  std::vector<Floats> kept_;
};

}  // namespace sgang::comm::ucx
