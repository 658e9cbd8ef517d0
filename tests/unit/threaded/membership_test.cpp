#include "comm/bootstrap/membership.h"

#include <sys/socket.h>

#include <future>

#include "../support/support.h"
#include "comm/core/relay.h"
#include "comm/protocol/channel.h"
#include "comm/ucx/backend.h"

namespace sgang::test {

// Over TCP, a send that has finished may still be in UCX's hands. The peer that waits for it would
// never ask for the next generation.
TEST_CASE("a rank that waits for its next generation keeps the last one's messages moving") {
  struct Counting final : comm::Relay {
    Counting(std::unique_ptr<Communicator> real, std::atomic<int>& count)
        : Relay(std::move(real)), polls(count) {}
    comm::Ticket start(const comm::Operation& operation) override {
      return inner().start(operation);
    }
    void wait(comm::Ticket ticket) override { inner().wait(ticket); }
    void poll() override { ++polls; }
    std::atomic<int>& polls;
  };
  std::atomic<int> polls = 0;
  std::array<int, 2> ends{};
  REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  protocol::Channel supervisor{Fd(ends[0])};
  const auto membership = comm::make_membership(
      comm::wrap_backend(
          comm::make_ucx_backend({}),
          [&](auto real) { return std::make_unique<Counting>(std::move(real), polls); }),
      {.id = 1, .agent = ends[1]});
  auto dismissed = std::async(std::launch::async, [&] {
    return membership->join("") != nullptr && membership->join("") == nullptr;
  });

  bool issued = false;
  for (const auto deadline = Clock::now() + 30s; polls < 3 && Clock::now() < deadline;) {
    pollfd interest = supervisor.interest();
    ::poll(&interest, 1, 1);
    for (const protocol::Message& message : supervisor.pump()) {
      const auto* const ready = std::get_if<protocol::Ready>(&message);
      if (ready != nullptr && !std::exchange(issued, true))
        supervisor.send(protocol::Issue{{.number = 1, .members = {{1, "only", ready->address}}}});
    }
  }
  supervisor.send(protocol::Dismiss{});
  CHECK(dismissed.get());
  CHECK(polls >= 3);
}

}  // namespace sgang::test
