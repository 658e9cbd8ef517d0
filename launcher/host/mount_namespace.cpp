#include "launcher/host/mount_namespace.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>

#include <algorithm>

#include "base/error.h"
#include "base/host.h"
#include "base/text.h"
#include "launcher/host/node_lock.h"
#include "launcher/host/tool.h"
#include "launcher/process/user_namespaces.h"

namespace sgang::host {
namespace {

bool write_setting(const char* path, const std::string& text) {
  const Fd file(::open(path, O_WRONLY | O_CLOEXEC));
  return file && write_fully(file.get(), text);
}

// The user stays who they are in it.
bool create_user_namespace() {
  const std::string user = fmt::format("{0} {0} 1", ::geteuid());
  const std::string group = fmt::format("{0} {0} 1", ::getegid());
  return ::unshare(CLONE_NEWUSER) == 0 && write_setting("/proc/self/setgroups", "deny") &&
         write_setting("/proc/self/uid_map", user) && write_setting("/proc/self/gid_map", group);
}

// Each line of the file is a process, and the namespace that it had: its id may be another's by
// now.
bool share_user_namespace(const fs::path& lock_file) {
  const Fd lock = lock_on_node(lock_file);
  const Fd file = open_file(lock_file, O_RDWR | O_APPEND);
  const auto line_for = [](const std::string& pid) {
    std::error_code ignored;
    return pid + " " + fs::read_symlink("/proc/" + pid + "/ns/user", ignored).native();
  };
  const bool joined = std::ranges::any_of(split(read_file(lock_file), '\n'), [&](const auto& line) {
    const std::string pid = split(line, ' ').front();
    const Fd theirs(::open(("/proc/" + pid + "/ns/user").c_str(), O_RDONLY | O_CLOEXEC));
    return theirs && line == line_for(pid) && ::setns(theirs.get(), CLONE_NEWUSER) == 0;
  });
  return (joined || create_user_namespace()) &&
         write_fully(file.get(), line_for(std::to_string(::getpid())) + "\n");
}

// The host's later mounts still arrive, as an automounter's must.
bool create_mount_namespace() {
  return ::unshare(CLONE_NEWNS) == 0 &&
         ::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) == 0;
}

// 0 if this host gives the user one. It is tried once, in a child.
int namespace_error() {
  static const int error = [] {
    const pid_t child = ::fork();
    if (child < 0) throw_errno("cannot try a mount namespace");
    if (child == 0) {
      const bool works =
          create_mount_namespace() || (create_user_namespace() && create_mount_namespace());
      ::_exit(works ? 0 : errno);
    }
    const process::Exit exit = process::wait_for(child);
    return exit.signal != 0 ? EPERM : exit.code;
  }();
  return error;
}

[[noreturn]] void refuse_without_namespace(const std::vector<Mount>& mounts, int cause) {
  std::string paths;
  for (const Mount& mount : mounts) {
    paths += fmt::format("\n  {} is really {}", mount.target, mount.source);
  }
  throw InputError(
      "{} gives users no mount namespace ({}), so use an image, or the real paths in place of the "
      "volumes:{}\nThere, {}.",
      node_name(), errno_text(cause), paths, process::advice_on_user_namespaces());
}

std::string path_of(const Fd& handle) { return fmt::format("/proc/self/fd/{}", handle.get()); }

bool attach(const std::string& source, const fs::path& target) {
  return ::mount(source.c_str(), target.c_str(), nullptr, MS_BIND | MS_REC, nullptr) == 0;
}

// The kernel refuses a user who would drop one of the flags that the mount came with.
void make_read_only(const fs::path& target) {
  struct statvfs seen{};
  ::statvfs(target.c_str(), &seen);
  const unsigned long kept = seen.f_flag & (ST_NOSUID | ST_NODEV | ST_NOEXEC);
  if (::mount(nullptr, target.c_str(), nullptr, MS_REMOUNT | MS_BIND | MS_RDONLY | kept, nullptr) !=
      0) {
    throw_errno("cannot make {} read-only", target.native());
  }
}

bool lacks_top_directory(const Mount& mount) {
  std::error_code ignored;
  return !fs::exists("/" / *fs::path(mount.target).relative_path().begin(), ignored);
}

class Mounter {
 public:
  Mounter(fs::path spare, std::vector<fs::path> own)
      : spare_(std::move(spare)), own_(std::move(own)) {}

  void mount(const Fd& source, const Mount& mount) {
    std::error_code ignored;
    fs::path target = fs::weakly_canonical(mount.target, ignored);
    if (target.empty()) target = mount.target;
    if (!fs::exists(target, ignored)) {
      fs::path above = target;
      while (!fs::exists(above, ignored)) above = above.parent_path();
      if (!may_create_in(above)) cover(above);
      make_mount_point(path_of(source), target);
    }
    if (!attach(path_of(source), target)) {
      throw_errno("cannot mount {} at {}", mount.source, mount.target);
    }
    if (mount.read_only) {
      make_read_only(target);
    } else {
      own_.push_back(target);
    }
  }

  // So that a write to one fails, and does not vanish with the rank.
  void seal() const {
    for (const fs::path& directory : covered_) make_read_only(directory);
  }

  // Puts over a directory one that has the same entries, and room for more.
  void cover(const fs::path& directory) {
    const fs::path copy = spare_ / std::to_string(covered_.size());
    make_directories(copy);
    // Unbindable for now, or the entry that holds it would bring a copy of it along.
    if (::mount("tmpfs", copy.c_str(), "tmpfs", MS_NOSUID | MS_NODEV, "mode=755") != 0 ||
        ::mount(nullptr, copy.c_str(), nullptr, MS_UNBINDABLE, nullptr) != 0) {
      throw_errno("cannot make room for a mount in {}", directory.native());
    }
    std::error_code ignored;
    for (const auto& entry : fs::directory_iterator(directory, ignored)) {
      const fs::path twin = copy / entry.path().filename();
      if (entry.is_symlink(ignored)) {
        fs::copy_symlink(entry.path(), twin, ignored);
        continue;
      }
      make_mount_point(entry.path(), twin);
      // What the user could not look into before may stay empty.
      if (!attach(entry.path(), twin) && errno != EACCES && errno != ENOENT && errno != ESTALE) {
        throw_errno("cannot keep {} in view", entry.path().native());
      }
    }
    ::mount(nullptr, copy.c_str(), nullptr, MS_PRIVATE, nullptr);
    const bool done =
        directory == "/" ? ::chdir(copy.c_str()) == 0 && ::syscall(SYS_pivot_root, ".", ".") == 0 &&
                               ::umount2(".", MNT_DETACH) == 0 && ::chdir("/") == 0
                         : ::mount(copy.c_str(), directory.c_str(), nullptr, MS_MOVE, nullptr) == 0;
    if (!done) throw_errno("cannot make room for a mount in {}", directory.native());
    covered_.push_back(directory);
  }

 private:
  // Root may write to / and /etc too, but a job should leave nothing there.
  bool may_create_in(const fs::path& directory) const {
    if (::access(directory.c_str(), W_OK | X_OK) != 0) return false;
    return std::ranges::count(covered_, directory) > 0 ||
           directory.relative_path().has_parent_path() ||
           (directory != "/" && std::ranges::count(own_, directory) > 0);
  }

  fs::path spare_;
  std::vector<fs::path> own_;
  std::vector<fs::path> covered_;
};

}  // namespace

bool needs_namespace(const std::vector<Mount>& mounts) {
  return std::ranges::any_of(
      mounts, [](const Mount& mount) { return mount.read_only || mount.source != mount.target; });
}

bool namespaces_work() { return namespace_error() == 0; }

void require_namespace(const std::vector<Mount>& mounts) {
  if (needs_namespace(mounts) && !namespaces_work())
    refuse_without_namespace(mounts, namespace_error());
}

void enter_mounts(const std::vector<Mount>& mounts, const fs::path& lock_file,
                  const std::vector<fs::path>& own) {
  if (!needs_namespace(mounts)) return;
  if (!create_mount_namespace() && !(share_user_namespace(lock_file) && create_mount_namespace())) {
    refuse_without_namespace(mounts, errno);
  }
  const fs::path spare = lock_file.native() + ".d";
  Mounter mounter(spare, own);
  // A new root would strand the handles below, so it comes before them.
  if (std::ranges::any_of(mounts, lacks_top_directory)) mounter.cover("/");
  // One mount may hide another's source.
  std::vector<Fd> sources;
  sources.reserve(mounts.size());
  for (const Mount& mount : mounts) sources.push_back(open_file(mount.source, O_PATH));
  for (size_t i = 0; i < mounts.size(); ++i) mounter.mount(sources[i], mounts[i]);
  mounter.seal();
}

void make_mount_point(const fs::path& source, const fs::path& point) {
  std::error_code ignored;
  if (fs::exists(point, ignored)) return;
  const bool directory = fs::is_directory(source, ignored);
  make_directories(directory ? point : point.parent_path());
  if (!directory) open_file(point, O_WRONLY | O_CREAT);
}

}  // namespace sgang::host
