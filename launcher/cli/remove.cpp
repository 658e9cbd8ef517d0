// delete and prune.

#include <set>
#include <thread>

#include "base/json.h"
#include "base/text.h"
#include "engine/checkpoint/directory.h"
#include "engine/checkpoint/frozen.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/rivals.h"
#include "launcher/cli/snapshots.h"
#include "launcher/cli/steer.h"
#include "launcher/host/tool.h"
#include "launcher/report/belongings.h"
#include "launcher/store/array.h"
#include "launcher/store/observer.h"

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

// checkpoints/NAME in the home, or an array's checkpoints/NAME/INDEX.
bool is_default_place(const fs::path& directory) {
  const fs::path above = directory.parent_path();
  const auto is_root = [](const fs::path& path) {
    std::error_code ignored;
    return fs::equivalent(path, store::home() / "checkpoints", ignored);
  };
  return is_root(above) ||
         (is_root(above.parent_path()) && to_number<uint32_t>(directory.filename().native()));
}

// Refuses whatever might take with it more than these jobs' own checkpoints.
void require_removable(const std::vector<store::Record>& records,
                       const std::vector<store::Record>& all_to_delete) {
  std::map<fs::path, std::string> directories;
  std::set<fs::path> doomed;
  for (const store::Record& record : all_to_delete) doomed.insert(record.path());
  for (const store::Record& record : records) {
    const auto directory = checkpoints_of(record);
    if (!directory) continue;
    if (is_bucket(*directory) || host::lies_in(*directory, fs::canonical(record.path()))) {
      throw InputError(
          "the checkpoints of {} are in a bucket, from which sgang deletes nothing; remove them "
          "yourself, and delete the job without --checkpoints",
          record.name());
    }
    if (!record.submission().job.takes_steps() && !is_default_place(*directory)) {
      throw InputError(
          "sgang cannot tell which files in {} are the checkpoints of {}; remove them "
          "yourself, and delete the job without --checkpoints",
          directory->native(), record.name());
    }
    directories[*directory] = record.name();
  }
  for (const store::Record& other : store::Record::latest_of_each()) {
    std::optional<fs::path> theirs;
    try {
      if (directories.empty() || doomed.contains(other.path())) continue;
      theirs = checkpoints_of(other);
      if (!theirs) theirs = checkpoint_directory(other.submission().job);
    } catch (const Error&) {
      continue;  // One unreadable record must not stop every deletion.
    }
    // A default directory goes whole, with any that is inside it.
    for (fs::path at = theirs.value_or(""); at.has_relative_path(); at = at.parent_path()) {
      if (!directories.contains(at) || (at != theirs && !is_default_place(at))) continue;
      throw InputError(
          "the checkpoints of {} in {} are also those of {}; delete both, or keep them",
          directories[at], at.native(), other.name());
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

void remove_if_empty(const fs::path& directory) {
  if (is_default_place(directory) && ::rmdir(directory.c_str()) == 0 &&
      is_default_place(directory.parent_path())) {
    ::rmdir(directory.parent_path().c_str());
  }
}

void remove_checkpoints(const fs::path& directory) {
  if (is_default_place(directory)) {
    for (const std::string& name : list_directory(directory)) fs::remove_all(directory / name);
    return remove_if_empty(directory);
  }
  // Only what the engine has written: the directory may be the user's whole project.
  std::error_code ignored;
  const auto clear = [&](const fs::path& place) {
    for (const checkpoint::Entry& entry : checkpoint::Directory(place).entries()) {
      fs::remove_all(entry.path);
    }
    checkpoint::Pool(place).clear();
  };
  for (const std::string& name : list_directory(directory)) {
    if (!name.starts_with("replaced-") || !fs::is_directory(directory / name)) continue;
    clear(directory / name);
    fs::remove(directory / name, ignored);
  }
  clear(directory);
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

// Notes its snapshot, if it has one.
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

std::vector<store::Observed> observe_readable(const std::vector<store::Record>& records) {
  std::vector<std::string> unreadable;
  return store::Observer().observe(records, &unreadable);
}

Json delete_job(const std::string& name, const std::vector<store::Record>& records,
                const std::vector<store::Record>& all_to_delete, const DeleteArguments& arguments) {
  const bool active = end_jobs(observe_readable(records));
  std::set<fs::path> directories;
  for (const store::Record& record : records) {
    try {
      await_last_write(record);
      if (const auto directory = checkpoints_of(record)) directories.insert(*directory);
    } catch (const Error&) {
      continue;  // Deleting is how one gets rid of a damaged record.
    }
  }
  // Again, since it may have started, or failed to copy its data back, in the meantime.
  if (!arguments.force) std::ranges::for_each(records, require_nothing_lost);
  if (active && arguments.checkpoints) require_removable(records, all_to_delete);

  std::vector<std::string> checkpoints;
  for (const fs::path& directory : directories) {
    if (std::error_code gone; !is_bucket(directory) && (fs::is_empty(directory, gone) || gone)) {
      remove_if_empty(directory);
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
  const std::set<fs::path> changed = release_snapshots(snapshots);
  return {{"name", name},
          {"cancelled", active},
          {"records", records.size()},
          {"checkpoints", checkpoints},
          {"checkpoints_removed", arguments.checkpoints},
          {"code_kept", std::vector<std::string>(changed.begin(), changed.end())}};
}

}  // namespace

int delete_jobs(const std::vector<std::string>& names, const DeleteArguments& arguments,
                bool json) {
  // Everything is checked before anything goes.
  std::vector<std::pair<std::string, std::vector<store::Record>>> doomed;
  std::vector<store::Record> all;
  for (const std::string& name : names) {
    const auto& records = doomed.emplace_back(name, store::every_record_named(name)).second;
    all.insert(all.end(), records.begin(), records.end());
  }
  if (arguments.checkpoints) require_removable(all, all);
  for (const auto& [record, status] : observe_readable(all)) {
    if (!status.heard.error.empty()) {
      throw Error("{} may still be in the queue, and Slurm cannot be asked: {}", record.name(),
                  status.heard.error);
    }
    if (store::has_ended(status.state) && !arguments.force) require_nothing_lost(record);
  }
  Json results = Json::array();
  for (auto& [name, records] : doomed) {
    // It may have been named twice, or as a task and with its array.
    std::erase_if(records, [](const store::Record& record) { return !fs::exists(record.path()); });
    if (records.empty()) continue;
    const Json result = delete_job(name, records, all, arguments);
    results.push_back(result);
    if (json) continue;
    fmt::print("{} {}deleted\n", name, result["cancelled"] == true ? "cancelled and " : "");
    for (const Json& directory : result["checkpoints"]) {
      fmt::print("  {} its checkpoints in {}\n", arguments.checkpoints ? "removed" : "kept",
                 directory.get<std::string>());
    }
    for (const Json& directory : result["code_kept"]) {
      fmt::print("  kept its code, which has been written to, in {}\n",
                 directory.get<std::string>());
    }
  }
  store::forget_empty_arrays();
  if (json) fmt::print("{}\n", dump_json(results, 2));
  return 0;
}

int prune(const std::string& age_text, bool dry_run, bool json) {
  const auto age = age_text == "0" ? spec::Seconds(0) : spec::parse_duration(age_text);
  if (!age)
    throw InputError("--older-than takes a duration such as 30d or 12h, not {}", quote(age_text));
  const int64_t limit = unix_ms() - Duration(*age).count();
  std::vector<store::Record> candidates;
  for (const std::string& name : list_directory(store::jobs())) {
    for (store::Record& record : store::Record::all(name)) {
      if (record.submitted_ms() <= limit) candidates.push_back(std::move(record));
    }
  }
  std::vector<std::string> warnings;
  std::set<fs::path> snapshots;
  Json results = Json::array();
  for (const auto& [record, status] : store::Observer().observe(candidates, &warnings)) {
    // A suspended job that has been submitted again can never be resumed.
    const bool over = store::has_ended(status.state) ||
                      (status.state == store::State::Suspended &&
                       store::Record::latest(record.name()).value().path() != record.path());
    if (!status.heard.error.empty()) {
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
  if (!dry_run) store::forget_empty_arrays();
  if (json) fmt::print("{}\n", dump_json(results, 2));
  if (!json && results.empty() && warnings.empty())
    fmt::print("no job ended more than {} ago\n", age_text);
  return 0;
}

}  // namespace sgang::cli
