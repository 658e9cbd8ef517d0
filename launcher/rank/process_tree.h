#pragma once

// The processes below an agent. It is their subreaper, so none can leave the tree.

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace sgang::rank {

struct ProcessInfo {
  pid_t pid = 0;
  pid_t parent = 0;
  std::string name;
  // Bit n - 1 is for signal n.
  uint64_t caught = 0;
  uint64_t blocked = 0;
  uint64_t ignored = 0;

  bool catches(int signal) const { return (caught >> (signal - 1) & 1) != 0; }
  bool blocks(int signal) const { return (blocked >> (signal - 1) & 1) != 0; }
  bool ignores(int signal) const { return (ignored >> (signal - 1) & 1) != 0; }
};

// Nothing if the process has ended.
std::optional<ProcessInfo> look_up(pid_t pid);

// Of a file in the process's directory of /proc. Empty if it has ended, or if that is no plain
// file.
std::string text_of(const ProcessInfo& process, const char* name);

// Of this process. The tasks of a step or job that a program starts are not, though they inherit
// its variables.
bool is_descendant(pid_t pid);

// Leaves that process out of every tree from now on, in place of the last. A standby is no part of
// the program, and outlives it.
void set_aside(pid_t pid);

// The node's processes at one moment.
class ProcessTree {
 public:
  ProcessTree();

  std::vector<ProcessInfo> children_of(pid_t parent) const;
  // Parents come before their children.
  std::vector<ProcessInfo> below(pid_t ancestor) const;

 private:
  std::multimap<pid_t, ProcessInfo> by_parent_;
};

// Parents come before their children.
std::vector<pid_t> descendants_of(pid_t ancestor);
void kill_descendants();

}  // namespace sgang::rank
