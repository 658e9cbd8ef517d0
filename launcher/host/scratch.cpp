#include "launcher/host/scratch.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <csignal>

#include "base/clock.h"
#include "base/error.h"
#include "base/host.h"
#include "base/text.h"
#include "launcher/process/process.h"

namespace sgang::host {
namespace {

// Longer than any pause between two launches in an allocation.
constexpr auto abandoned_after = 1h;

fs::path users_directory() {
  const fs::path base = get_env("SLURM_TMPDIR").value_or(get_env("TMPDIR").value_or("/tmp"));
  fs::path own = fs::absolute(base) / fmt::format("sgang-{}", ::geteuid());
  std::error_code ignored;
  fs::create_directories(base, ignored);
  struct stat status{};
  if ((::mkdir(own.c_str(), 0700) != 0 && errno != EEXIST) || ::lstat(own.c_str(), &status) != 0) {
    throw Error("cannot create {}: {}; set TMPDIR to a directory on the node", own.native(),
                errno_text());
  }
  if (!S_ISDIR(status.st_mode) || status.st_uid != ::geteuid()) {
    throw Error("{} is someone else's; set TMPDIR to another directory on the node", own.native());
  }
  if ((status.st_mode & 077) != 0) ::chmod(own.c_str(), 0700);
  return own;
}

// Under /tmp it is the same path on every node. Any other TMPDIR may be shared after all.
fs::path jobs_directory() {
  const fs::path own = users_directory();
  return own / (own.parent_path() == "/tmp" ? "jobs" : node_name());
}

bool in_use(const fs::path& scratch) {
  return std::ranges::any_of(list_directory(scratch / "users"), [](const std::string& name) {
    const auto pid = to_number<pid_t>(name);
    return pid > 0 && ::kill(*pid, 0) == 0;
  });
}

// Under another name first, so that nobody finds half of it.
void discard(const fs::path& scratch) {
  std::error_code error;
  const fs::path doomed = scratch.parent_path() / ("removed-" + random_hex(4));
  fs::rename(scratch, doomed, error);
  if (!error) remove_tree(doomed);
}

void sweep(const fs::path& directory) {
  for (const std::string& name : list_directory(directory)) {
    const fs::path scratch = directory / name;
    std::error_code error;
    auto changed = fs::last_write_time(scratch / "users", error);
    if (error) changed = fs::last_write_time(scratch, error);
    if (error || fs::file_time_type::clock::now() - changed < abandoned_after) continue;
    if (!in_use(scratch)) discard(scratch);
  }
}

}  // namespace

Scratch::Scratch(const std::string& job, pid_t user)
    : path_(jobs_directory() / fmt::format("{}-{}-{}", job, get_env("SLURM_JOB_ID").value_or("0"),
                                           get_env("SLURM_RESTART_COUNT").value_or("0"))),
      mark_(path_ / "users" / std::to_string(user)) {
  make_directories(mark_.parent_path());
  open_file(mark_, O_WRONLY | O_CREAT);
  make_directories(tmpdir());
  sweep(path_.parent_path());
}

void Scratch::leave(bool last) const {
  ::unlink(mark_.c_str());
  if (last && !in_use(path_)) discard(path_);
}

void make_private_directory(const fs::path& path) {
  make_directories(path);
  // Some file systems have no modes to set. A group that is passed on stays, for its quota.
  std::error_code ignored;
  fs::permissions(path, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove,
                  ignored);
}

void remove_tree(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (!error || !fs::is_directory(fs::symlink_status(path, error))) return;
  fs::permissions(path, fs::perms::owner_all, error);
  for (fs::directory_iterator it(path, error), end; !error && it != end; it.increment(error)) {
    remove_tree(it->path());
  }
  fs::remove(path, error);
}

fs::path cache_directory() { return users_directory() / "cache"; }

}  // namespace sgang::host
