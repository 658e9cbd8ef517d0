#include "launcher/provenance/default_folder.h"

#include <sys/stat.h>

#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "launcher/host/tool.h"
#include "launcher/job/expand.h"
#include "launcher/provenance/history.h"
#include "launcher/queue/array.h"

namespace sgang::provenance {
namespace {

using store::Owner;

// Holds one file for each default folder, with the same name, which records the folder's owner.
fs::path owners() { return default_root() / ".owners"; }

std::optional<Owner> claimant(const std::string& folder) {
  const fs::path file = owners() / folder;
  refresh_if_missing(file);
  return fs::exists(file) ? std::optional(store::decode<Owner>(read_file(file))) : std::nullopt;
}

std::string prefix(const fs::path& root = default_root()) {
  return spec::escape_variables(root.native()) + "/";
}

// Empty if its checkpoints are not in a default folder.
std::string folder_of(const spec::JobSpec& job) {
  // A job that has a record knows from that where its home was, which may have moved since.
  const fs::path home = fs::path(job.stage).parent_path().parent_path().parent_path();
  const std::string start = home.empty() ? prefix() : prefix(home / "checkpoints");
  const std::string& directory = job.checkpoint.dir;
  return directory.starts_with(start) ? split(directory.substr(start.size()), '/').front() : "";
}

Contents contents_of(const fs::path& directory) {
  const spec::JobSpec any{.directory = default_root()};
  return Folder(any, directory).contents();
}

// For a folder that is older than the claims: whoever last wrote to it, or else last asked to.
std::optional<Owner> owner_by_records(const std::string& name) {
  std::vector<store::Record> records = store::Record::all(name);
  for (const auto& [stamp, tasks] : queue::arrays_named(name)) records.push_back(tasks.front());
  std::erase_if(records, [&](const store::Record& record) {
    try {
      record.status();
      return folder_of(record.submission().job) != name;
    } catch (const Error&) {
      return true;  // One unreadable record must not stop every submission.
    }
  });
  if (records.empty()) return std::nullopt;
  std::ranges::sort(records, {}, &store::Record::submitted_ms);
  return up_to_last_writer(records, contents_of(default_root() / name)).back().owner();
}

// The folders for a name that have an owner.
std::map<std::string, Owner> owned_folders(const std::string& name) {
  std::map<std::string, Owner> found;
  for (const std::string& folder : list_directory(owners())) {
    if (folder != name && !folder.starts_with(name + "+")) continue;
    if (auto owner = claimant(folder)) found[folder] = *std::move(owner);
  }
  if (found.contains(name)) return found;
  if (auto owner = owner_by_records(name)) found[name] = *std::move(owner);
  return found;
}

bool holds_checkpoints(const std::string& folder) {
  return !contents_of(default_root() / folder).fingerprint.empty();
}

std::string folder_for(const std::string& name, const spec::Submission& submission,
                       const Owner& owner) {
  const std::map<std::string, Owner> owned = owned_folders(name);
  for (const auto& [folder, theirs] : owned) {
    if (theirs.same_as(owner)) return folder;
  }
  for (const auto& [folder, theirs] : owned) {
    std::error_code error;
    const bool gone = !fs::exists(theirs.project, error) && !error;
    if (submission.fresh || !gone || !theirs.on(owner.cluster) || !holds_checkpoints(folder))
      continue;
    throw InputError(
        "the checkpoints in {0} are of a job of this name whose project, {1}, is gone. If this is "
        "that project, run `sgang adopt {1}` in it. Otherwise pass --fresh, which leaves them as "
        "they are, or remove that folder.",
        (default_root() / folder).native(), theirs.project);
  }
  const bool unclaimed = !owned.contains(name) && holds_checkpoints(name);
  // The engine continues only from what the same data and settings have made.
  if (unclaimed && !submission.fresh && !submission.resume && !submission.job.train) {
    throw InputError(
        "no record says whose the checkpoints in {} are. Pass --resume if they are this job's, or "
        "--fresh, which leaves them as they are.",
        (default_root() / name).native());
  }
  if (!owned.contains(name) && !(unclaimed && submission.fresh)) return name;
  std::string folder = name + "+" + host::digest(owner.cluster + ':' + owner.project);
  // The name may be taken by a project that has since moved away from this path.
  while (owned.contains(folder)) folder = name + "+" + host::digest(folder);
  return folder;
}

}  // namespace

fs::path default_root() { return store::home() / "checkpoints"; }

bool is_default_place(const fs::path& directory) {
  const fs::path above = directory.parent_path();
  const auto is_root = [](const fs::path& path) {
    std::error_code ignored;
    return fs::equivalent(path, default_root(), ignored);
  };
  return is_root(above) ||
         (is_root(above.parent_path()) && to_number<uint32_t>(directory.filename().native()));
}

void choose_default_folder(spec::Submission& submission, const Owner& owner) {
  const std::string folder = folder_of(submission.job);
  if (folder.empty()) return;
  submission.job.checkpoint.dir.replace(prefix().size(), folder.size(),
                                        folder_for(split(folder, '+').front(), submission, owner));
}

std::optional<fs::path> default_folder_of(const std::string& name, const Owner& owner) {
  for (const auto& [folder, theirs] : owned_folders(name)) {
    if (theirs.project == owner.project && theirs.cluster == owner.cluster)
      return default_root() / folder;
  }
  return std::nullopt;
}

bool claim_default_folder(const spec::JobSpec& job, const Owner& owner) {
  const std::string folder = folder_of(job);
  if (folder.empty()) return true;
  store::secure_home();
  ::mkdir(owners().c_str(), 0700);
  if (fs::is_symlink(default_root())) ::mkdir((default_root() / folder).c_str(), 0700);
  // By a link, which fails if the name exists and never shows half a file.
  const fs::path draft = owners() / ("." + random_hex(8));
  replace_file(draft, store::encode(owner), Durability::synced);
  const bool linked = ::link(draft.c_str(), (owners() / folder).c_str()) == 0;
  const std::optional<Owner> theirs = linked ? owner : claimant(folder);
  if (!theirs || (theirs->same_as(owner) && theirs->cluster.empty())) {
    fs::rename(draft, owners() / folder);
    return true;
  }
  fs::remove(draft);
  return theirs->same_as(owner);
}

void take_default_folder(spec::Submission& submission, const Owner& owner) {
  do {
    choose_default_folder(submission, owner);
  } while (!claim_default_folder(submission.job, owner));
}

std::optional<Owner> owner_of_default_place(const fs::path& directory) {
  if (!is_default_place(directory)) return std::nullopt;
  const bool of_task = !fs::equivalent(directory.parent_path(), default_root());
  const std::string folder = (of_task ? directory.parent_path() : directory).filename();
  const auto owner = claimant(folder);
  return owner ? owner : owner_by_records(folder);
}

void remove_default_place_if_empty(const fs::path& directory) {
  for (fs::path at = directory; is_default_place(at); at = at.parent_path()) {
    if (!provenance::is_empty(at)) return;
    forget_history(at);
    if (::rmdir(at.c_str()) != 0) return;
    if (fs::equivalent(at.parent_path(), default_root())) fs::remove(owners() / at.filename());
  }
}

size_t move_default_folders(const fs::path& old_project, const fs::path& new_project) {
  size_t moved = 0;
  for (const std::string& folder : list_directory(owners())) {
    auto owner = folder.starts_with('.') ? std::nullopt : claimant(folder);
    if (!owner || !host::lies_in(owner->project, old_project)) continue;
    owner->project = host::rebased(owner->project, old_project, new_project);
    replace_file(owners() / folder, store::encode(*owner), Durability::synced);
    const fs::path place = fs::weakly_canonical(default_root() / folder);
    move_history(place, place, old_project, new_project);
    for (const std::string& task : list_directory(place)) {
      if (to_number<uint32_t>(task))
        move_history(place / task, place / task, old_project, new_project);
    }
    ++moved;
  }
  return moved;
}

}  // namespace sgang::provenance
