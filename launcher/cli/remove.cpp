// delete and prune.

#include <set>
#include <thread>

#include "base/json.h"
#include "base/text.h"
#include "engine/checkpoint/directory.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/steer.h"
#include "launcher/plan/task.h"
#include "launcher/store/array.h"
#include "launcher/store/observer.h"

namespace sgang::cli {
namespace {

// Where a job has kept checkpoints. Nothing if it never started.
std::optional<fs::path> checkpoints_of(const store::Record& record) {
  const std::string directory = record.status().ledger.checkpoint_dir;
  std::error_code error;
  fs::path path = fs::canonical(directory, error);
  return directory.empty() || error ? std::nullopt : std::optional(std::move(path));
}

bool is_default_place(const fs::path& directory) {
  std::error_code ignored;
  return fs::equivalent(directory.parent_path(), store::home() / "checkpoints", ignored);
}

// Refuses whatever might take with it more than these jobs' own checkpoints.
void require_removable(const std::vector<store::Record>& records) {
  std::map<fs::path, std::string> directories;
  std::set<std::string> names;
  for (const store::Record& record : records) {
    names.insert(record.name());
    const auto directory = checkpoints_of(record);
    if (!directory) continue;
    if (!record.submission().job.takes_steps() && !is_default_place(*directory)) {
      throw InputError(
          "sgang cannot tell which files in {} are the checkpoints of {}; remove them "
          "yourself, and delete the job without --checkpoints",
          directory->native(), record.name());
    }
    directories[*directory] = record.name();
  }
  for (const store::Record& other : store::Record::latest_of_each()) {
    std::error_code ignored;
    fs::path directory;
    try {
      if (names.contains(other.name())) continue;
      const spec::JobSpec job = other.submission().job;
      directory = checkpoints_of(other).value_or("");
      if (directory.empty()) {
        directory = fs::weakly_canonical(
            plan::resolve_path(job, job.checkpoint.dir, process::current_environment()), ignored);
      }
    } catch (const Error&) {
      continue;  // One unreadable record must not stop every deletion.
    }
    if (directories.contains(directory)) {
      throw InputError(
          "the checkpoints of {} in {} are also those of {}; delete both, or keep them",
          directories[directory], directory.native(), other.name());
    }
  }
}

void remove_checkpoints(const fs::path& directory) {
  if (is_default_place(directory)) {
    fs::remove_all(directory);
    return;
  }
  // Only what the engine has written: the directory may be the user's whole project.
  std::error_code ignored;
  const auto clear = [&](const fs::path& place) {
    for (const checkpoint::Entry& entry : checkpoint::Directory(place).entries()) {
      fs::remove_all(entry.path);
    }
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

// Each submission of the name, and of its tasks.
std::vector<store::Record> all_named(const std::string& name) {
  std::vector<store::Record> records = store::Record::all(name);
  for (const store::Record& latest : store::records_named(name)) {
    if (latest.name() == name) continue;
    for (store::Record& record : store::Record::all(latest.name()))
      records.push_back(std::move(record));
  }
  return records;
}

Json delete_job(const std::string& name, const std::vector<store::Record>& records,
                bool with_checkpoints) {
  std::vector<std::string> unreadable;
  bool active = false;
  for (const auto& job : store::Observer().observe(store::records_named(name), &unreadable)) {
    active |= !store::has_ended(job.status.state);
  }
  if (active) end_job(name);
  std::set<fs::path> directories;
  for (const store::Record& record : records) {
    try {
      await_last_write(record);
      if (const auto directory = checkpoints_of(record)) directories.insert(*directory);
    } catch (const Error&) {
      continue;  // Deleting is how one gets rid of a damaged record.
    }
  }
  Json checkpoints = Json::array();
  for (const fs::path& directory : directories) {
    if (fs::is_empty(directory)) {
      if (is_default_place(directory)) fs::remove(directory);
      continue;
    }
    if (with_checkpoints) remove_checkpoints(directory);
    checkpoints.push_back(directory.native());
  }
  for (const store::Record& record : records) record.remove();
  return {{"name", name},
          {"cancelled", active},
          {"records", records.size()},
          {"checkpoints", checkpoints},
          {"checkpoints_removed", with_checkpoints}};
}

}  // namespace

int delete_jobs(const std::vector<std::string>& names, bool with_checkpoints, bool json) {
  // Everything is checked before anything goes.
  std::vector<std::pair<std::string, std::vector<store::Record>>> doomed;
  std::vector<store::Record> all;
  for (const std::string& name : names) {
    const std::vector<store::Record>& records = doomed.emplace_back(name, all_named(name)).second;
    all.insert(all.end(), records.begin(), records.end());
  }
  if (with_checkpoints) require_removable(all);
  Json results = Json::array();
  for (auto& [name, records] : doomed) {
    // It may have been named twice, or as a task and with its array.
    std::erase_if(records, [](const store::Record& record) { return !fs::exists(record.path()); });
    if (records.empty()) continue;
    const Json result = delete_job(name, records, with_checkpoints);
    results.push_back(result);
    if (json) continue;
    fmt::print("{} {}deleted\n", name, result["cancelled"] == true ? "cancelled and " : "");
    for (const Json& directory : result["checkpoints"]) {
      fmt::print("  {} its checkpoints in {}\n", with_checkpoints ? "removed" : "kept",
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
  std::vector<std::string> unreadable;
  Json results = Json::array();
  for (const auto& [record, status] : store::Observer().observe(candidates, &unreadable)) {
    // A suspended job that has been submitted again can never be resumed.
    const bool over = store::has_ended(status.state) ||
                      (status.state == store::State::Suspended &&
                       store::Record::latest(record.name()).value().path() != record.path());
    if (!status.heard.error.empty()) {
      unreadable.push_back(fmt::format("{} is kept, for Slurm cannot be asked", record.id()));
    }
    if (!over || status.last_change_ms() > limit) continue;
    if (!dry_run) {
      await_last_write(record);
      record.remove();
    }
    results.push_back({{"name", record.name()},
                       {"state", store::name_of(status.state)},
                       {"ended", format_utc(status.last_change_ms())},
                       {"record", record.path().native()}});
    if (!json) fmt::print("{} {}\n", dry_run ? "would remove" : "removed", record.id());
  }
  for (const std::string& problem : unreadable) log_line("sgang: warning: " + problem);
  if (!dry_run) store::forget_empty_arrays();
  if (json) fmt::print("{}\n", dump_json(results, 2));
  if (!json && results.empty()) fmt::print("no job ended more than {} ago\n", age_text);
  return 0;
}

}  // namespace sgang::cli
