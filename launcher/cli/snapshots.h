#pragma once

// A snapshot of code goes with the last record that uses it, unless someone has written to it.

#include <set>

#include "base/file.h"

namespace sgang::cli {

// Notes, beside a snapshot that has just been taken, how it looks.
void seal_snapshot(const fs::path& snapshot);
void remove_snapshot(const fs::path& snapshot);

// For the snapshots of records that have been removed. Returns those that are kept because they
// have changed.
std::set<fs::path> release_snapshots(std::set<fs::path> snapshots);

}  // namespace sgang::cli
