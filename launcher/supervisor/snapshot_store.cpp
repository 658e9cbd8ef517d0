#include "launcher/supervisor/snapshot_store.h"

#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/text.h"

template <>
struct nlohmann::adl_serializer<sgang::supervisor::Time> {
  using Time = sgang::supervisor::Time;
  static void to_json(sgang::Json& json, Time time) { json = time.time_since_epoch().count(); }
  static void from_json(const sgang::Json& json, Time& time) {
    time = Time(Time::duration(json.get<Time::rep>()));
  }
};

namespace sgang::protocol {
SGANG_JSON_FIELDS(Endpoint, node, address, port)
}

namespace sgang::queue {
SGANG_JSON_FIELDS(Ending, kind, reason, exit_code, doubtful)
SGANG_JSON_FIELDS(Verdict, state, reason, exit_code, action, needs_progress, counts_toward_cap)
}  // namespace sgang::queue

namespace sgang::supervisor {

SGANG_JSON_FIELDS(SlotState, rank, home, failures, errors, last_error, phase, launch, task,
                  endpoint, retiring, member, pid, state, transport, declared, joined, has_state,
                  dismissed, start_at, store_port)
SGANG_JSON_FIELDS(JobState, stage, recovery, ending, mpi, own_address, pmix_generation, formed,
                  left_loop, finished, false_start, wait_for_rank_zero, startup_ms, deadline,
                  signal_at, relaunch_at, false_starts, agents_leaving, fenced_until,
                  counted_member, counted_generation, doubtful_failures, lost_nodes, kept_nodes,
                  give_back, terminated, interrupted, grace_began_ms, wrapup, verdict,
                  slurm_running, stores_sent, halting, loop, script_errors, last_script_error)

namespace {

// The program may be upgraded between one supervisor and the next.
constexpr int snapshot_version = 1;

std::string line_of(const SnapshotChanges& changes, uint64_t edition, Clock::duration lag) {
  Json json{{"version", snapshot_version}, {"edition", edition}, {"lag", lag.count()}};
  if (changes.state) json["state"] = *changes.state;
  if (changes.status) json["status"] = store::encode_status(*changes.status);
  json["slots"] = changes.slots;
  return dump_json(json) + '\n';
}

}  // namespace

SnapshotStore::SnapshotStore(std::array<Fd, 2> files) : files_(std::move(files)) {
  for (const Fd& file : files_) {
    std::vector<std::string> lines = split(read_file(fmt::format("/dev/fd/{}", file.get())), '\n');
    if (!lines.empty()) lines.pop_back();
    if (lines.empty()) continue;
    const Json first = parse_json(lines.front());
    if (first.at("version") != snapshot_version)
      throw Error("another release of sgang has run this job until now");
    if (first.at("edition") < edition_) continue;
    edition_ = first.at("edition");
    snapshot_.emplace();
    for (const std::string& line : lines) {
      const Json json = parse_json(line);
      SnapshotChanges changes{.slots = json.at("slots")};
      if (json.contains("state")) changes.state = json.at("state").get<JobState>();
      if (json.contains("status"))
        changes.status = store::decode<store::Status>(json.at("status").get<std::string>());
      std::move(changes).apply_to(*snapshot_);
      lag_ = Clock::duration(json.at("lag").get<Clock::rep>());
    }
  }
}

void SnapshotStore::store(SnapshotChanges changes, Clock::duration lag) {
  constexpr size_t least_limit = size_t{1} << 20;
  if (changes.empty() && lag - lag_ < 1s) return;
  lag_ = lag;
  const bool anew = size_ >= size_limit_;
  std::string line = anew ? "" : line_of(changes, edition_, lag);
  std::move(changes).apply_to(snapshot_ ? *snapshot_ : snapshot_.emplace());
  if (anew) {
    line = line_of({snapshot_->state, snapshot_->status, snapshot_->slots}, ++edition_, lag);
    size_ = 0;
    size_limit_ = std::max(least_limit, 16 * line.size());
  }
  const int file = files_[edition_ % 2].get();
  if ((anew && (::ftruncate(file, 0) != 0 || ::lseek(file, 0, SEEK_SET) != 0)) ||
      !write_fully(file, line)) {
    throw_errno("cannot keep the supervisor's state in memory");
  }
  size_ += line.size();
}

}  // namespace sgang::supervisor
