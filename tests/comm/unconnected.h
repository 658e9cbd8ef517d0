#pragma once

#include "comm/core/communicator.h"

namespace sgang::test {

// One rank of a generation whose operations move nothing.
class Unconnected final : public comm::Communicator {
 public:
  Unconnected(uint64_t number, int rank)
      : generation_{number, std::vector<comm::Member>(rank + 1)}, rank_(rank) {}
  const comm::Generation& generation() const override { return generation_; }
  int rank() const override { return rank_; }
  comm::Ticket start(const comm::Operation&) override { return {}; }
  void wait(comm::Ticket) override {}
  size_t wait_any(std::span<const comm::Ticket>) override { return 0; }
  void poll() override {}
  void interrupt(const comm::Broken&) override {}
  std::string transport(int) override { return "none"; }

 private:
  comm::Generation generation_;
  int rank_;
};

}  // namespace sgang::test
