#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "base/file.h"

namespace sgang::engine {

// A larger file stays on disk.
inline constexpr uint64_t most_held_bytes = uint64_t{64} << 20;
// How much of a file is taken at a time in a pass over it.
inline constexpr size_t block_bytes = size_t{1} << 20;

struct Unmap {
  size_t size;
  void operator()(uint8_t* data) const;
};
using Mapping = std::unique_ptr<uint8_t, Unmap>;

// Pages that cost nothing until they are touched, so that neither does a header that lies.
Mapping reserve_bytes(size_t size);

// A regular file of the user's. Throws InputError.
Fd open_input(const fs::path& path);
uint64_t size_of(const Fd& file, const fs::path& name);
void read_at(const Fd& file, const fs::path& name, uint64_t offset, void* into, size_t size);

// Bytes that are read in any order. A large file is not mapped: that would count as the rank's
// memory, and turn an error of the file system into SIGBUS.
class Storage {
 public:
  struct Range {
    uint64_t offset = 0;
    size_t size = 0;
  };

  explicit Storage(Mapping memory) : memory_(std::move(memory)) {}
  // The first `size` bytes of the file.
  Storage(Fd file, fs::path name, uint64_t size);

  bool in_memory() const { return memory_ != nullptr; }
  // The result holds until `scratch` is used again.
  const uint8_t* read(Range range, std::vector<uint8_t>& scratch) const;
  // Has them brought into the kernel's cache, in place of any earlier ones not yet asked for.
  void read_ahead(std::vector<Range> ranges) const;

 private:
  void fetch(const std::stop_token& stop) const;
  void reopen() const;

  Mapping memory_;
  Fd file_;
  fs::path name_;
  std::string version_;  // the file's size and time of change
  mutable std::mutex mutex_;
  mutable std::condition_variable_any asked_;
  mutable std::vector<Range> wanted_;
  mutable std::jthread fetcher_;
};

}  // namespace sgang::engine
