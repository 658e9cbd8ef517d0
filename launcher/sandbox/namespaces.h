#pragma once

// The Linux mechanics under the sandbox.

#include <string>
#include <vector>

#include "base/file.h"

namespace sgang::sandbox {

// Enters a new user namespace. The next child is process 1 of a new PID namespace. Root becomes
// nobody there, since Slurm running as root would try what only the real root may do.
void enter_user_namespace();

// For process 1, and for each node: a network, a host name, IPC and mounts of its own, with a /sys
// that shows that network and no cgroup file system.
void become_host(const std::string& name);

void mount_proc();
// Puts an empty file system over `directory`, through which those of `kept` that lie in it show.
void cover(const fs::path& directory, const std::vector<fs::path>& kept);
void bind(const fs::path& source, const fs::path& target);

// Runs lines of iproute2's `ip`, or its `tc`, in the present network namespace. To them,
// /proc/self/fd/3 is the namespace of the first call: newer releases cannot open that by a pid.
void run_ip(const std::string& lines, const std::string& program = "ip");
// Also looks in the sbin directories, which are not on users' PATH.
std::string require_program(const std::string& name, const std::string& package);

}  // namespace sgang::sandbox
