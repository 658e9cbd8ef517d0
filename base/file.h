#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"

namespace sgang {

namespace fs = std::filesystem;

// open(2) with O_CLOEXEC. Throws an error that names the path.
Fd open_file(const fs::path& path, int flags, unsigned mode = 0666);

// Reads until `size` bytes have come or the input ends, and returns how many came.
size_t read_fully(int fd, void* data, size_t size, const fs::path& name);
// False, with errno set, if not all of it could be written.
bool write_fully(int fd, std::string_view bytes);

// Reads at most `limit` bytes, so that an endless file cannot exhaust memory.
std::string read_file(const fs::path& path, size_t limit = size_t{256} << 20);

void make_directories(const fs::path& path);
// NFS may remember for a minute that a name did not exist. This makes it look again.
void refresh_if_missing(const fs::path& path);
// The names in a directory, sorted. A directory that does not exist has none.
std::vector<std::string> list_directory(const fs::path& path);
void sync_directory(const fs::path& path);

enum class Durability : uint8_t { cached, synced };

// A file that readers see whole or not at all. Until commit() it has a temporary name beside its
// own, which is removed if commit() is never reached.
class AtomicFile {
 public:
  explicit AtomicFile(fs::path path, unsigned mode = 0666);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);
  void commit(Durability durability);

 private:
  fs::path path_;
  fs::path temporary_;
  Fd fd_;
};

void replace_file(const fs::path& path, std::string_view content, Durability durability);

}  // namespace sgang
