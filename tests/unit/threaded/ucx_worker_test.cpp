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
  survivor.set_peers({peer->address()});
  peer->set_peers({survivor.address()});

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

}  // namespace sgang::test
