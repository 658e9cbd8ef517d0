#include "launcher/provenance/folder.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/clock.h"
#include "base/text.h"
#include "engine/checkpoint/directory.h"
#include "engine/checkpoint/parts.h"
#include "launcher/host/tool.h"
#include "launcher/host/volumes.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/task.h"
#include "launcher/provenance/code.h"
#include "launcher/provenance/file_kinds.h"
#include "launcher/store/record.h"

namespace sgang::provenance {
namespace {

// A directory with more entries is fingerprinted by those nearest its top.
constexpr size_t most_entries = 100'000;

// A job's name cannot hold a plus, so this collides with no job's folder.
constexpr const char* aside_mark = "+replaced-";

struct File {
  fs::path name;  // from the top of the directory
  int64_t bytes = 0;
  int64_t written_ns = 0;
};

int64_t written_ns(const struct stat& about) {
  return about.st_mtim.tv_sec * 1'000'000'000 + about.st_mtim.tv_nsec;
}

// Breadth first. `among_code` leaves out what people edit, and what their tools keep beside it.
std::vector<File> files_in(const fs::path& root, bool among_code) {
  std::vector<fs::path> directories{""};
  std::vector<File> files;
  for (size_t i = 0; i < directories.size() && files.size() + i < most_entries; ++i) {
    for (const std::string& name : list_directory(root / directories[i])) {
      const fs::path entry = directories[i] / name;
      if (is_log(name) || describes_a_run(name) || name.starts_with(history_name) ||
          name == checkpoint::rescue_folder ||
          (among_code && (name.starts_with('.') || name == "__pycache__" || is_source(name)))) {
        continue;
      }
      struct stat about{};
      if (::lstat((root / entry).c_str(), &about) != 0) continue;
      if (!S_ISDIR(about.st_mode)) {
        files.push_back({entry, about.st_size, written_ns(about)});
      } else if (::access((root / entry).c_str(), R_OK | X_OK) == 0 &&
                 root / entry != store::home()) {
        directories.push_back(entry);
      }
    }
  }
  return files;
}

}  // namespace

fs::path without_links(const fs::path& path) {
  std::error_code ignored;
  const fs::path real = fs::weakly_canonical(path, ignored);
  return real.has_filename() ? real : real.parent_path();
}

std::optional<fs::path> checkpoint_directory(const spec::JobSpec& job) {
  try {
    const process::Environment environment =
        plan::job_environment(job, process::current_environment());
    spec::JobSpec unstaged = job;
    unstaged.stage = "/";
    const fs::path real =
        host::host_path(unstaged, job.roles.front(),
                        plan::resolve_path(job, job.checkpoint.dir, environment), environment);
    return real.empty() ? std::nullopt : std::optional(without_links(real));
  } catch (const InputError&) {
    return std::nullopt;
  }
}

bool is_empty(const fs::path& directory) {
  std::error_code error;
  for (fs::directory_iterator at(directory, error), end; !error && at != end; at.increment(error)) {
    const fs::path name = at->path().filename();
    if (name != history_name && name != checkpoint::rescue_folder) return false;
  }
  return true;
}

std::vector<fs::path> moved_aside_from(const fs::path& directory) {
  std::vector<fs::path> found;
  const std::string start = directory.filename().native() + aside_mark;
  for (const std::string& name : list_directory(directory.parent_path())) {
    if (name.starts_with(start)) found.push_back(directory.parent_path() / name);
  }
  return found;
}

Folder::Folder(const spec::JobSpec& job, fs::path path)
    : job_(job), path_(std::move(path)), identity_(without_links(path_)) {
  if (!job.stage.empty() && host::lies_in(path_, job.stage)) {
    identity_ = without_links(host::rebased(path_, job.stage, "/"));
  }
}

bool Folder::is_sgangs() const {
  return job_.train || fs::exists(path_ / "claims/000000001") ||
         (job_.takes_steps() && !checkpoint::Directory(path_).entries().empty());
}

bool Folder::holds_project() const {
  return host::lies_in(job_.directory, identity_) ||
         host::lies_in(without_links(store::home()), identity_);
}

Contents Folder::contents() const {
  refresh_if_missing(path_);
  if (is_sgangs()) {
    const checkpoint::Directory directory(path_);
    std::vector<checkpoint::Entry> all = directory.committed();
    for (const checkpoint::Directory& loop : directory.later_loops())
      std::ranges::copy(loop.committed(), std::back_inserter(all));
    if (all.empty()) return {};
    struct stat about{};
    ::stat(all.back().path.c_str(), &about);
    return {all.back().path.lexically_relative(path_), all.back().id.step,
            written_ns(about) / 1'000'000};
  }
  Contents contents;
  std::string listing;
  for (const File& file : files_in(path_, holds_project())) {
    listing += fmt::format("{} {} {}\n", file.name.native(), file.bytes, file.written_ns);
    contents.written_ms = std::max(contents.written_ms, file.written_ns / 1'000'000);
  }
  if (!listing.empty()) contents.fingerprint = host::digest(listing);
  return contents;
}

std::string Folder::portable_fingerprint() const {
  // Two runs of one model have files of the same names and sizes, so some of them are sampled.
  constexpr size_t most_sampled = 32;
  std::string listing;
  size_t sampled = 0;
  for (const File& file : files_in(path_, holds_project())) {
    listing += fmt::format("{} {}\n", file.name.native(), file.bytes);
    if (sampled++ < most_sampled) listing += digest_of_file(path_ / file.name, size_t{1} << 18);
  }
  return host::digest(listing);
}

void Folder::require_movable() const {
  if (is_sgangs() || contents().fingerprint.empty()) return;
  const bool is_bucket =
      std::ranges::any_of(spec::all_volumes(job_), [&](const spec::Volume* volume) {
        return volume->source == spec::Volume::Source::bucket &&
               without_links(host::staged_copy(job_, volume->bucket)) == without_links(path_);
      });
  const fs::path beside = without_links(path_).parent_path();
  const char* const why = holds_project() ? "it holds more than checkpoints"
                          : is_bucket     ? "it is a whole bucket"
                          : ::access(beside.c_str(), W_OK) != 0
                              ? "the folder above it cannot be written"
                              : nullptr;
  if (why == nullptr) return;
  throw InputError(
      "--fresh cannot move what is in {} aside, since {}; give the job another checkpoint.dir",
      path_.native(), why);
}

std::set<fs::path> Folder::folders_to_move() const {
  std::set<fs::path> folders;
  if (is_sgangs()) return folders;
  for (const File& file : files_in(path_, false)) {
    fs::path above = file.name.parent_path();
    while (!above.empty() && folders.insert(identity_ / above).second) above = above.parent_path();
  }
  return folders;
}

std::optional<fs::path> Folder::move_aside() const {
  const auto aside = is_sgangs() ? checkpoint::Directory(path_).move_aside() : move_files_aside();
  const auto rescued = checkpoint::Directory(path_ / checkpoint::rescue_folder).move_aside();
  return aside ? aside : rescued;
}

std::optional<fs::path> Folder::move_files_aside() const {
  if (contents().fingerprint.empty()) return std::nullopt;
  require_movable();
  // The old files go beside the directory and not inside it, since a program may search all of it.
  // The directory itself stays, so that it keeps its mode and links to it still work.
  const fs::path real = without_links(path_);
  fs::path aside = real.native() + aside_mark + store::Record::new_stamp();
  struct stat about{};
  if (::stat(real.c_str(), &about) != 0 || ::mkdir(aside.c_str(), about.st_mode & 07777) != 0) {
    throw_errno("cannot make {}", aside.native());
  }
  for (const std::string& name : list_directory(real)) {
    // A rename that NFS had to send twice reports a failure although it took place.
    if (::rename((real / name).c_str(), (aside / name).c_str()) != 0 && errno != ENOENT) {
      throw_errno("cannot move {} aside", (real / name).native());
    }
  }
  return aside;
}

}  // namespace sgang::provenance
