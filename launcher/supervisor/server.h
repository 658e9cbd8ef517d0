#pragma once

#include <map>
#include <optional>

#include "base/clock.h"
#include "comm/protocol/channel.h"
#include "comm/protocol/sockets.h"

namespace sgang::supervisor {

// Raises the limit on open files, as far as that is allowed.
void allow_connections(int count);

// The supervisor's end of its agents' connections. One that has not shown the job's secret is never
// heard of outside, and costs a bounded amount of memory and time.
class Server {
 public:
  using Client = uint64_t;
  struct Event {
    Client client = 0;
    // A client's first is its Hello. Nothing means that it has gone.
    std::optional<protocol::Message> message;
  };

  Server(Fd listener, std::string secret)
      : listener_(std::move(listener)), secret_(std::move(secret)) {}

  // Waits for clients, for `also`, or for the timeout.
  std::vector<Event> wait(Duration timeout, pollfd also);
  void send(Client client, const protocol::Message& message) {
    send(client, protocol::Channel::line_of(message));
  }
  void send(Client client, protocol::Channel::Line line);
  // Closes it with no Event, after writing what the socket will take.
  void drop(Client client) { clients_.erase(client); }

  int port() const { return protocol::port_of(listener_.get()); }
  const std::string& secret() const { return secret_; }
  // The address at which this client reached us, unless that is loopback.
  std::optional<std::string> own_address(Client client) const;

 private:
  struct Connection {
    protocol::Channel channel;
    bool trusted = false;
    Clock::time_point opened = Clock::now();
  };

  void accept();
  bool trust(const protocol::Message& message) const;

  Fd listener_;
  std::string secret_;
  std::map<Client, Connection> clients_;
  Client last_client_ = 0;
};

}  // namespace sgang::supervisor
