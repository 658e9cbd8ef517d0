#include "launcher/rank/container/namespaces.h"

#include <fcntl.h>
#include <sched.h>

#include "base/error.h"
#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/plan/task.h"
#include "launcher/rank/process_tree.h"

namespace sgang::rank {
namespace {

fs::path about(pid_t pid) { return fs::path("/proc") / std::to_string(pid); }

// Apptainer stays the parent of what it runs, and of its helpers.
pid_t contained(pid_t program) {
  const std::string title = split(read_file(about(program) / "cmdline"), '\0').front();
  if (title.find(" runtime parent") == std::string::npos) return program;
  for (const pid_t below : descendants_of(program)) {
    try {
      if (read_file(about(below) / "environ").find("SINGULARITY_CONTAINER=") != std::string::npos) {
        return below;
      }
    } catch (const Error&) {
      continue;  // It has just ended.
    }
  }
  return program;
}

// None where this process is in the same one.
Fd namespace_of(const fs::path& process, const char* kind) {
  const fs::path theirs = process / "ns" / kind;
  const bool same = fs::read_symlink(theirs) == fs::read_symlink(fs::path("/proc/self/ns") / kind);
  return same ? Fd() : open_file(theirs, O_RDONLY);
}

}  // namespace

process::Environment join_namespaces(pid_t program) {
  const fs::path process = about(contained(program));
  process::Environment environment = plan::with_changes({}, read_file(process / "environ"));
  // What ties the rank to its agent and its step would mislead a program that is started here.
  std::erase_if(environment, [](const auto& variable) {
    return variable.first.starts_with("PMIX_") || variable.first.starts_with("PMI_") ||
           variable.first == protocol::variables::agent_socket ||
           variable.first == protocol::variables::rescue_socket;
  });

  const Fd root = open_file(process / "root", O_PATH);
  const Fd directory = open_file(process / "cwd", O_PATH);
  const Fd user = namespace_of(process, "user");
  // Slurm may give a job mounts of its own, which this step then shares.
  if (const Fd mounts = namespace_of(process, "mnt")) {
    if ((user && ::setns(user.get(), CLONE_NEWUSER) != 0) ||
        ::setns(mounts.get(), CLONE_NEWNS) != 0 || ::fchdir(root.get()) != 0 ||
        ::chroot(".") != 0) {
      log_line(fmt::format("sgang: warning: this sees the node's files, and not the rank's: {}",
                           errno_text()));
    }
  }
  if (::fchdir(directory.get()) != 0) throw_errno("cannot enter the rank's directory");
  return environment;
}

}  // namespace sgang::rank
