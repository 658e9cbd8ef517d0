#pragma once

#include "base/file.h"

namespace sgang::host {

// Waits until no other process of this node holds the lock of that file, which it creates. The lock
// lasts while the descriptor is open. It also works where $TMPDIR has no locks, as on Lustre that
// is mounted with noflock.
Fd lock_on_node(const fs::path& file);

}  // namespace sgang::host
