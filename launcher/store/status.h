#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/enum_names.h"

namespace sgang::store {

inline constexpr int record_version = 1;

enum class State : uint8_t {
  Pending,
  Running,
  Restarting,
  Suspended,
  Succeeded,
  Failed,
  Cancelled
};
SGANG_ENUM_NAMES(State, "Pending", "Running", "Restarting", "Suspended", "Succeeded", "Failed",
                 "Cancelled")
constexpr std::string_view name_of(State state) { return enum_name(state); }
constexpr bool has_ended(State state) { return state >= State::Succeeded; }

struct RankStatus {
  std::string role;
  int index = 0;
  std::string node;
  std::optional<int> pid;  // of the program, not of its agent
  State state = State::Pending;
  std::optional<std::string> transport;  // to the next rank, for the engine
};

struct Event {
  int64_t time_ms = 0;
  std::string text;
};

// A restart of the job, or the replacement of one rank.
struct Setback {
  enum class Kind : uint8_t { restart, replacement, rescue };

  int64_t time_ms = 0;
  uint64_t step = 0;
  Kind kind = Kind::restart;
  std::string cause;
};
SGANG_ENUM_NAMES(Setback::Kind, "restart", "replacement", "rescue")

struct GpuStatus {
  std::string node;
  std::string uuid;
  std::string name;
  std::optional<int> utilization;  // in percent
  uint64_t memory_used = 0;
  uint64_t memory_total = 0;
  int64_t time_ms = 0;
};

// Why the ranks are stopping, or have stopped, in this allocation.
struct Decision {
  int kind = 0;
  std::string reason;
  int exit_code = 0;
};

// What the supervisor must remember from one allocation to the next.
struct Ledger {
  uint64_t supervisors = 0;
  uint64_t launches = 0;
  uint64_t members = 0;
  uint64_t generation = 0;
  int failures = 0;  // those counted against restart.max since the last progress
  uint64_t highest_step = 0;
  std::optional<uint64_t>
      highest_loop;           // of a script's kept loops, each of which counts from step 0
  bool loop_is_kept = false;  // the status's steps are those of such a loop
  int capped_requeues = 0;
  std::optional<uint64_t> step_at_requeue;  // the last one for a time limit or a lost node
  std::string checkpoint_dir;  // resolved once, since variables such as a job id may change
  // That is as the ranks see it, and this as the host does. Empty in a volume of one rank's own.
  std::optional<std::string> real_checkpoint_dir;
  bool takes_steps = false;      // its command has made a run whose checkpoints sgang follows
  bool had_checkpoints = false;  // a command, when it last left an allocation
  bool stranded = false;         // it meant to move to a new batch job, and could not reach Slurm
  std::vector<uint64_t> joiner_arrays;
  std::map<std::string, int64_t> lost_nodes;  // and when, in ms
  int64_t first_started_ms = 0;
  std::optional<Decision> decision;
  double allocated_seconds = 0;
  // Each step is counted the first time that it is taken.
  double useful_seconds = 0;
  uint64_t useful_steps = 0;
};

// What Slurm has said of a job that has no supervisor. It is never stored.
struct SlurmView {
  std::string waits_for;  // Slurm's reason, while the job is in the queue
  std::optional<int64_t> expected_start_ms;
  int64_t ended_ms = 0;
  std::string error;  // why Slurm could not be asked
};

// What a list shows of the job as it was submitted.
struct Shape {
  std::string kind;  // its model, its framework, or "command"
  int ranks = 0;
  int gpus = 0;
};

// The state of a job. The supervisor is its only writer while one runs.
struct Status {
  State state = State::Pending;
  std::string reason;
  std::optional<int> exit_code;
  std::vector<uint64_t> slurm_jobs;
  int restarts = 0;
  int replacements = 0;
  int rescues = 0;  // of the restarts

  uint64_t step = 0;
  std::optional<uint64_t> total_steps;
  std::optional<uint64_t> resumed_from;
  std::optional<uint64_t> saved_step;
  std::optional<double> loss;
  std::optional<double> accuracy;
  std::optional<double> samples_per_second;
  std::optional<double> lr;
  std::optional<double> loss_scale;
  std::optional<uint64_t> skipped_steps;
  std::optional<uint64_t> memory;  // the leading rank's peak, in bytes
  std::optional<uint64_t> gpu_memory;
  std::vector<RankStatus> ranks;
  std::vector<Event> events;
  std::vector<Setback> setbacks;
  std::vector<GpuStatus> gpus;
  std::optional<double> steps_per_second;  // over the last minute or so
  std::optional<int64_t> time_limit_ms;    // when the present allocation ends

  int64_t heartbeat_ms = 0;
  std::string boot_id;  // of the supervisor's machine
  Ledger ledger;
  std::optional<Shape> shape;  // none in records that are older than this field
  SlurmView slurm;

  void note(int64_t time_ms, const std::string& text);
  void count_restart(int64_t time_ms, const std::string& cause,
                     Setback::Kind kind = Setback::Kind::restart);
  // For a job that has ended, when it did.
  int64_t last_change_ms() const;
  // Sets the job's state and that of every rank that has not ended.
  void settle(State final_state, const std::string& why, std::optional<int> code);
};

// What a list shows of a status. A stored status begins with it, so that a list need not decode the
// rest, which takes ten times as long.
struct Overview {
  State state = State::Pending;
  std::string reason;  // its first line
  // 0 for none.
  uint64_t slurm_job = 0;
  int64_t started_ms = 0;
  int64_t ended_ms = 0;
  uint64_t total_steps = 0;

  uint64_t step = 0;
  int restarts = 0;
  std::optional<Shape> shape;
};
Overview overview_of(const Status& status);

// How the job was handed to Slurm. Its writer is whoever did that.
struct Origin {
  std::optional<uint64_t> slurm_job;  // the batch job; none for `sgang run`
  std::string sandbox;                // the id of the sandbox, if it was in one
  bool foreground = false;
  std::optional<uint32_t> array_task;  // where the batch job is an array
};

// What the user has asked of a job since submitting it.
struct Request {
  bool cancel = false;
  bool suspend = false;
  int replicas = 0;  // 0 for as many as the job file allows
  std::string partition;

  bool operator==(const Request&) const = default;
};

// Where a joining job finds the supervisor. The one stored thing that holds the job's secret.
struct Contact {
  std::string address;
  int port = 0;
  std::string secret;
};

// Where the job's TensorBoard is, or why there is none. Its path is a secret, kept only while it
// runs.
struct Board {
  std::string node;
  int port = 0;
  std::string path;
  std::string logdir;
  std::string error;
};

// How Slurm said that the job ended, where its supervisor could not. Kept, since Slurm forgets.
struct SlurmEnd {
  int64_t heartbeat_ms = 0;  // of the status that it corrects
  std::string state;
  int64_t end_ms = 0;
  std::optional<uint64_t> slurm_job;
};

// The course of the training. It is thinned as it grows, so its size is bounded.
struct History {
  struct Point {
    int64_t time_ms = 0;
    uint64_t step = 0;
    // Means since the point before. None where that is not a number.
    std::optional<double> loss;
    std::optional<double> samples_per_second;
  };
  int64_t interval_ms = 200;
  std::vector<Point> points;
  std::vector<uint64_t> checkpoints;
};

// JSON with the format's version, for each of the above that has a file of its own.
template <typename T>
std::string encode(const T& value);
template <typename T>
T decode(std::string_view text);

std::string encode_status(const Status& status);
// From the start of such a text. Nothing if it is damaged, or in another format.
std::optional<Overview> decode_overview(std::string_view text);

// With a digest. Decoding throws Error for a text that is partly one request and partly another.
std::string encode_request(const Request& request);
Request decode_request(std::string_view text);

}  // namespace sgang::store
