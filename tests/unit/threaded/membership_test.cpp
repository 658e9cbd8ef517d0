#include "comm/bootstrap/membership.h"

#include <sys/socket.h>

#include <future>

#include "../support/support.h"
#include "comm/core/relay.h"
#include "comm/protocol/channel.h"
#include "comm/ucx/backend.h"

namespace sgang::test {
namespace {

// For rank 0, with members on hosts of their own and no address but its own.
protocol::Issue first_of(int size, const std::string& address) {
  return {.generation = 1,
          .size = size,
          .difference = {.roles = {{"worker", size}},
                         .first_server = size,
                         .added = {{.id = 1, .blocks = size}}},
          .addresses = {{0, address}}};
}

template <typename Kind>
Kind next_from(protocol::Channel& channel) {
  for (const auto deadline = Clock::now() + 30s; Clock::now() < deadline;) {
    pollfd interest = channel.interest();
    ::poll(&interest, 1, poll_timeout(deadline));
    for (const protocol::Message& message : channel.pump()) {
      if (const auto* wanted = std::get_if<Kind>(&message)) return *wanted;
    }
  }
  throw Error("the rank has not sent what it should");
}

}  // namespace

TEST_CASE(
    "a rank asks only for the addresses that it needs, and an Abort or a lost agent ends its "
    "wait") {
  const bool agent_goes = GENERATE(false, true);
  std::array<int, 2> ends{};
  REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  const auto membership =
      comm::make_membership(comm::make_ucx_backend({}), {.id = 1, .agent = ends[1]});
  auto barrier = std::async(std::launch::async, [&] { membership->join("")->run({}); });
  protocol::Channel agent{Fd(ends[0])};

  agent.send(first_of(1024, next_from<protocol::Ready>(agent).address));
  const auto fetch = next_from<protocol::Fetch>(agent);
  CHECK(fetch.generation == 1);
  CHECK(fetch.ranks.size() <= 20);
  if (agent_goes) {
    agent.close();
  } else {
    agent.send(protocol::Abort{1, 7, "lost worker-6"});
  }
  CHECK_THROWS_WITH(barrier.get(), agent_goes ? "lost the rank agent" : "lost worker-6");
}

TEST_CASE("a rank's heartbeat carries its step") {
  std::array<int, 2> ends{};
  REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  protocol::Channel agent{Fd(ends[0])};
  const auto membership = comm::make_membership(comm::make_ucx_backend({}), {.agent = ends[1]});
  CHECK(next_from<protocol::Beat>(agent).step == 0);
  membership->set_step(7);
  // One that was sent before may still be on its way.
  agent.pump();
  next_from<protocol::Beat>(agent);
  CHECK(next_from<protocol::Beat>(agent).step == 7);
}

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
        supervisor.send(first_of(1, ready->address));
    }
  }
  supervisor.send(protocol::Dismiss{});
  CHECK(dismissed.get());
  CHECK(polls >= 3);
}

}  // namespace sgang::test
