#include "launcher/cli/snapshots.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "launcher/host/tool.h"
#include "launcher/store/record.h"

namespace sgang::cli {
namespace {

fs::path seal_of(const fs::path& snapshot) {
  return snapshot.parent_path() / ("." + snapshot.filename().native());
}

// Python's caches and the empty directories that mounts leave behind do not count as changes.
std::string fingerprint(const fs::path& snapshot) {
  std::vector<std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(snapshot)) {
    const fs::path& path = entry.path();
    struct stat about{};
    if (::lstat(path.c_str(), &about) != 0) throw_errno("cannot look at {}", path.native());
    if (S_ISDIR(about.st_mode) || path.parent_path().filename() == "__pycache__") continue;
    files.push_back(fmt::format("{} {}.{} {}", about.st_size, about.st_mtim.tv_sec,
                                about.st_mtim.tv_nsec, path.lexically_relative(snapshot).native()));
  }
  std::ranges::sort(files);
  return "sgang snapshot 1 " + host::digest(join(files, "\n")) + '\n';
}

bool is_untouched(const fs::path& snapshot) {
  try {
    return read_file(seal_of(snapshot)) == fingerprint(snapshot);
  } catch (const std::exception&) {
    return false;
  }
}

// An array's tasks share one, and a job that a rank has submitted may have its directory in one.
// As text, so that a job in a later format counts too.
void keep_those_in_use(std::set<fs::path>& snapshots) {
  for (const std::string& name : list_directory(store::jobs())) {
    for (const store::Record& record : store::Record::all(name)) {
      if (snapshots.empty()) return;
      std::string job;
      try {
        job = read_file(record.submission_file());
      } catch (const Error&) {
        continue;  // It cannot run.
      }
      if (job.find("/code/") == std::string::npos) continue;
      std::erase_if(snapshots, [&](const fs::path& snapshot) {
        return job.find(snapshot.filename().native()) != std::string::npos;
      });
    }
  }
}

}  // namespace

void seal_snapshot(const fs::path& snapshot) {
  try {
    replace_file(seal_of(snapshot), fingerprint(snapshot), Durability::cached);
  } catch (const std::exception&) {
    return;  // It is then never removed.
  }
}

void remove_snapshot(const fs::path& snapshot) {
  std::error_code ignored;
  fs::remove_all(snapshot, ignored);
  fs::remove(seal_of(snapshot), ignored);
  fs::remove(snapshot.parent_path(), ignored);
}

std::set<fs::path> release_snapshots(std::set<fs::path> snapshots) {
  // A record may have been copied from another home, whose snapshot that is.
  std::erase_if(snapshots, [code = store::home() / "code"](const fs::path& snapshot) {
    std::error_code ignored;
    return !fs::is_directory(fs::symlink_status(snapshot, ignored)) ||
           !fs::equivalent(snapshot.parent_path().parent_path(), code, ignored);
  });
  keep_those_in_use(snapshots);
  std::set<fs::path> changed;
  for (const fs::path& snapshot : snapshots) {
    is_untouched(snapshot) ? remove_snapshot(snapshot) : void(changed.insert(snapshot));
  }
  return changed;
}

}  // namespace sgang::cli
