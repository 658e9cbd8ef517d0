#pragma once

#include "launcher/sandbox/sandbox.h"

namespace sgang::sandbox {

// The sandbox's own files, which exist only inside it.
inline constexpr const char* state_directory = "/run/sgang";

// The daemons and hosts of a sandbox. Only its process 1 may make one: all end when that does.
class Cluster {
 public:
  // `account` is the user's line for /etc/passwd. Returns when every node is idle.
  Cluster(const Options& options, const std::string& account);

  // For programs that are to use the cluster.
  const process::Environment& environment() const { return environment_; }
  void control(const std::string& action, const std::string& node);
  // So that the records of jobs that are still queued say what became of them.
  void cancel_jobs() const;

 private:
  void write_files(const std::string& account) const;
  void start_daemon(std::vector<std::string> arguments, const std::string& log) const;
  void start_node(int node);
  [[noreturn]] void become_node(int node) const;
  void kill_node(int node);
  template <typename Condition>
  void wait_until(const Condition& holds) const;

  const Options& options_;
  process::Environment environment_;
  std::map<int, Fd> networks_;  // of the nodes that are up
};

}  // namespace sgang::sandbox
