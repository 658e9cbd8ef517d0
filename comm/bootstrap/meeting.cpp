#include "comm/bootstrap/meeting.h"

#include <sys/socket.h>

#include <map>
#include <thread>

#include "base/clock.h"
#include "base/error.h"
#include "comm/protocol/channel.h"
#include "comm/protocol/sockets.h"

namespace sgang::comm {
namespace {

// The others may still be loading their data.
constexpr Duration meeting_time = 30min;
constexpr size_t largest_greeting = size_t{1} << 20;

Generation host(const Meeting& meeting, const Member& self, Clock::time_point deadline) {
  Fd listener = protocol::listen_at(meeting.address, meeting.port);
  std::vector<protocol::Channel> callers;
  std::map<MemberId, Member> members{{self.id, self}};
  while (members.size() < meeting.size) {
    if (Clock::now() > deadline)
      throw Error("only {} of {} ranks have come to meet", members.size(), meeting.size);
    std::vector<pollfd> fds{{listener.get(), POLLIN, 0}};
    for (const protocol::Channel& caller : callers) fds.push_back(caller.interest());
    ::poll(fds.data(), fds.size(), poll_timeout(deadline));
    if (Fd socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
        socket)
      callers.emplace_back(std::move(socket), largest_greeting);
    for (protocol::Channel& caller : callers) {
      for (const protocol::Message& message : caller.pump()) {
        const auto* const greeting = std::get_if<protocol::Issue>(&message);
        if (greeting == nullptr || greeting->generation.members.size() != 1) continue;
        const Member& member = greeting->generation.members.front();
        if (member.id > 0 && member.id <= meeting.size) members.emplace(member.id, member);
      }
    }
    std::erase_if(callers, [](const protocol::Channel& caller) { return !caller.open(); });
  }
  listener.reset();
  Generation all{.number = 1};
  for (const auto& [id, member] : members) all.members.push_back(member);
  const protocol::Channel::Line line = protocol::Channel::line_of(protocol::Issue{all});
  for (protocol::Channel& caller : callers) caller.send(line);
  for (protocol::Channel& caller : callers) caller.drain();
  return all;
}

Generation visit(const Meeting& meeting, const Member& self, Clock::time_point deadline) {
  for (Duration pause = 1ms; Clock::now() < deadline;
       pause = std::min<Duration>(2 * pause, 100ms)) {
    protocol::Channel channel(protocol::dial(meeting.address, meeting.port));
    channel.send(protocol::Issue{{.members = {self}}});
    while (channel.open() && Clock::now() < deadline) {
      pollfd interest = channel.interest();
      ::poll(&interest, 1, poll_timeout(deadline));
      for (const protocol::Message& message : channel.pump()) {
        // A call to a port of this host on which nobody listens may be connected to itself.
        const auto* const answer = std::get_if<protocol::Issue>(&message);
        if (answer != nullptr && answer->generation.number != 0) return answer->generation;
        channel.close();
      }
    }
    std::this_thread::sleep_for(pause);
  }
  throw Error("rank 0 has not answered at {}", protocol::with_port(meeting.address, meeting.port));
}

}  // namespace

Generation meet(const Meeting& meeting, const Member& self) {
  return (self.id == 1 ? host : visit)(meeting, self, Clock::now() + meeting_time);
}

}  // namespace sgang::comm
