#pragma once

// A job's checkpoint directory: what is in it, who may write to it, and what may be removed.

#include <set>

#include "base/file.h"
#include "engine/checkpoint/manifest.h"

namespace sgang::checkpoint {

enum class Commitment : uint8_t {
  committed,
  unfinished,  // it has no manifest
  late,        // committed by an incarnation that had been replaced; readers pass over it
};

struct Entry {
  Id id;
  fs::path path;
  Commitment commitment = Commitment::unfinished;
};

class Directory {
 public:
  explicit Directory(fs::path path) : path_(std::move(path)) {}

  const fs::path& path() const { return path_; }
  fs::path path_of(const Id& id) const { return path_ / id.name(); }

  // Oldest first.
  std::vector<Entry> entries() const;
  std::vector<Entry> committed() const;

  // Begins a new incarnation, which replaces all earlier ones, and returns its number. A rank that
  // thaws after its owner has moved on to a later generation is refused.
  uint64_t claim(const std::string& owner, uint64_t generation) const;

  // Publishes a checkpoint whose shards or parts are all synced. Throws InputError if its
  // incarnation has been replaced, or a file cannot be seen from here.
  void commit(const Id& id, const Manifest& manifest) const;
  // Removes unfinished checkpoints older than `id`, which also stops a stalled writer committing.
  void abandon_before(const Id& id) const;
  // Removes that one, if it is unfinished.
  void abandon(const Id& id) const;
  // Removes all but the newest `keep` committed checkpoints, and the newest whose step is at most
  // `good_step`. Of several with one step, only the newest counts or stays. Returns those that
  // stay, oldest first.
  std::vector<Id> prune(size_t keep, uint64_t good_step = UINT64_MAX) const;
  void remove(const Id& id) const;
  // Removes the files of frozen tensors that neither a checkpoint nor the caller has `in_use`.
  void prune_pool(const std::set<std::string>& in_use) const;
  // Its folders loop-2, loop-3 and so on, for a script with several kept loops; in that order.
  std::vector<Directory> later_loops() const;
  // Moves every checkpoint, and those of later loops, into a new subdirectory, and returns it.
  // Nothing, if there were none.
  std::optional<fs::path> move_aside() const;

 private:
  fs::path path_;
};

Manifest read_manifest(const fs::path& checkpoint);
// The same for a job, which waits out an outage.
Manifest await_manifest(const fs::path& checkpoint);
bool is_committed(const fs::path& checkpoint);

}  // namespace sgang::checkpoint
