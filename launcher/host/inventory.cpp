#include "launcher/host/inventory.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>
#include <chrono>
#include <map>

#include "base/error.h"
#include "base/json.h"

namespace sgang::host {
namespace {

// An entry is [name, stamp, identity, content]. In version 1 it ends with the stamp.
constexpr int inventory_version = 2;

struct Attributes {
  std::string stamp;     // size and time, which a program can keep as they were
  std::string identity;  // inode and ctime, which it cannot. No device: each node has its own.
  std::chrono::nanoseconds changed;
};

Attributes attributes_of(const fs::path& path) {
  struct statx about{};
  // Past NFS's cache, which may not have seen what another node wrote.
  if (::statx(AT_FDCWD, path.c_str(), AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &about) != 0) {
    throw_errno("cannot look at {}", path.native());
  }
  const std::chrono::nanoseconds changed = std::chrono::seconds(about.stx_ctime.tv_sec) +
                                           std::chrono::nanoseconds(about.stx_ctime.tv_nsec);
  return {
      fmt::format("{} {}", about.stx_size, fs::last_write_time(path).time_since_epoch().count()),
      fmt::format("{} {}", about.stx_ino, changed.count()), changed};
}

std::string content_hash(const fs::path& path) {
  const Fd file = open_file(path, O_RDONLY);
  static thread_local std::vector<char> block(size_t{1} << 20);
  uint64_t hash = 0;
  while (const size_t got = read_fully(file.get(), block.data(), block.size(), path.native())) {
    hash = XXH3_64bits_withSeed(block.data(), got, hash);
  }
  return fmt::format("{:016x}", hash);
}

bool is_as_listed(const fs::path& path, const Json& entry) {
  const Attributes now = attributes_of(path);
  if (entry.at(1) != now.stamp) return false;
  // chmod, a hard link or a move of the whole directory changes the identity alone.
  return entry.size() == 2 || entry.at(2) == now.identity || entry.at(3) == content_hash(path);
}

}  // namespace

std::vector<std::string> files_below(const fs::path& directory) {
  std::vector<std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(directory)) {
    if (std::error_code ignored; !entry.is_regular_file(ignored)) continue;
    files.push_back(entry.path().lexically_relative(directory));
  }
  std::ranges::sort(files);
  return files;
}

void write_inventory(const fs::path& inventory, const fs::path& directory,
                     const std::vector<std::string>& files) {
  std::vector<Attributes> all;
  std::chrono::nanoseconds latest{};
  for (const std::string& name : files) {
    latest = std::max(latest, all.emplace_back(attributes_of(directory / name)).changed);
  }
  Json entries = Json::array();
  for (size_t i = 0; i < files.size(); ++i) {
    // Where the clock is coarse, the next write may come within the latest one's tick.
    const std::string identity = all[i].changed < latest ? all[i].identity : "";
    entries.push_back(
        Json::array({files[i], all[i].stamp, identity, content_hash(directory / files[i])}));
  }
  replace_file(inventory, dump_json({{"version", inventory_version}, {"files", entries}}),
               Durability::synced);
}

std::vector<std::string> changed_files(const fs::path& inventory, const fs::path& directory) {
  const Json stored = parse_json(read_file(inventory, SIZE_MAX));
  if (stored.at("version").get<int>() > inventory_version) {
    throw Error("{} is from a later sgang", inventory.native());
  }
  std::map<std::string, const Json*> before;
  for (const Json& entry : stored.at("files")) before[entry.at(0).get<std::string>()] = &entry;
  std::vector<std::string> files = files_below(directory);
  std::erase_if(files, [&](const std::string& name) {
    const auto old = before.find(name);
    return old != before.end() && is_as_listed(directory / name, *old->second);
  });
  return files;
}

}  // namespace sgang::host
