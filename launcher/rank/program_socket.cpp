#include "launcher/rank/program_socket.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <thread>

#include "base/text.h"
#include "comm/protocol/agent_socket.h"
#include "launcher/rank/process_tree.h"

namespace sgang::rank {

ProgramSocket::ProgramSocket(const fs::path& directory, comm::MemberId member, bool offers_line)
    : path_(directory / ("agent-" + random_hex(8))),
      listener_(protocol::listen_at_path(path_)),
      member_(member),
      line_free_(offers_line) {}

ProgramSocket::~ProgramSocket() {
  ::unlink(path_.c_str());
  ::unlink(protocol::Lifeline::path_beside(path_).c_str());
}

std::optional<std::string> ProgramSocket::answer() {
  while (Fd socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    const pid_t pid = protocol::peer_of(socket.get());
    callers_.push_back({protocol::Channel(std::move(socket)), pid});
  }
  std::optional<std::string> failure;
  for (Caller& caller : callers_) {
    const std::vector<protocol::Message> messages = caller.channel.pump();
    if (messages.empty()) continue;
    if (const auto* failed = std::get_if<protocol::Failed>(&messages.front())) {
      if (!std::exchange(failed_, true)) failure = failed->reason;
      fails_rank_ |= failed->fails_rank;
    } else if (std::holds_alternative<protocol::Hello>(messages.front()) && line_free_ &&
               is_descendant(caller.pid)) {
      give_line(caller);
    }
    caller.channel.close();
  }
  callers_.remove_if([](const Caller& caller) { return !caller.channel.open(); });
  return failure;
}

void ProgramSocket::give_line(Caller& caller) {
  line_free_ = false;
  lifeline_ = protocol::Lifeline::create(path_);
  line_ = std::exchange(caller.channel, {});
  line_.send(protocol::Started{member_, caller.pid});
  if (stopping_) line_.send(protocol::Stop{});
}

void ProgramSocket::watch_lifeline() {
  if (!lifeline_) return;
  death_ = std::make_shared<Fd>(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  // A process that is stuck in the kernel may outlast this object.
  std::thread([lifeline = *std::exchange(lifeline_, std::nullopt), death = death_] {
    if (lifeline.await_death()) ::eventfd_write(death->get(), 1);
  }).detach();
}

bool ProgramSocket::take_death() {
  eventfd_t count = 0;
  return death_ && ::eventfd_read(death_->get(), &count) == 0;
}

void ProgramSocket::send_stop() {
  stopping_ = true;
  line_.send(protocol::Stop{});
}

std::vector<pollfd> ProgramSocket::interests() const {
  std::vector<pollfd> fds{{listener_.get(), POLLIN, 0}, line_.interest()};
  if (death_) fds.push_back({death_->get(), POLLIN, 0});
  for (const Caller& caller : callers_) fds.push_back(caller.channel.interest());
  return fds;
}

}  // namespace sgang::rank
