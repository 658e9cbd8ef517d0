#pragma once

#include <condition_variable>

#include "launcher/rank/rescue/connection.h"

namespace sgang::rank::rescue {

// The agents of a launch, by their rank. An agent calls itself as it calls any other.
class Peers {
 public:
  Peers(int own, int count, const std::string& job_secret, Duration silence, int closing);

  int own() const { return own_; }
  int count() const { return count_; }
  void set(std::vector<protocol::Endpoint> stores);
  bool are_known() const;
  // Until they are. Throws Error once the caller has hung up, or at the deadline.
  void await(const Connection& caller, Clock::time_point deadline) const;

  // The agent that gets a second copy of what this one's ranks hand over: on another node, if the
  // job has one.
  std::optional<int> partner() const;
  bool share_node(int one, int other) const;

  // Throws Error.
  Connection call(int agent) const;
  // Throws Error unless the caller's first message shows that it is an agent of this job.
  void admit(Connection& caller) const;

 private:
  int own_;
  int count_;
  std::string proof_;
  Duration silence_;
  int closing_;
  mutable std::mutex mutex_;
  mutable std::condition_variable known_;
  std::vector<protocol::Endpoint> stores_;
};

}  // namespace sgang::rank::rescue
