#include "launcher/store/status.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "base/error.h"
#include "base/json.h"
#include "launcher/store/environment.h"
#include "launcher/store/owner.h"

namespace sgang::store {
namespace {

// Older events remain in the log.
constexpr size_t most_events = 200;

}  // namespace

SGANG_JSON_FIELDS(RankStatus, role, index, node, pid, state, transport)
SGANG_JSON_FIELDS(Event, time_ms, text)
namespace setback_fields {
SGANG_JSON_FIELDS(Setback, time_ms, step, cause)
}
// The format has a flag for each kind but the first.
static void to_json(Json& json, const Setback& setback) {
  setback_fields::to_json(json, setback);
  json["replacement"] = setback.kind == Setback::Kind::replacement;
  json["rescue"] = setback.kind == Setback::Kind::rescue;
}
static void from_json(const Json& json, Setback& setback) {
  setback_fields::from_json(json, setback);
  if (json.value("replacement", false)) setback.kind = Setback::Kind::replacement;
  if (json.value("rescue", false)) setback.kind = Setback::Kind::rescue;
}
SGANG_JSON_FIELDS(GpuStatus, node, uuid, name, utilization, memory_used, memory_total, time_ms)
SGANG_JSON_FIELDS(Decision, kind, reason, exit_code)
namespace ledger_fields {
SGANG_JSON_FIELDS(Ledger, supervisors, launches, members, generation, highest_step, capped_requeues,
                  step_at_requeue, checkpoint_dir, takes_steps, had_checkpoints, stranded,
                  joiner_arrays, lost_nodes, first_started_ms, decision, allocated_seconds,
                  useful_seconds, useful_steps, real_checkpoint_dir, highest_loop, loop_is_kept)
}
// The format has another name for `failures`.
static void to_json(Json& json, const Ledger& ledger) {
  ledger_fields::to_json(json, ledger);
  json["strikes"] = ledger.failures;
}
static void from_json(const Json& json, Ledger& ledger) {
  ledger_fields::from_json(json, ledger);
  ledger.failures = json.value("strikes", 0);
}
SGANG_JSON_FIELDS(Shape, kind, ranks, gpus)
SGANG_JSON_FIELDS(Overview, state, reason, slurm_job, started_ms, ended_ms, total_steps, step,
                  restarts, shape)
SGANG_JSON_FIELDS(Status, state, reason, exit_code, slurm_jobs, restarts, replacements, step,
                  total_steps, resumed_from, saved_step, loss, accuracy, samples_per_second, lr,
                  loss_scale, skipped_steps, memory, gpu_memory, ranks, events, heartbeat_ms,
                  boot_id, ledger, setbacks, gpus, steps_per_second, time_limit_ms, shape, rescues)
SGANG_JSON_FIELDS(Origin, slurm_job, sandbox, foreground, array_task)
SGANG_JSON_FIELDS(Owner, cluster, project, submitted_from)
SGANG_JSON_FIELDS(EnvironmentDigests, variables)
SGANG_JSON_FIELDS(Request, cancel, suspend, replicas, partition)
SGANG_JSON_FIELDS(Contact, address, port, secret)
SGANG_JSON_FIELDS(Board, node, port, path, logdir, error)
SGANG_JSON_FIELDS(SlurmEnd, heartbeat_ms, state, end_ms, slurm_job)
SGANG_JSON_FIELDS(History::Point, time_ms, step, loss, samples_per_second)
SGANG_JSON_FIELDS(History, interval_ms, points, checkpoints)

void Status::note(int64_t time_ms, const std::string& text) {
  if (events.size() == most_events) events.erase(events.begin());
  events.push_back({time_ms, text});
}

void Status::count_restart(int64_t time_ms, const std::string& cause, Setback::Kind kind) {
  ++(kind == Setback::Kind::replacement ? replacements : restarts);
  if (kind == Setback::Kind::rescue) ++rescues;
  if (setbacks.size() == most_events) setbacks.erase(setbacks.begin());
  setbacks.push_back({time_ms, step, kind, cause});
}

int64_t Status::last_change_ms() const {
  return std::max({heartbeat_ms, events.empty() ? 0 : events.back().time_ms, slurm.ended_ms});
}

void Status::settle(State final_state, const std::string& why, std::optional<int> code) {
  state = final_state;
  reason = why;
  exit_code = code;
  for (RankStatus& rank : ranks) {
    // A rank that was stopped because another failed did not fail itself.
    if (!has_ended(rank.state)) rank.state = state == State::Failed ? State::Cancelled : state;
  }
}

template <typename T>
std::string encode(const T& value) {
  Json json{{"version", record_version}};
  json.update(Json(value));
  return dump_json(json) + '\n';
}

template <typename T>
T decode(std::string_view text) {
  try {
    const Json json = parse_json(text);
    if (const int version = json.at("version").get<int>(); version > record_version) {
      throw Error("it has format {}, and this sgang reads up to {}: upgrade sgang", version,
                  record_version);
    }
    return json.get<T>();
  } catch (const Json::exception& error) {
    throw Error("{}", error.what());
  }
}

Overview overview_of(const Status& status) {
  return {.state = status.state,
          .reason = status.reason.substr(0, status.reason.find('\n')),
          .slurm_job = status.slurm_jobs.empty() ? 0 : status.slurm_jobs.back(),
          .started_ms = status.ledger.first_started_ms,
          .ended_ms = has_ended(status.state) ? status.last_change_ms() : 0,
          .total_steps = status.total_steps.value_or(0),
          .step = status.step,
          .restarts = status.restarts,
          .shape = status.shape};
}

std::string encode_status(const Status& status) {
  Json json{{"version", record_version}, {"overview", overview_of(status)}};
  json.update(Json(status));
  return dump_json(json) + '\n';
}

std::optional<Overview> decode_overview(std::string_view text) {
  static const std::string start = fmt::format(R"({{"version":{},"overview":)", record_version);
  if (!text.starts_with(start)) return std::nullopt;
  try {
    // From a stream the library reads one value, and stops.
    std::istringstream rest(std::string(text.substr(start.size())));
    Json json;
    rest >> json;
    return json.get<Overview>();
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

// A request is written in place, so a reader may get parts of two. The digest comes first, where it
// has the same place in both.
static std::string request_digest(Json fields) {
  fields.erase("version");
  fields.erase("digest");
  const std::string text = dump_json(fields);
  return fmt::format("{:016x}", XXH3_64bits(text.data(), text.size()));
}

std::string encode_request(const Request& request) {
  Json json{{"version", record_version}, {"digest", request_digest(request)}};
  json.update(Json(request));
  return dump_json(json);
}

Request decode_request(std::string_view text) {
  auto request = decode<Request>(text);
  const Json json = parse_json(text);
  if (json.contains("digest") && json.at("digest") != request_digest(json)) {
    throw Error("it is being written");
  }
  return request;
}

template std::string encode(const Origin&);
template std::string encode(const Contact&);
template std::string encode(const SlurmEnd&);
template std::string encode(const History&);
template std::string encode(const Board&);
template std::string encode(const Owner&);
template std::string encode(const EnvironmentDigests&);
template Owner decode(std::string_view);
template EnvironmentDigests decode(std::string_view);
template Board decode(std::string_view);
template SlurmEnd decode(std::string_view);
template History decode(std::string_view);
template Status decode(std::string_view);
template Origin decode(std::string_view);
template Contact decode(std::string_view);

}  // namespace sgang::store
