#include "launcher/slurm/client.h"

#include <algorithm>
#include <csignal>

#include "base/text.h"
#include "launcher/job/array.h"
#include "launcher/job/word_list.h"
#include "launcher/process/signals.h"

namespace sgang::slurm {
namespace {

// The cluster that all commands are sent to, or empty for this host's own. Left to themselves they
// would disagree: only sbatch reads SBATCH_CLUSTERS, sacct reads neither variable, and with a list
// sbatch picks one cluster where scancel acts on all.
std::string chosen_cluster() {
  const char* const variable = get_env("SLURM_CLUSTERS") ? "SLURM_CLUSTERS" : "SBATCH_CLUSTERS";
  std::string name = get_env(variable).value_or("");
  if (name.empty()) return "";
  // A job's id means something only on its own cluster. salloc's shell may be on another.
  if (current_job())
    return get_env("SLURMD_NODENAME") ? "" : get_env("SLURM_CLUSTER_NAME").value_or("");
  if (name.find(',') != std::string::npos || lower(name) == "all") {
    throw Refusal("{}={} names several clusters, and sgang works on one at a time; name one",
                  variable, name);
  }
  return name;
}

void send_to_chosen_cluster(process::Command& command) {
  command.environment.erase("SLURM_CLUSTERS");
  command.environment.erase("SBATCH_CLUSTERS");
  const std::string cluster = chosen_cluster();
  if (!cluster.empty())
    command.arguments.insert(command.arguments.begin() + 1, "--clusters=" + cluster);
}

process::Captured call(process::Command command) {
  // It is asked only about itself.
  if (command.arguments.at(0) != "srun") send_to_chosen_cluster(command);
  // Users' defaults for these tools would filter or reshape what is read here.
  std::erase_if(command.environment, [](const auto& entry) {
    return entry.first.starts_with("SQUEUE_") || entry.first.starts_with("SCANCEL_") ||
           entry.first.starts_with("SINFO_") || entry.first.starts_with("SACCT_") ||
           entry.first == "SBATCH_WAIT" || entry.first == "SBATCH_ARRAY_INX";
  });
  // Slurm ends a job by signalling all of its processes, just when the supervisor asks it why.
  if (process::Signals::holds(SIGTERM)) command.ignored_signal = SIGTERM;
  require_command(command.arguments.at(0));
  return process::capture(std::move(command));
}

[[noreturn]] void refuse(const std::string& program, const process::Captured& result) {
  const std::string_view said = trim(result.err.empty() ? result.out : result.err);
  throw Refusal("{}", said.empty() ? program + " " + result.exit.text() : std::string(said));
}

process::Captured call_for_times(std::vector<std::string> arguments) {
  process::Command command{std::move(arguments)};
  command.environment["SLURM_TIME_FORMAT"] = "%s";
  return call(std::move(command));
}

std::optional<int64_t> time_in(const std::string& field) {
  const auto seconds = to_number<uint32_t>(field);
  return seconds ? std::optional(int64_t{*seconds} * 1000) : std::nullopt;
}

std::vector<JobInfo> squeue(std::vector<std::string> arguments) {
  arguments.insert(
      arguments.begin(),
      {"squeue", "--noheader", "--sort=i",
       "--Format=State:0|,RestartCnt:0|,PreemptTime:0|,TimeLeft:0|,TimeLimit:0|,"
       "Reason:0|,BatchHost:0|,JobArrayID:0|,JobID:0|,StartTime:0|,EndTime:0|,Command:0"});
  const process::Captured result = call_for_times(std::move(arguments));
  if (!result.exit.ok() && result.err.find("Invalid job id") == std::string::npos) {
    refuse("squeue", result);
  }
  std::vector<JobInfo> jobs;
  for (const std::string& line : split(result.out, '\n')) {
    const std::vector<std::string> fields = split(line, '|');
    constexpr std::ptrdiff_t command = 11;
    if (std::ssize(fields) <= command) continue;
    jobs.push_back({.id = fields[7],
                    .own_number = to_number<uint64_t>(fields[8]).value_or(0),
                    .state = fields[0],
                    .reason = fields[5],
                    .batch_host = fields[6],
                    .command = join({fields.begin() + command, fields.end()}, "|"),
                    .restarts = to_number<int>(fields[1]).value_or(0),
                    .time_left = spec::parse_duration(fields[3]),
                    .time_limit = spec::parse_duration(fields[4]),
                    .start_ms = time_in(fields[9]),
                    .end_ms = time_in(fields[10]),
                    .preempted_ms = time_in(fields[2])});
  }
  return jobs;
}

// Why srun cannot load a plugin that it lists, or empty. It loads it before it looks for the job,
// and no job has this id.
std::string error_in_loading(const std::string& mpi) {
  process::Command srun{{"srun", "--mpi=" + mpi, "--jobid=67108863", "true"}};
  // An enclosing job's options might end it sooner.
  std::erase_if(srun.environment, [](const auto& entry) {
    return spec::is_one_of("SLURM* _SLURM* SRUN*", entry.first) &&
           !spec::is_one_of("SLURM_CONF* SLURM_JWT", entry.first);
  });
  const std::string said = call(std::move(srun)).err;
  return lower(said).find("invalid mpi type") == std::string::npos ? "" : split(said, '\n').front();
}

}  // namespace

std::string JobId::text() const {
  return task ? fmt::format("{}_{}", number, *task) : std::to_string(number);
}

void require_command(const std::string& name) {
  if (!process::find_program(name)) {
    throw Refusal("{} is not on PATH: run this on a Slurm cluster, or inside `sgang sandbox`",
                  name);
  }
}

void allocate_on_chosen_cluster(process::Command& command) {
  if (!current_job()) send_to_chosen_cluster(command);
}

std::string run(process::Command command) {
  const std::string program = command.arguments.at(0);
  process::Captured result = call(std::move(command));
  if (!result.exit.ok()) refuse(program, result);
  if (!trim(result.err).empty()) log_line(trim(result.err));
  return std::move(result.out);
}

uint64_t submit(const Batch& batch) {
  // The script has these options too, but SBATCH_* variables would override them there.
  std::vector<std::string> arguments{"sbatch", "--parsable"};
  arguments.insert(arguments.end(), batch.options.begin(), batch.options.end());
  arguments.push_back(batch.script);
  arguments.insert(arguments.end(), batch.arguments.begin(), batch.arguments.end());
  const std::string out = run({std::move(arguments), batch.environment});
  // A site's wrapper may print more above, and a cluster's name may follow.
  const auto id = to_number<uint64_t>(split(split(trim(out), '\n').back(), ';').front());
  if (!id) throw Refusal("sbatch gave no job id: {}", trim(out));
  return *id;
}

std::string test_submission(std::vector<std::string> options, process::Environment environment) {
  options.insert(options.begin(), {"sbatch", "--test-only"});
  options.emplace_back("--wrap=true");
  const process::Captured result = call({std::move(options), std::move(environment)});
  if (!result.exit.ok()) refuse("sbatch", result);
  constexpr std::string_view mark = " in partition ";
  const size_t at = result.err.rfind(mark);
  return at == std::string::npos ? "" : split(result.err.substr(at + mark.size()), '\n').front();
}

void cancel(JobId job) { run({{"scancel", "--quiet", job.text()}}); }

void control(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), "scontrol");
  run({std::move(arguments)});
}

// squeue shows a transient flag, such as SIGNALING, in place of the state.
bool JobInfo::running() const {
  return state == "RUNNING" || state == "SIGNALING" || state == "RESIZING";
}

bool JobInfo::ended() const {
  const auto ends = {"BOOT_FAIL", "CANCELLED", "COMPLETED",     "DEADLINE", "FAILED",
                     "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "TIMEOUT"};
  return std::ranges::count(ends, state) > 0;
}

// As JobHeldUser, or "job requeued in held state".
bool JobInfo::held() const { return !ended() && reason.find("eld") != std::string::npos; }

std::optional<JobInfo> query(JobId job) {
  // A heterogeneous job has a line for each component, and only the first has the script.
  const std::vector<JobInfo> jobs = squeue({"--states=all", "--jobs=" + job.text()});
  return jobs.empty() ? std::nullopt : std::optional(jobs.front());
}

std::vector<JobInfo> query_own(const std::string& node) {
  if (node.empty()) return squeue({"--me", "--all", "--array", "--states=all"});
  return squeue({"--me", "--all", "--states=running", "--nodelist=" + node});
}

std::vector<PastJob> query_past(const std::vector<std::string>& ids) {
  if (ids.empty() || !process::find_program("sacct")) return {};
  // More would not fit in one argument.
  constexpr std::ptrdiff_t most = 5000;
  const std::string list = join({ids.end() - std::min(most, std::ssize(ids)), ids.end()}, ",");
  const process::Captured result =
      call_for_times({"sacct", "--noheader", "--parsable2", "--allocations", "--duplicates",
                      "--jobs=" + list, "--format=JobID,State,Submit,End,JobName"});
  std::vector<PastJob> jobs;
  for (const std::string& line : split(result.out, '\n')) {
    const std::vector<std::string> fields = split(line, '|');
    if (fields.size() != 5) continue;
    // The state may read "CANCELLED by 1000".
    const std::string state = split(fields[1], ' ').front();
    if (!JobInfo{.state = state}.ended()) continue;
    jobs.push_back({fields[0].ends_with("+0") ? split(fields[0], '+').front() : fields[0],
                    fields[4], state, time_in(fields[2]).value_or(0),
                    time_in(fields[3]).value_or(0)});
  }
  return jobs;
}

int count_waiting(const std::vector<uint64_t>& arrays) {
  const std::string out =
      run({{"squeue", "--noheader", "--me", "--array", "--states=PD,CF", "--format=%F"}});
  return static_cast<int>(std::ranges::count_if(split(out, '\n'), [&](const std::string& line) {
    return std::ranges::count(arrays, to_number<uint64_t>(trim(line))) > 0;
  }));
}

std::string describe_partitions() {
  return run({{"scontrol", "--all", "--oneliner", "show", "partition"}});
}

std::optional<JobId> current_job() {
  const auto number = [](const char* name) {
    return to_number<uint64_t>(get_env(name).value_or(""));
  };
  const auto own = number("SLURM_JOB_ID");
  const auto array = number("SLURM_ARRAY_JOB_ID");
  const auto task = number("SLURM_ARRAY_TASK_ID");
  if (!own) return std::nullopt;
  return array && task ? JobId{*array, static_cast<uint32_t>(*task)} : JobId{*own};
}

spec::JobSpec as_current_task(spec::JobSpec job) {
  const auto id = current_job();
  return id && id->task ? spec::array_task(std::move(job), *id->task) : job;
}

bool lists_mpi(std::string_view plugin) {
  static const process::Captured list = call({{"srun", "--mpi=list"}});
  return (list.out + list.err).find(plugin) != std::string::npos;
}

const std::string& pmix_error() {
  static const std::string error = lists_mpi("pmix") ? error_in_loading("pmix") : "";
  return error;
}

bool has_mpi(std::string_view plugin) {
  return lists_mpi(plugin) && (plugin != "pmix" || pmix_error().empty());
}

std::vector<std::string> srun_options_with_values() {
  std::vector<std::string> names;
  for (const std::string& line : split(call({{"srun", "--help"}}).out, '\n')) {
    const std::string_view text = trim(line);
    const size_t end = text.find_first_of("=[ ");
    if (text.starts_with("--") && end != std::string::npos && text[end] == '=') {
      names.emplace_back(text.substr(2, end - 2));
    }
  }
  return names;
}

}  // namespace sgang::slurm
