#include "launcher/host/push.h"

#include <fcntl.h>
#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "engine/checkpoint/frozen.h"
#include "launcher/host/scratch.h"
#include "launcher/host/tool.h"

namespace sgang::host {
namespace {

// One file or link to send.
struct Change {
  std::string name;
  bool is_link = false;

  std::string key() const { return is_link ? name + std::string(link_suffix) : name; }
};

// rclone would pass over it in silence. It writes control characters as their pictures, from
// U+2400 on, and quotes with U+201B, so it does not take those as they are either.
void require_usable_name(const Copy& copy, const std::string& name) {
  if (!is_utf8(name) || name.find("\xe2\x90") != std::string::npos ||
      name.find("\u201b") != std::string::npos ||
      std::ranges::any_of(name, [](unsigned char c) { return c < ' ' || c == 0x7f; })) {
    throw Error("cannot copy {} to {}: rename it", quote(name), copy.url());
  }
}

// A bucket has no locks, so this at least keeps two of the user's jobs from both finding a name
// unchanged. Each name stands for a byte of the file, so that other pushes go on side by side.
Fd lock_names(const fs::path& file, const Copy& copy, const std::vector<Change>& changes) {
  constexpr uint64_t bytes = 1024;
  std::set<off_t> offsets;
  for (const Change& change : changes) {
    const std::string path = copy.bucket.path + "/" + change.name;
    offsets.insert(static_cast<off_t>(XXH3_64bits(path.data(), path.size()) % bytes));
  }
  // Where there is no locking to be had, the data must still go.
  Fd lock(::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  for (const off_t offset : offsets) {
    struct flock byte{};
    byte.l_type = F_WRLCK;
    byte.l_start = offset;
    byte.l_len = 1;
    if (::fcntl(lock.get(), F_OFD_SETLKW, &byte) != 0) break;
  }
  return lock;
}

class Push {
 public:
  Push(const Copy& copy, const PushOptions& options)
      : copy_(copy),
        options_(options),
        inventory_(copy.inventory(), copy.directory),
        links_(copy.directory.native() + ".links") {
    // Only the job's own changes, or its old copy of a file would undo what others have done since.
    const Contents changed = inventory_.changes();
    for (const std::string& name : changed.files) add_file(name);
    remove_tree(links_);
    for (const auto& [name, target] : changed.links) add_link(name, target);
    for (const Change& change : changes_) require_usable_name(copy, change.name);
    // Or the next job would find the checkpoints that --fresh has moved aside, and go on from them.
    if (!options.checkpoints.empty()) moved_ = inventory_.moved(options.checkpoints, changed.files);
  }
  Push(const Push&) = delete;
  Push& operator=(const Push&) = delete;
  ~Push() { remove_tree(links_); }

  std::optional<std::string> run(const process::Environment& environment) {
    if (changes_.empty()) return std::nullopt;
    const Remote remote(copy_.bucket, environment);
    log_line(fmt::format("copying {} from {} to {}", counted(changes_.size(), "file"),
                         copy_.directory.native(), copy_.url()));
    const Fd lock = lock_names(options_.lock_file, copy_, changes_);
    objects_ = remote.list_to_upload(parts_to_list(), inventory_.time());
    // A file that was only written again as it was has nothing to set against a newer one.
    std::erase_if(changes_, [&](const Change& change) {
      return !change.is_link && is_newer(change.name) && inventory_.has_same_content(change.name);
    });
    drop_those_there(remote);
    const std::vector<std::string> conflicts = find_conflicts();
    const std::vector<Change> aside = take_aside(conflicts);

    std::set<std::string> replaced;
    for (const Change& change : changes_) {
      for (const std::string& key : in_place_of(change)) {
        if (key != change.key()) replaced.insert(key);
      }
    }
    remote.remove({replaced.begin(), replaced.end()});
    send(remote, changes_, "");
    send(remote, aside, options_.aside + "/");
    std::erase_if(moved_, [&](const std::string& key) {
      return !objects_.contains(key) || is_newer(key) || replaced.contains(key);
    });
    remote.remove(moved_);
    if (conflicts.empty()) return std::nullopt;
    return fmt::format(
        "{}{} changed in {} after the job took its copy, and {} not replaced; the job's own "
        "{} went to {}/{}",
        quote(conflicts.front()),
        conflicts.size() > 1 ? fmt::format(" and {} more", conflicts.size() - 1) : "", copy_.url(),
        conflicts.size() > 1 ? "were" : "was", counted(aside.size(), "file"), copy_.url(),
        options_.aside);
  }

 private:
  void add_file(const std::string& name) {
    // It is a copy of the training data, which the bucket's readers may have no right to.
    if (!options_.checkpoints.empty() &&
        lies_in(copy_.directory / name, options_.checkpoints / "data-cache"))
      return;
    // A bucket has no hard links, and would hold a model's frozen weights for each checkpoint.
    if (!checkpoint::is_link_to_pool(copy_.directory / name)) changes_.push_back({name});
  }

  void add_link(const std::string& name, const std::string& target) {
    // The bucket is to hold the data, and a file outside it may be gone by the next job.
    std::error_code error;
    const fs::path end = fs::canonical(copy_.directory / name, error);
    if (!error && fs::is_regular_file(end, error) &&
        !lies_in(end, fs::canonical(copy_.directory))) {
      return add_file(name);
    }
    // A hook sees the copy's real path, which the next job's copy does not have.
    const fs::path lasting =
        lies_in(target, copy_.directory)
            ? fs::path(target).lexically_relative((copy_.directory / name).parent_path())
            : fs::path(target);
    const fs::path file = links_ / changes_.emplace_back(Change{name, true}).key();
    make_directories(file.parent_path());
    replace_file(file, lasting.native(), Durability::cached);
  }

  // A hook may have written outside the volumes' parts.
  std::vector<std::string> parts_to_list() const {
    const std::set<fs::path> parts(copy_.parts.begin(), copy_.parts.end());
    const bool within = std::ranges::all_of(changes_, [&](const Change& change) {
      return deepest_holder(change.name, parts).has_value();
    });
    return within ? copy_.parts : std::vector<std::string>();
  }

  bool is_newer(const std::string& key) const {
    const auto object = objects_.find(key);
    return object != objects_.end() && !inventory_.had(key, object->second);
  }

  // An earlier attempt may have sent it, or another job written the same.
  void drop_those_there(const Remote& remote) {
    for (const bool links : {false, true}) {
      std::vector<std::string> keys;
      for (const Change& change : changes_) {
        if (change.is_link == links && is_newer(change.key())) keys.push_back(change.key());
      }
      const std::set<std::string> same = remote.matching(links ? links_ : copy_.directory, keys);
      std::erase_if(changes_, [&](const Change& change) { return same.contains(change.key()); });
    }
  }

  // The objects that a copy of the bucket could not hold beside it: a file or link of its name or
  // of a directory's above it, and whatever lies in a directory of its name.
  std::vector<std::string> in_place_of(const Change& change) const {
    std::vector<std::string> keys;
    for (fs::path name = change.name; !name.empty(); name = name.parent_path()) {
      for (const std::string& key : {name.native(), Change{name, true}.key()}) {
        if (objects_.contains(key)) keys.push_back(key);
      }
    }
    const std::string directory = change.name + "/";
    for (auto below = objects_.lower_bound(directory);
         below != objects_.end() && below->first.starts_with(directory); ++below) {
      keys.push_back(below->first);
    }
    return keys;
  }

  std::vector<std::string> find_conflicts() const {
    std::vector<std::string> names;
    for (const Change& change : changes_) {
      if (std::ranges::any_of(in_place_of(change), [&](const auto& key) { return is_newer(key); }))
        names.push_back(change.name);
    }
    return names;
  }

  // Along with a conflict go the changes in its directory, or a checkpoint would be half of each.
  std::vector<Change> take_aside(const std::vector<std::string>& conflicts) {
    std::set<fs::path> places;
    bool at_top = false;
    for (const fs::path name : conflicts) {
      places.insert(name.has_parent_path() ? name.parent_path() : name);
      at_top |= !name.has_parent_path();
    }
    std::vector<Change> aside;
    for (const Change& change : std::exchange(changes_, {})) {
      const bool beside = at_top && change.name.find('/') == std::string::npos;
      (beside || deepest_holder(change.name, places) ? aside : changes_).push_back(change);
    }
    return aside;
  }

  // Links go last, so that none leads to what is not there yet.
  void send(const Remote& remote, const std::vector<Change>& changes,
            const std::string& prefix) const {
    for (const bool links : {false, true}) {
      std::vector<std::string> keys;
      for (const Change& change : changes) {
        if (change.is_link == links) keys.push_back(change.key());
      }
      remote.upload(links ? links_ : copy_.directory, keys, prefix);
    }
  }

  const Copy& copy_;
  const PushOptions& options_;
  Inventory inventory_;
  fs::path links_;  // holds the links as the bucket does
  std::vector<Change> changes_;
  std::vector<std::string> moved_;
  Objects objects_;
};

}  // namespace

std::optional<std::string> push(const Copy& copy, const PushOptions& options,
                                const process::Environment& environment) {
  return Push(copy, options).run(environment);
}

}  // namespace sgang::host
