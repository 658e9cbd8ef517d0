#include "engine/checkpoint/parts.h"

#include <algorithm>

#include "base/text.h"
#include "engine/checkpoint/checked_file.h"

namespace sgang::checkpoint {
namespace {

// Passes the first `bytes` to `use` in blocks, and returns their checksum.
template <typename Use>
uint64_t read_blocks(int fd, uint64_t bytes, const std::string& name, Use use) {
  Checksum checksum;
  std::vector<char> block(std::min<uint64_t>(block_bytes, bytes));
  for (uint64_t at = 0; at < bytes;) {
    const ssize_t got = ::pread(fd, block.data(), std::min<uint64_t>(block.size(), bytes - at),
                                static_cast<off_t>(at));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) throw_errno("cannot read {}", name);
    if (got == 0) throw Damaged("{} ends early", name);
    checksum.add(block.data(), got);
    use(std::string_view(block.data(), got));
    at += got;
  }
  return checksum.value();
}

}  // namespace

bool is_state_file(const Part& part) {
  return part.file.starts_with("state-") && part.file.ends_with(".safetensors");
}

Part write_part(const fs::path& path, int fd, uint64_t bytes) {
  const std::string name = path.filename();
  AtomicFile file(path);
  const uint64_t checksum = read_blocks(fd, bytes, "the state for " + name,
                                        [&](std::string_view block) { file.write(block); });
  file.commit(Durability::synced);
  return {name, bytes, checksum};
}

Fd open_part(const fs::path& checkpoint, const Part& part) {
  if (part.file.empty() || part.file == "." || part.file == ".." ||
      part.file.find('/') != std::string::npos) {
    throw Damaged("the manifest names the part {}, which is no file of its own", quote(part.file));
  }
  Fd file = open_with_size(checkpoint / part.file, part.bytes);
  if (read_blocks(file.get(), part.bytes, part.file, [](std::string_view) {}) != part.checksum)
    throw Damaged("{} does not match its checksum", part.file);
  return file;
}

}  // namespace sgang::checkpoint
