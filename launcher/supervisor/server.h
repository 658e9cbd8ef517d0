#pragma once

#include <map>
#include <unordered_map>

#include "comm/protocol/channel.h"
#include "comm/protocol/sockets.h"
#include "launcher/supervisor/core/events.h"

namespace sgang::supervisor {

// Raises the limit on open files, as far as that is allowed.
void allow_connections(int count);

// The supervisor's end of its agents' connections. One that has not shown the job's secret is never
// heard of outside, and costs a bounded amount of memory and time. A call takes time only for the
// connections that have something to say.
class Server {
 public:
  Server(Fd listener, std::string secret);

  pollfd interest() const { return {epoll_.get(), POLLIN, 0}; }
  // Adds Connected, Received and Disconnected events. It never blocks.
  void receive(std::vector<Event>& events);
  void send(AgentId agent, protocol::Channel::Line line);
  // Closes it with no event, after writing what the socket will take.
  void drop(AgentId agent);

  int port() const { return protocol::port_of(listener_.get()); }
  const std::string& secret() const { return secret_; }

 private:
  struct Connection {
    protocol::Channel channel;
    uint32_t watched = 0;  // epoll's events
  };

  void accept();
  void pump(AgentId agent, std::vector<Event>& events);
  void watch(AgentId agent, Connection& connection);

  Fd listener_;
  Fd epoll_;
  std::string secret_;
  std::unordered_map<AgentId, Connection> connections_;
  std::map<AgentId, Clock::time_point>
      strangers_;                // that have not shown the secret, and since when
  std::vector<AgentId> closed_;  // by a send
  AgentId last_agent_ = 0;
};

}  // namespace sgang::supervisor
