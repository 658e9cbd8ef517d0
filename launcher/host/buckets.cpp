#include "launcher/host/buckets.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <climits>

#include "base/error.h"
#include "base/text.h"
#include "launcher/host/push.h"
#include "launcher/host/scratch.h"
#include "launcher/host/tool.h"
#include "launcher/host/volumes.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/task.h"

namespace sgang::host {
namespace {

std::vector<Copy> copies_of(const spec::JobSpec& job) {
  std::vector<Copy> copies;
  std::map<fs::path, size_t> places;
  for (const spec::Volume* volume : spec::all_volumes(job)) {
    if (volume->source != spec::Volume::Source::bucket) continue;
    const auto [place, is_new] = places.emplace(staged_copy(job, volume->bucket), copies.size());
    Copy& copy =
        is_new ? copies.emplace_back(Copy{volume->bucket, place->first}) : copies[place->second];
    // The login that may write is the one to use.
    if (!volume->read_only) copy.bucket = volume->bucket;
    copy.writable |= !volume->read_only;
    copy.parts.push_back(
        spec::uses_variables(volume->sub_path) ? "" : spec::expand(volume->sub_path, {}));
  }
  for (Copy& copy : copies) {
    const std::set<std::string> parts(copy.parts.begin(), copy.parts.end());
    copy.parts.clear();
    if (!parts.contains("")) copy.parts.assign(parts.begin(), parts.end());
  }
  return copies;
}

bool is_unsent(const Copy& copy) { return copy.writable && fs::exists(copy.inventory()); }

// Only once all has come, so that nothing is written through a link. A name that is taken stays so.
void restore_links(const fs::path& directory) {
  for (const std::string& name : contents_of(directory).files) {
    if (!name.ends_with(link_suffix)) continue;
    const fs::path link = directory / name.substr(0, name.size() - link_suffix.size());
    if (!link.has_filename()) continue;
    std::error_code error;
    // The supervisor makes the directory for checkpoints before it is known to be a link.
    if (!fs::is_regular_file(fs::symlink_status(link, error))) fs::remove(link, error);
    fs::create_symlink(read_file(directory / name, PATH_MAX), link, error);
    if (!error) fs::remove(directory / name);
  }
}

// What such a sub_path leads to has been left out.
bool has_part_behind_link(const Copy& copy) {
  return std::ranges::any_of(copy.parts, [&](const std::string& part) {
    for (fs::path name = part; !name.empty(); name = name.parent_path()) {
      if (fs::exists(copy.directory / (name.native() + std::string(link_suffix)))) return true;
    }
    return false;
  });
}

void copy_in(Copy copy, const process::Environment& environment) {
  const Remote remote(copy.bucket, environment);
  log_line(fmt::format("copying {} to {}", copy.url(), copy.directory.native()));
  make_private_directory(copy.directory.parent_path());
  make_directories(copy.directory);
  // From an attempt that was killed, and rclone would write through them.
  for (const auto& [name, target] : contents_of(copy.directory).links) {
    fs::remove(copy.directory / name);
  }
  Objects objects;
  const auto download = [&] {
    // First, so that what changes in between counts as newer than the copy.
    if (copy.writable) objects = remote.list_to_download(copy.parts);
    remote.download(copy.parts, copy.directory);
  };
  download();
  if (has_part_behind_link(copy)) {
    copy.parts.clear();
    download();
  }
  restore_links(copy.directory);
  const Contents contents = contents_of(copy.directory);
  const size_t count = contents.files.size() + contents.links.size();
  log_line(fmt::format("copied {} from {}{}", counted(count, "file"), copy.url(),
                       count == 0 ? "; if you expected some, check the prefix" : ""));
  Inventory::write(copy.inventory(), copy.directory, copy.writable ? contents : Contents(),
                   objects);
}

PushOptions push_options(const spec::JobSpec& job, const fs::path& lock_file,
                         const process::Environment& environment) {
  PushOptions options{.aside = fmt::format("sgang-conflicts/{}-{}", job.name,
                                           fs::path(job.stage).filename().native()),
                      .lock_file = lock_file};
  try {
    const process::Environment variables = plan::job_environment(job, environment);
    options.checkpoints = host_path(
        job, job.roles.front(), plan::resolve_path(job, job.checkpoint.dir, variables), variables);
  } catch (const InputError&) {
    options.checkpoints.clear();  // It needs a variable that only the job had.
  }
  return options;
}

// `sgang data push` and a job that starts may both be at it.
Fd lock_of(const Copy& copy) {
  Fd lock(::open(copy.inventory().c_str(), O_RDWR | O_CLOEXEC));
  ::flock(lock.get(), LOCK_EX);
  return lock;
}

// Gives a message if some changes were in conflict.
std::optional<std::string> send_and_remove(const Copy& copy, const PushOptions& options,
                                           const process::Environment& environment) {
  const Fd lock = lock_of(copy);
  auto conflict = is_unsent(copy) ? push(copy, options, environment) : std::nullopt;
  std::error_code ignored;
  fs::remove(copy.inventory(), ignored);
  remove_tree(copy.directory);
  return conflict;
}

// The one of a job's copies through which the same files can be written.
const Copy* successor_of(const Copy& earlier, const std::vector<Copy>& copies) {
  const auto found = std::ranges::find_if(copies, [&](const Copy& copy) {
    return copy.writable && copy.bucket.endpoint == earlier.bucket.endpoint &&
           (lies_in(copy.bucket.path, earlier.bucket.path) ||
            lies_in(earlier.bucket.path, copy.bucket.path));
  });
  return found == copies.end() ? nullptr : &*found;
}

}  // namespace

bool has_buckets(const spec::JobSpec& job) { return !copies_of(job).empty(); }

void stage_in(const spec::JobSpec& job, const process::Environment& environment) {
  for (const Copy& copy : copies_of(job)) {
    const Fd lock = lock_of(copy);
    if (!fs::exists(copy.inventory())) copy_in(copy, environment);
  }
}

void stage_out(const spec::JobSpec& job, const fs::path& lock_file,
               const process::Environment& environment) {
  const PushOptions options = push_options(job, lock_file, environment);
  std::vector<std::string> failures;
  for (const Copy& copy : copies_of(job)) {
    try {
      if (auto conflict = send_and_remove(copy, options, environment)) {
        failures.push_back(*std::move(conflict));
      }
    } catch (const std::exception& error) {
      failures.emplace_back(error.what());
    }
  }
  if (!failures.empty()) throw Error("{}", join(failures, "\n"));
}

void send_earlier_copies(const spec::JobSpec& job, const spec::JobSpec& earlier,
                         const fs::path& lock_file, const process::Environment& environment) {
  std::vector<Copy> wanted = copies_of(job);
  std::erase_if(wanted, [](const Copy& copy) { return fs::exists(copy.inventory()); });
  const PushOptions options = push_options(earlier, lock_file, environment);
  for (Copy& copy : copies_of(earlier)) {
    const Copy* const successor = is_unsent(copy) ? successor_of(copy, wanted) : nullptr;
    if (successor == nullptr) continue;
    const std::string path = copy.bucket.path;
    copy.bucket = successor->bucket;
    copy.bucket.path = path;
    log_line("an earlier run has not copied its data back to " + copy.url());
    try {
      if (const auto conflict = send_and_remove(copy, options, environment)) log_line(*conflict);
    } catch (const std::exception& error) {
      throw Error(
          "{}\nthis job would start without the earlier run's data, which is in {}; mend the "
          "cause, or discard it with `sgang delete --force {}`",
          error.what(), copy.directory.native(), job.name);
    }
  }
}

bool takes_over_copies(const spec::JobSpec& job, const spec::JobSpec& earlier) {
  const std::vector<Copy> copies = copies_of(job);
  return std::ranges::all_of(copies_of(earlier), [&](const Copy& copy) {
    return !is_unsent(copy) || successor_of(copy, copies) != nullptr;
  });
}

std::vector<std::string> unsent_copies(const spec::JobSpec& job) {
  std::vector<std::string> directories;
  for (const Copy& copy : copies_of(job)) {
    if (is_unsent(copy)) directories.push_back(copy.directory);
  }
  return directories;
}

std::string where_the_data_is(const spec::JobSpec& job) {
  const std::vector<std::string> copies = unsent_copies(job);
  if (copies.empty()) return "";
  return fmt::format("the job's data is kept in {}; `sgang data push {}` copies it back",
                     join(copies, " and "), job.name);
}

}  // namespace sgang::host
