#pragma once

// The files of frozen tensors. Each is kept once in the directory's pool, `frozen/`, and never
// changes. Where the file system has hard links, every checkpoint that uses it has one too, so that
// a copy of that checkpoint alone is whole.

#include <set>
#include <span>

#include "base/file.h"
#include "engine/checkpoint/manifest.h"

namespace sgang::checkpoint {

// XXH3-128, in hexadecimal.
std::string fingerprint(std::string_view bytes);
// The bytes of one value of a type of safetensors, or 0 if it has none of that name.
size_t size_of_type(std::string_view type);

class Pool {
 public:
  explicit Pool(const fs::path& directory) : path_(directory / "frozen") {}
  static Pool beside(const fs::path& checkpoint) { return Pool(checkpoint / ".."); }

  // `contents` is any text that differs between files that do.
  static std::string file_name(std::string_view contents);
  static bool is_file_name(std::string_view name);

  const fs::path& path() const { return path_; }
  std::vector<std::string> files() const;
  bool has(const std::string& file, uint64_t least_bytes) const;

  // Writes and syncs a new file, for that checkpoint and later ones.
  void add(const fs::path& checkpoint, const std::string& file, std::string_view bytes) const;
  // Gives the checkpoint a link to one that the pool has, if the file system can.
  void lend(const fs::path& checkpoint, const std::string& file) const;
  // Puts a link to the checkpoint's own file in the pool. False if the file system cannot.
  bool adopt(const fs::path& checkpoint, const std::string& file) const;
  void remove(const std::string& file) const;
  // Removes its files, and the folder if that was all.
  void clear() const;

 private:
  fs::path path_;
};

// Whether that is a checkpoint's link to a file of the pool, which readers can do without.
bool is_link_to_pool(const fs::path& file);

// Reads a checkpoint's frozen tensors from the pool, or failing that from its own folder.
class FrozenReader {
 public:
  explicit FrozenReader(fs::path checkpoint) : checkpoint_(std::move(checkpoint)) {}

  // Throws Damaged. The result lasts until the next call.
  std::string_view read(const Frozen& tensor);
  // For the directory's owner: replaces or removes each file of the pool that has failed a read, so
  // that no later checkpoint relies on it.
  void repair_pool() const;

 private:
  fs::path checkpoint_;
  std::string content_;
  std::set<std::string> bad_in_pool_;
  std::set<std::string> bad_in_both_;
};

}  // namespace sgang::checkpoint
