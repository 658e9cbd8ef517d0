#include "launcher/supervisor/server.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/error.h"
#include "comm/protocol/proof.h"

namespace sgang::supervisor {
namespace {

constexpr size_t longest_hello = 1024;
constexpr size_t most_strangers = 256;
constexpr size_t accepts_at_once = 64;
constexpr Duration time_for_hello = 10s;

}  // namespace

void allow_connections(int count) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::clamp<rlim_t>(rlim_t{512} + count, limit.rlim_cur, limit.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

void Server::accept() {
  for (size_t i = 0; i < accepts_at_once; ++i) {
    Fd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) break;
    const int on = 1;
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    clients_[++last_client_].channel = protocol::Channel(std::move(socket), longest_hello);
  }
}

bool Server::trust(const protocol::Message& message) const {
  const auto* hello = std::get_if<protocol::Hello>(&message);
  return hello != nullptr && hello->protocol == protocol::version &&
         protocol::equal_in_constant_time(hello->secret, secret_);
}

std::vector<Server::Event> Server::wait(Duration timeout, pollfd also) {
  std::vector<pollfd> fds;
  fds.reserve(clients_.size() + 2);
  for (const auto& [id, connection] : clients_) fds.push_back(connection.channel.interest());
  fds.push_back(also);
  fds.push_back({listener_.get(), POLLIN, 0});
  ::poll(fds.data(), fds.size(), static_cast<int>(timeout.count()));

  std::vector<Event> events;
  auto strangers = static_cast<size_t>(
      std::ranges::count_if(clients_, [](const auto& client) { return !client.second.trusted; }));
  auto polled = fds.begin();
  for (auto it = clients_.begin(); it != clients_.end(); ++polled) {
    auto& [channel, trusted, opened] = it->second;
    for (auto& message : polled->revents != 0 ? channel.pump() : std::vector<protocol::Message>{}) {
      if (!trusted && !trust(message)) {
        channel.close();
        break;
      }
      if (!std::exchange(trusted, true)) --strangers;
      channel.set_limit(protocol::Channel::largest_message);
      events.push_back({it->first, std::move(message)});
    }
    // The oldest strangers make room, so a crowd that says nothing cannot keep an agent out.
    if (!trusted && (strangers > most_strangers || Clock::now() - opened > time_for_hello)) {
      channel.close();
    }
    if (channel.open()) {
      ++it;
      continue;
    }
    if (trusted) events.push_back({it->first, std::nullopt});
    if (!trusted) --strangers;
    it = clients_.erase(it);
  }
  if (fds.back().revents != 0) accept();
  return events;
}

void Server::send(Client client, protocol::Channel::Line line) {
  if (const auto it = clients_.find(client); it != clients_.end())
    it->second.channel.send(std::move(line));
}

std::optional<std::string> Server::own_address(Client client) const {
  const auto it = clients_.find(client);
  if (it == clients_.end() || !it->second.channel.open()) return std::nullopt;
  std::string address = protocol::address_of(it->second.channel.interest().fd);
  if (protocol::is_loopback(address)) return std::nullopt;
  return address;
}

}  // namespace sgang::supervisor
