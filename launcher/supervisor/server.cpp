#include "launcher/supervisor/server.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "comm/protocol/proof.h"

namespace sgang::supervisor {
namespace {

constexpr size_t longest_hello = 1024;
constexpr size_t most_strangers = 256;
constexpr size_t accepts_at_once = 64;
constexpr Duration time_for_hello = 10s;
constexpr AgentId the_listener = 0;

}  // namespace

void allow_connections(int count) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::clamp<rlim_t>(rlim_t{512} + count, limit.rlim_cur, limit.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

Server::Server(Fd listener, std::string secret)
    : listener_(std::move(listener)),
      epoll_(::epoll_create1(EPOLL_CLOEXEC)),
      secret_(std::move(secret)) {
  epoll_event wanted{EPOLLIN, {.u64 = the_listener}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, listener_.get(), &wanted) != 0)
    throw_errno("cannot listen for the agents");
}

void Server::watch(AgentId agent, Connection& connection) {
  const pollfd interest = connection.channel.interest();
  epoll_event wanted{EPOLLIN | ((interest.events & POLLOUT) != 0 ? EPOLLOUT : 0U), {.u64 = agent}};
  if (wanted.events == connection.watched) return;
  ::epoll_ctl(epoll_.get(), connection.watched == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, interest.fd,
              &wanted);
  connection.watched = wanted.events;
}

void Server::accept() {
  for (size_t i = 0; i < accepts_at_once; ++i) {
    Fd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) break;
    const int on = 1;
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    Connection& connection = connections_[++last_agent_];
    connection.channel = protocol::Channel(std::move(socket), longest_hello);
    connection.channel.lift_limit_after_first_message();
    strangers_[last_agent_] = Clock::now();
    watch(last_agent_, connection);
  }
}

void Server::pump(AgentId agent, std::vector<Event>& events) {
  const auto found = connections_.find(agent);
  if (found == connections_.end()) return;
  protocol::Channel& channel = found->second.channel;
  for (protocol::Message& message : channel.pump()) {
    if (!strangers_.contains(agent)) {
      events.emplace_back(event::Received{agent, std::move(message)});
      continue;
    }
    auto* const hello = std::get_if<protocol::Hello>(&message);
    if (hello == nullptr || hello->protocol != protocol::version ||
        !protocol::equal_in_constant_time(hello->secret, secret_)) {
      return drop(agent);
    }
    strangers_.erase(agent);
    hello->secret.clear();
    std::string own_address = channel.open() ? protocol::address_of(channel.interest().fd) : "";
    if (protocol::is_loopback(own_address)) own_address.clear();
    events.emplace_back(event::Connected{agent, std::move(*hello), std::move(own_address)});
  }
  if (channel.open()) return watch(agent, found->second);
  if (!strangers_.contains(agent)) events.emplace_back(event::Disconnected{agent});
  drop(agent);
}

void Server::receive(std::vector<Event>& events) {
  for (const AgentId agent : std::exchange(closed_, {})) pump(agent, events);
  // Everything that has arrived, so that no agent is taken for silent while its beat waits here.
  std::array<epoll_event, 1024> ready;  // NOLINT(*-member-init): epoll_wait fills it
  for (size_t left = connections_.size() + 1; left > 0;) {
    const int count = ::epoll_wait(epoll_.get(), ready.data(), ready.size(), 0);
    for (int i = 0; i < count; ++i) {
      const AgentId agent = ready[i].data.u64;
      agent == the_listener ? accept() : pump(agent, events);
    }
    left = std::cmp_less(count, ready.size()) ? 0 : left - std::min(left, ready.size());
  }
  // The oldest strangers make room, so a crowd that says nothing cannot keep an agent out.
  while (!strangers_.empty() && (strangers_.size() > most_strangers ||
                                 Clock::now() - strangers_.begin()->second > time_for_hello)) {
    drop(strangers_.begin()->first);
  }
}

void Server::send(AgentId agent, protocol::Channel::Line line) {
  const auto found = connections_.find(agent);
  if (found == connections_.end()) return;
  found->second.channel.send(std::move(line));
  found->second.channel.open() ? watch(agent, found->second) : closed_.push_back(agent);
}

void Server::drop(AgentId agent) {
  connections_.erase(agent);
  strangers_.erase(agent);
}

}  // namespace sgang::supervisor
