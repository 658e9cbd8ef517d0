#pragma once

#include "launcher/host/volumes.h"

namespace sgang::host {

// Whether they make a rank see anything that another process does not.
bool needs_namespace(const std::vector<Mount>& mounts);
bool namespaces_work();
// Throws InputError, with the real paths, unless this host gives the user a mount namespace.
void require_namespace(const std::vector<Mount>& mounts);

// Moves this process, which must have one thread, to a mount namespace with these in it. Processes
// that name the same `lock_file` share a user namespace, and so can reach each other's memory.
// The directories in `own` stay writable.
void enter_mounts(const std::vector<Mount>& mounts, const fs::path& lock_file,
                  const std::vector<fs::path>& own);

// Makes an empty file or directory, whichever `source` is.
void make_mount_point(const fs::path& source, const fs::path& point);

}  // namespace sgang::host
