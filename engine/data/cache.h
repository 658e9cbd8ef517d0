#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "engine/data/checksum.h"
#include "engine/data/storage.h"

namespace sgang::engine {

using Notes = std::vector<std::string>;

// What a pass over some files left: any amount of bytes, and a few strings that describe them.
struct CacheEntry {
  std::shared_ptr<const Storage> bytes;
  uint64_t size = 0;
  uint64_t checksum = 0;
  Notes notes;
};

class EntryWriter {
 public:
  EntryWriter(const Fd& file, fs::path name) : file_(file), name_(std::move(name)) {}

  void write(const void* bytes, size_t size) {
    buffer_.append(static_cast<const char*>(bytes), size);
    if (buffer_.size() >= block_bytes) flush();
  }
  void finish(const Notes& notes);

 private:
  void flush();

  const Fd& file_;
  fs::path name_;
  std::string buffer_;
  uint64_t size_ = 0;
  Checksum checksum_;
};

// Everything that an entry depends on.
struct CacheKey {
  std::string kind;
  std::vector<fs::path> sources;
  std::vector<std::string> settings;
};

// The entry in the directory `cache`, which `fill` makes if it is not there or is damaged. Any
// number of processes may ask at once, and die at any point. An empty `cache` stands for memory.
CacheEntry cached(const fs::path& cache, const CacheKey& key,
                  const std::function<Notes(EntryWriter&)>& fill);

}  // namespace sgang::engine
