#include "launcher/host/node_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "base/error.h"
#include "launcher/host/tool.h"

namespace sgang::host {
namespace {

bool wait_for_lock(const Fd& file) {
  while (::flock(file.get(), LOCK_EX) != 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

// An empty file in the node's memory. Anyone can write to that directory.
Fd open_in_memory(const fs::path& file) {
  const fs::path path =
      fmt::format("/dev/shm/sgang-{}-{}.lock", ::geteuid(), digest(file.native()));
  Fd lock = open_file(path, O_RDWR | O_CREAT | O_NOFOLLOW, 0600);
  if (struct stat status{}; ::fstat(lock.get(), &status) != 0 || status.st_uid != ::geteuid())
    throw Error("cannot lock {}: {} is someone else's", file.native(), path.native());
  return lock;
}

}  // namespace

Fd lock_on_node(const fs::path& file) {
  if (Fd lock = open_file(file, O_RDWR | O_CREAT, 0600); wait_for_lock(lock)) return lock;
  Fd lock = open_in_memory(file);
  if (!wait_for_lock(lock)) throw_errno("cannot lock {}", file.native());
  return lock;
}

}  // namespace sgang::host
