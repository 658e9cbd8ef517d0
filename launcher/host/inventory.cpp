#include "launcher/host/inventory.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>
#include <chrono>
#include <map>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "launcher/host/tool.h"

namespace sgang::host {
namespace {

// A file is [name, stamp, identity, content]. In version 1 it ends with the stamp. Version 3 adds
// links as [name, target], and the bucket's objects as [key, size, time, md5].
constexpr int inventory_version = 3;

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

// rclone gives a file its object's size and time of modification.
Object object_with(const std::string& stamp) {
  const std::vector<std::string> parts = split(stamp, ' ');
  const fs::file_time_type modified(
      fs::file_time_type::duration(to_number<int64_t>(parts.back()).value_or(0)));
  const std::time_t seconds = std::chrono::system_clock::to_time_t(
      std::chrono::floor<std::chrono::seconds>(fs::file_time_type::clock::to_sys(modified)));
  return {to_number<uint64_t>(parts.front()).value_or(0),
          fmt::format("{:%Y-%m-%d %H:%M:%S}", fmt::gmtime(seconds)), ""};
}

}  // namespace

Contents contents_of(const fs::path& directory) {
  Contents contents;
  for (const auto& entry : fs::recursive_directory_iterator(directory)) {
    if (std::error_code ignored; entry.is_symlink(ignored)) {
      contents.links[entry.path().lexically_relative(directory)] = fs::read_symlink(entry.path());
    } else if (entry.is_regular_file(ignored)) {
      contents.files.push_back(entry.path().lexically_relative(directory));
    }
  }
  std::ranges::sort(contents.files);
  return contents;
}

void Inventory::write(const fs::path& path, const fs::path& directory, const Contents& contents,
                      const Objects& objects) {
  std::vector<Attributes> all;
  std::chrono::nanoseconds latest{};
  for (const std::string& name : contents.files) {
    latest = std::max(latest, all.emplace_back(attributes_of(directory / name)).changed);
  }
  Json json{{"version", inventory_version},
            {"files", Json::array()},
            {"links", Json::array()},
            {"objects", Json::array()}};
  for (size_t i = 0; i < all.size(); ++i) {
    const std::string& name = contents.files[i];
    // Where the clock is coarse, the next write may come within the latest one's tick.
    const std::string identity = all[i].changed < latest ? all[i].identity : "";
    json["files"].push_back(
        Json::array({name, all[i].stamp, identity, content_hash(directory / name)}));
  }
  for (const auto& [name, target] : contents.links) {
    json["links"].push_back(Json::array({name, target}));
  }
  for (const auto& [key, object] : objects) {
    json["objects"].push_back(Json::array({key, object.size, object.time, object.md5}));
  }
  replace_file(path, dump_json(json), Durability::synced);
}

Inventory::Inventory(const fs::path& path, fs::path directory) : directory_(std::move(directory)) {
  const Json stored = parse_json(read_file(path, SIZE_MAX));
  const int version = stored.at("version").get<int>();
  if (version > inventory_version) throw Error("{} is from a later sgang", path.native());
  const auto text = [](const Json& entry, size_t i) {
    return i < entry.size() ? entry[i].get<std::string>() : "";
  };
  for (const Json& entry : stored.at("files")) {
    files_[text(entry, 0)] = {text(entry, 1), text(entry, 2), text(entry, 3)};
  }
  if (version < 3) {
    time_ = Remote::Time::modified;
    for (const auto& [name, file] : files_) objects_[name] = object_with(file.stamp);
    return;
  }
  for (const Json& entry : stored.at("links")) links_[text(entry, 0)] = text(entry, 1);
  for (const Json& entry : stored.at("objects")) {
    objects_[text(entry, 0)] = {entry.at(1).get<uint64_t>(), text(entry, 2), text(entry, 3)};
  }
}

bool Inventory::is_as_listed(const std::string& name) const {
  const auto listed = files_.find(name);
  if (listed == files_.end()) return false;
  const File& file = listed->second;
  const Attributes now = attributes_of(directory_ / name);
  if (file.stamp != now.stamp) return false;
  // chmod, a hard link or a move of the whole directory changes the identity alone.
  return file.content.empty() || file.identity == now.identity ||
         file.content == content_hash(directory_ / name);
}

bool Inventory::has_same_content(const std::string& name) const {
  const auto listed = files_.find(name);
  return listed != files_.end() && listed->second.content == content_hash(directory_ / name);
}

Contents Inventory::changes() const {
  Contents now = contents_of(directory_);
  std::erase_if(now.files, [&](const std::string& name) { return is_as_listed(name); });
  std::erase_if(now.links, [&](const auto& link) {
    const auto listed = links_.find(link.first);
    return listed != links_.end() && listed->second == link.second;
  });
  return now;
}

std::vector<std::string> Inventory::moved(const fs::path& part,
                                          const std::vector<std::string>& changed) const {
  // A move keeps the size and the time, so only files that have the same are read.
  const auto mark = [](const std::string& name, const std::string& stamp) {
    return stamp + " " + fs::path(name).filename().native();
  };
  std::set<std::string> marks;
  std::vector<std::string> gone;
  for (const auto& [name, file] : files_) {
    if (!lies_in(directory_ / name, part) || fs::exists(fs::symlink_status(directory_ / name)))
      continue;
    marks.insert(mark(name, file.stamp));
    gone.push_back(name);
  }
  if (gone.empty()) return gone;
  std::set<std::string> kept;
  for (const std::string& name : changed) {
    if (marks.contains(mark(name, attributes_of(directory_ / name).stamp))) {
      kept.insert(content_hash(directory_ / name));
    }
  }
  std::erase_if(gone,
                [&](const std::string& name) { return !kept.contains(files_.at(name).content); });
  return gone;
}

bool Inventory::had(const std::string& key, const Object& object) const {
  const auto listed = objects_.find(key);
  return listed != objects_.end() && listed->second.is_same_as(object);
}

}  // namespace sgang::host
