#include "launcher/web/reception.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>

#include "base/error.h"
#include "comm/protocol/sockets.h"

namespace sgang::web {
namespace {

constexpr size_t longest_request = 32 << 10;
constexpr auto time_for_request = 5s;
// Well below the usual limit of 1,024 descriptors.
constexpr size_t most_unfinished = 512;
constexpr int most_accepted_at_once = 64;

}  // namespace

Reception::Reception(int port)
    : listener_(::socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) {
  const sockaddr_in address{.sin_family = AF_INET,
                            .sin_port = htons(static_cast<uint16_t>(port)),
                            .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const int on = 1;
  ::setsockopt(listener_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  // A connection is then accepted only with its first bytes, which are all of a browser's request.
  // One that comes through a slow tunnel is not pushed out by others while it is still silent.
  const int seconds = time_for_request.count();
  ::setsockopt(listener_.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof seconds);
  if (::bind(listener_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(listener_.get(), SOMAXCONN) != 0) {
    throw Error("cannot listen on port {}; choose another, or leave out --port", port);
  }
}

int Reception::port() const { return protocol::port_of(listener_.get()); }

bool Reception::read_more(Request& request, std::vector<Request>& whole) {
  std::array<char, longest_request> block{};
  const ssize_t got =
      ::read(request.connection.get(), block.data(), longest_request - request.text.size());
  if (got <= 0) return got < 0 && errno == EAGAIN;
  request.text.append(block.data(), static_cast<size_t>(got));
  if (request.text.find("\r\n\r\n") == std::string::npos)
    return request.text.size() < longest_request;
  whole.push_back(std::move(request));
  return false;
}

std::vector<Reception::Request> Reception::wait(Clock::time_point deadline, pollfd also) {
  std::vector<pollfd> fds{also, {listener_.get(), POLLIN, 0}};
  for (const Unfinished& each : unfinished_)
    fds.push_back({each.request.connection.get(), POLLIN, 0});
  if (!unfinished_.empty()) deadline = std::min(deadline, unfinished_.front().deadline);
  ::poll(fds.data(), fds.size(), poll_timeout(deadline));

  std::vector<Request> whole;
  const auto now = Clock::now();
  auto polled = fds.begin() + 2;
  for (auto each = unfinished_.begin(); each != unfinished_.end(); ++polled) {
    const bool waits = polled->revents == 0 || read_more(each->request, whole);
    each = waits && now < each->deadline ? std::next(each) : unfinished_.erase(each);
  }
  for (int i = 0; i < most_accepted_at_once; ++i) {
    Request request{Fd(::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC))};
    if (!request.connection) break;
    if (!read_more(request, whole)) continue;
    if (unfinished_.size() == most_unfinished) unfinished_.pop_front();
    unfinished_.push_back({std::move(request), now + time_for_request});
  }
  return whole;
}

}  // namespace sgang::web
