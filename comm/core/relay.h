#pragma once

#include <functional>

#include "comm/core/communicator.h"

namespace sgang::comm {

// A communicator that adds to another.
class Relay : public Communicator {
 public:
  explicit Relay(std::unique_ptr<Communicator> inner) : inner_(std::move(inner)) {}

  const Generation& generation() const override { return inner_->generation(); }
  int rank() const override { return inner_->rank(); }
  size_t wait_any(std::span<const Ticket> tickets) override {
    const size_t finished = inner_->wait_any(tickets);
    wait(tickets[finished]);
    return finished;
  }
  void poll() override { inner_->poll(); }
  void interrupt(const Broken& cause) override { inner_->interrupt(cause); }
  std::string transport(int peer) override { return inner_->transport(peer); }

 protected:
  Communicator& inner() { return *inner_; }
  // For one that owns buffers, which must outlive it.
  void close() { inner_.reset(); }

 private:
  std::unique_ptr<Communicator> inner_;
};

using Wrapper = std::function<std::unique_ptr<Communicator>(std::unique_ptr<Communicator>)>;
std::unique_ptr<Backend> wrap_backend(std::unique_ptr<Backend> inner, Wrapper wrapper);

}  // namespace sgang::comm
