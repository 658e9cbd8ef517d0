// delete and prune.

#include <algorithm>
#include <set>
#include <thread>

#include "base/json.h"
#include "base/text.h"
#include "engine/checkpoint/directory.h"
#include "engine/checkpoint/frozen.h"
#include "engine/checkpoint/parts.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/conflicts.h"
#include "launcher/cli/control.h"
#include "launcher/cli/snapshots.h"
#include "launcher/host/tool.h"
#include "launcher/provenance/default_folder.h"
#include "launcher/provenance/history.h"
#include "launcher/queue/array.h"
#include "launcher/queue/lookup.h"
#include "launcher/queue/observer.h"
#include "launcher/queue/state/attempt.h"
#include "launcher/report/outputs.h"

namespace sgang::cli {
namespace {

bool is_bucket(const fs::path& place) { return place.native().starts_with("s3://"); }

// Where a job has kept checkpoints. Nothing if it never started.
std::optional<fs::path> checkpoints_of(const store::Record& record) {
  const std::string place = report::checkpoints_of(record, record.status());
  if (is_bucket(place)) return fs::path(place);
  std::error_code error;
  fs::path path = fs::canonical(place, error);
  return place.empty() || error ? std::nullopt : std::optional(std::move(path));
}

using provenance::is_default_place;

// The checkpoints' owner, if that is another project or cluster, whose records may be gone.
std::optional<store::Owner> other_owner(const store::Record& record, const fs::path& directory) {
  std::optional<store::Owner> owner = provenance::owner_of_default_place(directory);
  if (!owner) {
    const spec::JobSpec job = record.submission().job;
    const provenance::Folder folder(job, directory);
    const auto makers = provenance::makers_of(provenance::load_history(folder), folder.contents());
    if (!makers.empty() && makers.back().directory == directory) owner = makers.back().owner();
  }
  return owner && !owner->same_as(record.owner()) ? owner : std::nullopt;
}

bool has_rescued_state(const fs::path& directory) {
  std::error_code ignored;
  return fs::is_directory(directory / checkpoint::rescue_folder, ignored);
}

// Whether all of the job's checkpoints there are its agents' work.
bool has_only_kept_loops(const store::Record& record, const fs::path& directory) {
  return record.status().ledger.highest_loop &&
         (provenance::is_empty(directory) || fs::exists(directory / "claims"));
}

// Refuses whatever might take with it more than these jobs' own checkpoints.
void require_removable(const std::vector<store::Record>& records,
                       const std::vector<store::Record>& all_to_delete) {
  std::map<fs::path, std::string> directories;
  std::set<fs::path> targets;
  for (const store::Record& record : all_to_delete) targets.insert(record.path());
  // An evaluation may share the directory of a job whose checkpoints sgang knows.
  const auto are_sgangs = [&](const fs::path& directory) {
    return std::ranges::any_of(all_to_delete, [&](const store::Record& one) {
      return checkpoints_of(one) == directory && one.submission().job.takes_steps();
    });
  };
  for (const store::Record& record : records) {
    const auto directory = checkpoints_of(record);
    if (!directory) continue;
    if (is_bucket(*directory) || host::lies_in(*directory, fs::canonical(record.path()))) {
      throw InputError(
          "the checkpoints of {} are in a bucket, from which sgang deletes nothing; remove them "
          "yourself, and delete the job without --checkpoints",
          record.name());
    }
    if (!record.submission().job.takes_steps() && !is_default_place(*directory) &&
        !are_sgangs(*directory) && !has_only_kept_loops(record, *directory)) {
      throw InputError(
          "sgang cannot tell which files in {} are the checkpoints of {}; remove them "
          "yourself, and delete the job without --checkpoints",
          directory->native(), record.name());
    }
    if (const auto owner = other_owner(record, *directory)) {
      throw InputError("the checkpoints in {} are now those of {}; delete {} without --checkpoints",
                       directory->native(), owner->text(), record.name());
    }
    directories[*directory] = record.name();
  }
  for (const store::Record& other : store::Record::latest_of_each()) {
    std::optional<fs::path> theirs;
    try {
      if (directories.empty() || targets.contains(other.path())) continue;
      theirs = checkpoints_of(other);
      if (!theirs) theirs = provenance::checkpoint_directory(other.submission().job);
    } catch (const Error&) {
      continue;  // One unreadable record must not stop every deletion.
    }
    // A default directory goes whole, with any that is inside it.
    for (fs::path at = theirs.value_or(""); at.has_relative_path(); at = at.parent_path()) {
      if (!directories.contains(at) || (at != theirs && !is_default_place(at))) continue;
      throw InputError(
          "the checkpoints of {} in {} are also those of {}; delete both, or keep them",
          directories[at], at.native(),
          other.name() == directories[at] ? other.id() : other.name());
    }
  }
}

// Empty if removing the record loses no data.
std::string what_would_be_lost(const store::Record& record) {
  const std::vector<std::string> copies = report::unsent_data(record);
  if (copies.empty()) return "";
  return fmt::format(
      "{} has data that was not copied back to its bucket, in {}; `{}` sends it, and "
      "`sgang delete --force` discards it",
      record.name(), join(copies, " and "), report::push_command(record));
}

void require_nothing_lost(const store::Record& record) {
  if (const std::string loss = what_would_be_lost(record); !loss.empty()) {
    throw InputError("{}", loss);
  }
}

void remove_checkpoints(const fs::path& directory) {
  provenance::forget_history(directory);
  if (is_default_place(directory)) {
    for (const std::string& name : list_directory(directory)) fs::remove_all(directory / name);
    for (const fs::path& aside : provenance::moved_aside_from(directory)) {
      provenance::forget_history(aside);
      fs::remove_all(aside);
    }
    return provenance::remove_default_place_if_empty(directory);
  }
  // Only what the engine has written: the directory may be the user's whole project.
  std::error_code ignored;
  const auto clear = [&](const fs::path& place) {
    for (const checkpoint::Entry& entry : checkpoint::Directory(place).entries()) {
      fs::remove_all(entry.path);
    }
    checkpoint::Pool(place).clear();
    for (const checkpoint::Directory& loop : checkpoint::Directory(place).later_loops())
      fs::remove_all(loop.path());
  };
  for (const std::string& name : list_directory(directory)) {
    if (!name.starts_with("replaced-") || !fs::is_directory(directory / name)) continue;
    clear(directory / name);
    provenance::forget_history(directory / name);
    fs::remove(directory / name, ignored);
  }
  clear(directory);
  fs::remove_all(directory / checkpoint::rescue_folder);
  for (const std::string part : {"claims", "events"}) {
    for (const std::string& name : list_directory(directory / part)) {
      if (part == "claims" ? to_number<uint64_t>(name).has_value()
                           : name.starts_with("events.out.tfevents.")) {
        fs::remove(directory / part / name);
      }
    }
    fs::remove(directory / part, ignored);
  }
  fs::remove(directory, ignored);
}

// A supervisor writes for a moment after it has recorded the end.
void await_last_write(const store::Record& record) {
  for (const auto deadline = Clock::now() + 5s; Clock::now() < deadline;) {
    const store::Status status = record.status();
    if (!record.supervised(status) || unix_ms() - status.heartbeat_ms > 5000) return;
    std::this_thread::sleep_for(20ms);
  }
}

// Adds its snapshot of code, if it has one, to `snapshots`.
void remove_record(const store::Record& record, std::set<fs::path>& snapshots) {
  std::string snapshot;
  try {
    snapshot = record.submission().job.snapshot;
  } catch (const Error&) {
    snapshot.clear();  // Deleting is how one gets rid of a damaged record.
  }
  record.remove();
  if (!snapshot.empty()) snapshots.insert(snapshot);
}

std::vector<queue::Observed> observe_readable(const std::vector<store::Record>& records) {
  std::vector<std::string> unreadable;
  return queue::Observer().observe(records, &unreadable);
}

Json deletion(const std::string& name, bool cancelled, size_t records,
              const std::vector<std::string>& checkpoints, bool removed,
              const std::set<fs::path>& code_kept) {
  return {{"name", name},
          {"cancelled", cancelled},
          {"records", records},
          {"checkpoints", checkpoints},
          {"checkpoints_removed", removed},
          {"code_kept", std::vector<std::string>(code_kept.begin(), code_kept.end())}};
}

Json delete_job(const std::string& name, const std::vector<store::Record>& records, bool active,
                const DeleteArguments& arguments) {
  std::set<fs::path> directories;
  for (const store::Record& record : records) {
    try {
      if (const auto directory = checkpoints_of(record)) directories.insert(*directory);
    } catch (const Error&) {
      continue;  // Deleting is how one gets rid of a damaged record.
    }
  }
  std::vector<std::string> checkpoints;
  for (const fs::path& directory : directories) {
    if (!is_bucket(directory) && provenance::is_empty(directory) && !has_rescued_state(directory)) {
      provenance::remove_default_place_if_empty(directory);
      continue;
    }
    if (arguments.checkpoints) remove_checkpoints(directory);
    checkpoints.push_back(directory.native());
  }
  std::set<fs::path> snapshots;
  for (const store::Record& record : records) remove_record(record, snapshots);
  // Those in the copy of a bucket have gone with it.
  std::erase_if(checkpoints, [&](const std::string& place) {
    return !arguments.checkpoints && !is_bucket(place) && !fs::exists(place);
  });
  return deletion(name, active, records.size(), checkpoints, arguments.checkpoints,
                  release_snapshots(snapshots));
}

// This project's default folder for a name, if no record of that job is left.
std::optional<fs::path> kept_from_deleted_job(const std::string& name) {
  const store::Owner owner = store::Owner::here(store::this_folder());
  auto folder = provenance::default_folder_of(name, owner);
  if (!folder || store::Record::latest(name, owner)) return std::nullopt;
  for (const store::Record& record : store::Record::latest_of_each()) {
    try {
      const auto used = provenance::checkpoint_directory(record.submission().job);
      if (used && host::lies_in(*used, provenance::without_links(*folder))) return std::nullopt;
    } catch (const Error&) {
      continue;  // One unreadable record must not stop every deletion.
    }
  }
  return folder;
}

}  // namespace

int delete_jobs(const std::vector<std::string>& names, const DeleteArguments& arguments,
                bool json) {
  store::CommandLock lock(names);
  // Everything is checked before anything goes.
  std::vector<std::pair<std::string, std::vector<store::Record>>> targets;
  std::vector<store::Record> all;
  std::vector<std::pair<std::string, fs::path>> left_over;
  for (const std::string& name : names) {
    if (const auto folder = arguments.checkpoints ? kept_from_deleted_job(name) : std::nullopt) {
      left_over.emplace_back(name, *folder);
      continue;
    }
    queue::Job job = queue::find_job(name, queue::Purpose::destroy);
    auto& records = targets.emplace_back(job.name, std::move(job.earlier)).second;
    records.insert(records.end(), job.records.begin(), job.records.end());
    all.insert(all.end(), records.begin(), records.end());
  }
  if (arguments.checkpoints) require_removable(all, all);
  for (const auto& [record, status] : observe_readable(all)) {
    require_this_cluster(record, status);
    if (!status.slurm.error.empty()) {
      throw Error("{} may still be in the queue, and Slurm cannot be asked: {}", record.name(),
                  status.slurm.error);
    }
    if (store::has_ended(status.state) && !arguments.force) require_nothing_lost(record);
  }
  std::set<fs::path> cancelled;
  for (const auto& [name, records] : targets) {
    if (!end_jobs(observe_readable(records)).any) continue;
    for (const store::Record& record : records) cancelled.insert(record.path());
  }
  for (const store::Record& record : all) queue::failure_of([&] { await_last_write(record); });
  // Again, since a job may have started, or failed to copy its data back, in the meantime.
  if (!arguments.force) std::ranges::for_each(all, require_nothing_lost);
  if (arguments.checkpoints) {
    // Only now, so that no submission has to wait for these jobs to stop.
    lock.lock_all_directories();
    require_removable(all, all);
    for (const auto& [name, folder] : left_over) {
      if (kept_from_deleted_job(name) == folder) continue;
      throw InputError("another job has just taken {}", folder.native());
    }
  }

  Json results = Json::array();
  for (const auto& [name, folder] : left_over) {
    remove_checkpoints(folder);
    results.push_back(deletion(name, false, 0, {folder}, true, {}));
  }
  for (auto& [name, records] : targets) {
    // It may have been named twice, or as a task and with its array.
    std::erase_if(records, [](const store::Record& record) { return !fs::exists(record.path()); });
    if (records.empty()) continue;
    results.push_back(delete_job(name, records, cancelled.contains(records[0].path()), arguments));
  }
  for (const Json& result : json ? Json::array() : results) {
    fmt::print("{} {}deleted\n", result["name"].get<std::string>(),
               result["cancelled"] == true ? "cancelled and " : "");
    for (const Json& directory : result["checkpoints"]) {
      fmt::print("  {} its checkpoints in {}\n", arguments.checkpoints ? "removed" : "kept",
                 directory.get<std::string>());
    }
    for (const Json& directory : result["code_kept"]) {
      fmt::print("  kept its code, which has been written to, in {}\n",
                 directory.get<std::string>());
    }
  }
  queue::forget_empty_arrays();
  if (json) fmt::print("{}\n", dump_json(results, 2));
  return 0;
}

int prune(const PruneArguments& arguments, bool json) {
  const auto& [age_text, dry_run, all] = arguments;
  const auto age = age_text == "0" ? spec::Seconds(0) : spec::parse_duration(age_text);
  if (!age)
    throw InputError("--older-than takes a duration such as 30d or 12h, not {}", quote(age_text));
  const auto lock = dry_run ? store::CommandLock({}) : store::CommandLock::everything();
  const int64_t limit = unix_ms() - Duration(*age).count();
  std::vector<store::Record> candidates;
  size_t elsewhere = 0;
  for (const std::string& name : list_directory(store::jobs())) {
    for (store::Record& record : store::Record::all(name)) {
      if (record.submitted_ms() > limit) continue;
      if (all || queue::is_from_here(record)) {
        candidates.push_back(std::move(record));
      } else {
        ++elsewhere;
      }
    }
  }
  std::vector<std::string> warnings;
  std::set<fs::path> snapshots;
  Json results = Json::array();
  for (const auto& [record, status] : queue::Observer().observe(candidates, &warnings)) {
    // A suspended job that has been submitted again can never be resumed.
    const bool over = store::has_ended(status.state) ||
                      (status.state == store::State::Suspended && !record.is_latest());
    if (!status.slurm.error.empty()) {
      warnings.push_back(fmt::format("{} is kept, for Slurm cannot be asked", record.id()));
    }
    if (!over || status.last_change_ms() > limit) continue;
    if (const std::string loss = what_would_be_lost(record); !loss.empty()) {
      warnings.push_back(fmt::format("{} is kept: {}", record.id(), loss));
      continue;
    }
    if (!dry_run) {
      await_last_write(record);
      remove_record(record, snapshots);
    }
    results.push_back({{"name", record.name()},
                       {"state", store::name_of(status.state)},
                       {"ended", format_utc(status.last_change_ms())},
                       {"record", record.path().native()}});
    if (!json) fmt::print("{} {}\n", dry_run ? "would remove" : "removed", record.id());
  }
  for (const fs::path& changed : release_snapshots(snapshots)) {
    log_line("kept code that has been written to, in " + changed.native());
  }
  for (const std::string& problem : warnings) log_line("sgang: warning: " + problem);
  if (!dry_run) queue::forget_empty_arrays();
  if (json) fmt::print("{}\n", dump_json(results, 2));
  if (!json && results.empty() && warnings.empty())
    fmt::print("no job {}ended more than {} ago\n", all ? "" : "of this project ", age_text);
  if (!json && elsewhere > 0) {
    fmt::print("left alone: {} of other projects or clusters, which --all includes\n",
               counted(elsewhere, "record"));
  }
  return 0;
}

}  // namespace sgang::cli
