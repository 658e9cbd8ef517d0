#pragma once

// The lines that this process has for its logs. A thread writes them, and keeps them for as long as
// the record is out of reach. As it exits, the process waits out an outage for what is left.

#include <string_view>

#include "base/file.h"

namespace sgang::store {

// Adds whole, stamped lines to a log. It waits only if many megabytes are unwritten already, and
// drops the lines only if the record has then been out of reach for longer than an outage.
void spool_lines(const fs::path& log, std::string_view lines);

// Returns when every line is written, or the record has been out of reach for too long.
void flush_spool();

}  // namespace sgang::store
