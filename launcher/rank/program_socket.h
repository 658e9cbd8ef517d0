#pragma once

#include <list>

#include "base/file.h"
#include "comm/protocol/channel.h"
#include "comm/protocol/lifeline.h"

namespace sgang::rank {

// The agent's end of comm/protocol/agent_socket.h, for one run of a program. The first process
// below this one that asks gets the line to the supervisor. Any process may report a failure.
class ProgramSocket {
 public:
  // Without `offers_line`, all who ask are turned away.
  ProgramSocket(const fs::path& directory, comm::MemberId member, bool offers_line);
  ProgramSocket(const ProgramSocket&) = delete;
  ProgramSocket& operator=(const ProgramSocket&) = delete;
  ~ProgramSocket();

  // False if the socket could not be made, as on a full disk.
  bool listening() const { return static_cast<bool>(listener_); }
  const fs::path& path() const { return path_; }
  // Closed until a process has taken it, and again once that has let go of it.
  protocol::Channel& line() { return line_; }

  // Answers those who have called. Returns the first failure that was reported, once.
  std::optional<std::string> answer();
  // Whether a report has said that the rank fails, however its command ends.
  bool fails_rank() const { return fails_rank_; }
  // Sends Stop on the line, now or as soon as a process takes it.
  void send_stop();
  // The process that has the line holds its lifeline by now.
  void watch_lifeline();
  // Whether that process has died holding it. True once.
  bool take_death();
  // What to poll for before the next answer() and line().pump().
  std::vector<pollfd> interests() const;

 private:
  struct Caller {
    protocol::Channel channel;
    pid_t pid = 0;
  };

  void give_line(Caller& caller);

  fs::path path_;
  Fd listener_;
  comm::MemberId member_;
  bool line_free_;
  std::list<Caller> callers_;  // who have yet to say what they want
  protocol::Channel line_;
  std::optional<protocol::Lifeline> lifeline_;  // until it is watched
  std::shared_ptr<Fd> death_;                   // an eventfd
  bool stopping_ = false;
  bool fails_rank_ = false;
  bool failed_ = false;
};

}  // namespace sgang::rank
