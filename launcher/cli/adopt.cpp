// `sgang adopt`: a project that has been moved or renamed takes its jobs along.

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/conflicts.h"
#include "launcher/host/tool.h"
#include "launcher/provenance/default_folder.h"
#include "launcher/provenance/history.h"
#include "launcher/queue/observer.h"
#include "launcher/report/listing.h"

namespace sgang::cli {
namespace {

class Move {
 public:
  Move(fs::path from, fs::path to) : from_(std::move(from)), to_(std::move(to)) {}

  // The home may lie inside the old folder, and stays where it is.
  bool takes(const std::string& path) const {
    const fs::path home = store::home();
    return path.starts_with('/') && host::lies_in(path, from_) &&
           !(host::lies_in(path, home) && host::lies_in(home, from_));
  }
  std::string moved(const std::string& path) const {
    return takes(path) ? host::rebased(path, from_, to_).native() : path;
  }

  void apply(const store::Record& record) const {
    store::Owner owner = record.owner();
    owner.project = moved(owner.project);
    owner.submitted_from = moved(owner.submitted_from);

    store::Status status = record.status();
    store::Ledger& ledger = status.ledger;
    if (const std::string real = ledger.real_checkpoint_dir.value_or(ledger.checkpoint_dir);
        !real.empty()) {
      provenance::move_history(fs::weakly_canonical(real), fs::weakly_canonical(moved(real)), from_,
                               to_);
    }
    ledger.checkpoint_dir = moved(ledger.checkpoint_dir);
    if (ledger.real_checkpoint_dir) ledger.real_checkpoint_dir = moved(*ledger.real_checkpoint_dir);
    record.save(status);

    Json submission = parse_json(spec::encode_submission(record.submission()));
    submission["directory"] = owner.project;
    move_paths(submission["job"]);
    record.save(spec::decode_submission(dump_json(submission)));
    // Last, so that the command can be given again if it fails on the way.
    record.save(owner);
  }

 private:
  void move_paths(Json& value) const {
    if (value.is_string()) value = moved(value.get<std::string>());
    if (!value.is_structured()) return;
    for (Json& part : value) move_paths(part);
  }

  fs::path from_;
  fs::path to_;
};

void require_adoptable(const std::vector<store::Record>& records, const Move& move) {
  for (const auto& [record, status] : queue::Observer().observe(records)) {
    if (!store::has_ended(status.state) && status.state != store::State::Suspended) {
      throw InputError("{} has not ended; first wait for it, or `sgang suspend {}`", record.name(),
                       record.id());
    }
    store::Owner owner = record.owner();
    owner.project = move.moved(owner.project);
    if (const auto other = store::Record::latest(record.name(), owner)) {
      throw InputError("this project has a job named {} of its own; first delete {} or {}",
                       record.name(), other->id(), record.id());
    }
  }
}

}  // namespace

int adopt(const std::string& old_folder) {
  const fs::path from = provenance::without_links(fs::absolute(old_folder));
  const fs::path to = fs::current_path();
  if (host::lies_in(to, from)) throw InputError("this folder is {}, or inside it", from.native());
  const auto lock = store::CommandLock::everything();
  const Move move(from, to);
  std::vector<store::Record> records;
  for (const std::string& name : list_directory(store::jobs())) {
    std::ranges::copy_if(store::Record::all(name), std::back_inserter(records),
                         [&](const auto& record) { return move.takes(record.owner().project); });
  }
  require_adoptable(records, move);
  const size_t folders = provenance::move_default_folders(from, to);
  if (records.empty() && folders == 0) {
    throw InputError("no job belongs to {}; `sgang list --json` shows each job's project",
                     from.native());
  }
  for (const store::Record& record : records) move.apply(record);
  fs::remove(report::index_file());
  fmt::print("the jobs of {} now belong to {}\n", from.native(), to.native());
  return 0;
}

}  // namespace sgang::cli
