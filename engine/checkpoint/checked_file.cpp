#include "engine/checkpoint/checked_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "base/outage.h"
#include "engine/checkpoint/manifest.h"

namespace sgang::checkpoint {

Fd open_with_size(const fs::path& path, uint64_t bytes) {
  const std::string name = path.filename();
  Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && errno == ENOENT) {
    // It is missing only if its checkpoint is not.
    require_reachable(path.parent_path());
    file.reset(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!file && errno == ENOENT) throw Damaged("{} is missing", name);
  }
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) throw_errno("cannot open {}", path.native());
  if (!std::cmp_equal(status.st_size, bytes)) {
    throw Damaged("{} has {} bytes, not {}", name, status.st_size, bytes);
  }
  return file;
}

}  // namespace sgang::checkpoint
