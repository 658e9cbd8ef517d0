#include "launcher/provenance/history.h"

#include <algorithm>
#include <ranges>

#include "base/json.h"
#include "base/text.h"
#include "launcher/host/tool.h"
#include "launcher/plan/task.h"

namespace sgang::provenance {

SGANG_JSON_FIELDS(Request, settings, variables, program, code, configs, inputs)
SGANG_JSON_FIELDS(Entry, name, record, cluster, project, directory, started_ms, request, commit,
                  snapshot, found, steps_before, takes_steps, other_command, ended, finished,
                  slurm_job, requeues, earlier_stages)

namespace {

constexpr int history_version = 1;
// How far the clocks of a file server and a node may differ.
constexpr int64_t clock_error_ms = 2000;
// The digests of the code make up most of the file, and only the latest are compared.
constexpr size_t entries_with_code = 8;

fs::path file_in_home(const fs::path& identity) {
  return store::home() / "provenance" / (host::digest(identity.native()) + ".json");
}

fs::path file_for_copies(const Folder& folder) {
  return store::home() / "provenance" / ("contents-" + folder.portable_fingerprint() + ".json");
}

// The history's file: the one in the directory if it exists. Otherwise `inside` says whether a new
// one goes in the directory or in the home.
fs::path file_for(const fs::path& path, const fs::path& identity, bool inside) {
  const fs::path own = path / history_name;
  std::error_code ignored;
  return inside || fs::exists(own, ignored) ? own : file_in_home(identity);
}

History read_history(const fs::path& file) {
  if (std::error_code ignored; !fs::exists(file, ignored)) return {};
  // Another user's history is unreadable, which is enough to show that the checkpoints are not
  // ours.
  if (::access(file.c_str(), R_OK) != 0 && errno == EACCES) {
    return {{.name = "a job", .found = "?"}};
  }
  try {
    const Json json = parse_json(read_file(file));
    if (const int version = json.at("version").get<int>(); version > history_version) {
      throw Error("it has format {}, and this sgang reads up to {}: upgrade sgang", version,
                  history_version);
    }
    return json.at("submissions").get<History>();
  } catch (const std::exception& error) {
    throw Error("cannot read {}: {}", file.native(), error.what());
  }
}

void write_history(const fs::path& file, History history) {
  for (size_t i = 0; i + entries_with_code < history.size(); ++i) history[i].request.code.clear();
  if (file.filename() != history_name) store::secure_home();
  make_directories(file.parent_path());
  // It has the commands, which only a record's owner may read.
  AtomicFile out(file, 0600);
  out.write(dump_json({{"version", history_version}, {"submissions", history}}, 1) + '\n');
  out.commit(Durability::synced);
}

// The records of the jobs that have started, oldest first, by the identity of their directory.
const std::multimap<fs::path, store::Record>& started_records() {
  static const auto by_directory = [] {
    std::vector<store::Record> records;
    for (const std::string& name : list_directory(store::jobs())) {
      std::ranges::move(store::Record::all(name), std::back_inserter(records));
    }
    std::ranges::sort(records, {}, &store::Record::submitted_ms);
    std::multimap<fs::path, store::Record> found;
    for (const store::Record& record : records) {
      try {
        const store::Ledger ledger = record.status().ledger;
        const std::string path = ledger.real_checkpoint_dir.value_or(ledger.checkpoint_dir);
        const spec::JobSpec staged{.stage = record.path()};
        if (!path.empty() && ledger.launches > 0)
          found.emplace(Folder(staged, path).identity(), record);
      } catch (const Error&) {
        continue;  // One unreadable record must not stop every submission.
      }
    }
    return found;
  }();
  return by_directory;
}

Entry entry_from(const store::Record& record, const Folder& folder, const Contents& contents) {
  const store::Status status = record.status();
  const spec::JobSpec job = record.submission().job;
  const store::Owner owner = record.owner();
  // The times of files say what has been edited since, unless all have been copied anew.
  const bool dated = contents.written_ms <= status.last_change_ms() + clock_error_ms;
  const process::Environment environment =
      plan::job_environment(job, process::current_environment());
  return {.name = job.name,
          .record = record.id(),
          .cluster = owner.cluster,
          .project = owner.project,
          .directory = folder.identity(),
          .started_ms = status.ledger.first_started_ms,
          .request = request_of(job, environment, std::nullopt, folder.path(),
                                dated ? status.last_change_ms() : INT64_MAX),
          .snapshot = job.snapshot,
          .steps_before = status.resumed_from,
          .takes_steps = job.takes_steps(),
          .finished = status.state == store::State::Succeeded};
}

}  // namespace

std::vector<store::Record> up_to_last_writer(std::vector<store::Record> records,
                                             const Contents& contents) {
  size_t count = 0;
  std::tuple<bool, bool, bool, bool, bool> best;
  for (size_t i = 0; i < records.size(); ++i) {
    const store::Status status = records[i].status();
    const bool began_before = status.ledger.first_started_ms <= contents.written_ms;
    const bool ended_after = status.last_change_ms() + clock_error_ms >= contents.written_ms;
    // Files that have been copied have lost their times.
    const bool failed = status.state == store::State::Failed && !ended_after;
    const std::tuple rank(contents.step && (status.saved_step || status.resumed_from),
                          status.ledger.launches > 0, began_before && ended_after, began_before,
                          !failed);
    if (rank < best) continue;
    best = rank;
    count = i + 1;
  }
  records.erase(records.begin() + static_cast<std::ptrdiff_t>(count), records.end());
  return records;
}

History recover_history(const Folder& folder, const Contents& contents, const std::string& except) {
  std::vector<store::Record> records;
  const auto [first, last] = started_records().equal_range(folder.identity());
  for (const auto& [directory, record] : std::ranges::subrange(first, last)) {
    if (record.id() != except) records.push_back(record);
  }
  History history = contents.step ? History{} : read_history(file_for_copies(folder));
  if (!history.empty()) return history;
  for (const store::Record& record : up_to_last_writer(std::move(records), contents)) {
    history.push_back(entry_from(record, folder, contents));
  }
  return history;
}

void remember_for_copies(const Folder& folder, History makers) {
  // A copy has another fingerprint, so `found` would mean nothing there. All these entries wrote
  // something.
  for (Entry& entry : makers) entry.found.clear();
  write_history(file_for_copies(folder), std::move(makers));
}

History load_history(const Folder& folder) {
  return read_history(file_for(folder.path(), folder.identity(), false));
}

void save_history(const Folder& folder, const spec::JobSpec& job, const History& history) {
  write_history(file_for(folder.path(), folder.identity(), job.takes_steps()), history);
}

History makers_of(History history, const Contents& contents) {
  if (contents.fingerprint.empty()) return {};
  // If the only entry resumed from sgang's checkpoints of unknown origin, it counts as their maker.
  while (!history.empty() && history.back().found == contents.fingerprint &&
         (history.size() > 1 || !history.back().takes_steps)) {
    history.pop_back();
  }
  return history;
}

History stored_history(const fs::path& directory) {
  return read_history(file_for(directory, directory, false));
}

std::optional<Entry> last_user_of(const fs::path& directory) {
  // A history that names another directory has been copied or moved here.
  const History history = stored_history(directory);
  if (!history.empty() && history.back().directory == directory) return history.back();
  const auto [first, last] = started_records().equal_range(directory);
  if (first == last) return std::nullopt;
  const store::Record& record = std::prev(last)->second;
  const store::Owner owner = record.owner();
  return Entry{.name = record.name(), .cluster = owner.cluster, .project = owner.project};
}

void forget_history(const fs::path& directory) {
  std::error_code ignored;
  fs::remove(directory / history_name, ignored);
  fs::remove(file_in_home(directory), ignored);
}

void move_history(const fs::path& from, const fs::path& to, const fs::path& old_project,
                  const fs::path& new_project) {
  // One that is in the directory may have moved with it.
  History history = stored_history(to);
  if (history.empty()) history = stored_history(from);
  if (history.empty()) return;
  for (Entry& entry : history) {
    entry.directory = to;
    if (old_project.empty() || !host::lies_in(entry.project, old_project)) continue;
    entry.project = host::rebased(entry.project, old_project, new_project);
  }
  write_history(file_for(to, to, history.back().takes_steps), history);
  if (from != to) fs::remove(file_in_home(from));
}

}  // namespace sgang::provenance
