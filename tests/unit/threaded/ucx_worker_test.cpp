#include <sys/socket.h>

#include <cstdlib>

#include "../support/support.h"
#include "base/file.h"
#include "comm/ucx/worker.h"

namespace sgang::test {
namespace {

comm::ucx::Context tcp_context() {
  ::setenv("UCX_TLS", "tcp", 1);
  ::setenv("UCX_NET_DEVICES", "lo", 1);
  comm::ucx::Context context = comm::ucx::make_context();
  ::unsetenv("UCX_TLS");
  ::unsetenv("UCX_NET_DEVICES");
  return context;
}

// As the kernel does for a process that is killed with data unread.
void reset_sockets_on_close() {
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  for (const std::string& fd : list_directory("/proc/self/fd"))
    ::setsockopt(std::stoi(fd), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

}  // namespace

TEST_CASE("a peer may die between connecting to a worker and being connected to") {
  const int events = GENERATE(1, 2, 3);
  const comm::ucx::Context context = tcp_context();
  comm::ucx::Worker survivor(context);
  std::optional<comm::ucx::Worker> peer(std::in_place, context);
  survivor.set_peers(1);
  survivor.set_address(0, peer->address());
  peer->set_peers(1);
  peer->set_address(0, survivor.address());

  peer->connect(0);
  const auto quiet = Clock::now() + 200ms;
  for (int seen = 0; seen < events && Clock::now() < quiet; seen += survivor.progress() ? 1 : 0)
    peer->progress();
  reset_sockets_on_close();
  peer.reset();

  const char byte = 0;
  const comm::ucx::Request sending = survivor.send(0, 0, &byte, 1);
  const auto deadline = Clock::now() + 60s;
  while (survivor.health(0) == UCS_OK && Clock::now() < deadline) survivor.progress();
  CHECK(survivor.health(0) != UCS_OK);
}

TEST_CASE("a peer may die while a message to it is half sent") {
  // More than the sockets hold.
  const std::vector<char> large(size_t{64} << 20);
  const size_t bytes = GENERATE(size_t{100} << 10, size_t{1} << 20, size_t{64} << 20);
  const comm::ucx::Context context = tcp_context();
  comm::ucx::Worker survivor(context);
  std::optional<comm::ucx::Worker> peer(std::in_place, context);
  survivor.set_peers(1);
  survivor.set_address(0, peer->address());
  peer->set_peers(1);
  peer->set_address(0, survivor.address());
  const auto deadline = Clock::now() + 60s;
  survivor.connect(0);
  peer->connect(0);
  for (comm::ucx::Worker* worker : {&survivor, &*peer}) {
    const comm::ucx::Request hello = worker->send(0, 0, large.data(), 1);
    const comm::ucx::Request flush = worker->flush();
    while (flush.status() == UCS_INPROGRESS && Clock::now() < deadline) {
      survivor.progress();
      peer->progress();
    }
  }

  std::vector<comm::ucx::Request> sending;
  for (size_t at = 0; at + bytes <= large.size(); at += bytes)
    sending.push_back(survivor.send(0, 0, &large[at], bytes));
  while (survivor.progress()) {
  }
  REQUIRE(sending.back().status() == UCS_INPROGRESS);
  // With this to read, the survivor learns of the death from its send.
  REQUIRE(peer->send(0, 0, large.data(), 1).status() == UCS_OK);
  reset_sockets_on_close();
  peer.reset();

  while (sending.back().status() == UCS_INPROGRESS && Clock::now() < deadline) survivor.progress();
  CHECK(UCS_STATUS_IS_ERR(sending.back().status()));
  CHECK(survivor.health(0) != UCS_OK);
}

}  // namespace sgang::test
