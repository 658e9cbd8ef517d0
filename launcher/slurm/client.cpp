#include "launcher/slurm/client.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::slurm {
namespace {

process::Captured call(process::Command command) {
  // Users' defaults for these tools would filter or reshape what is read here.
  std::erase_if(command.environment, [](const auto& entry) {
    return entry.first.starts_with("SQUEUE_") || entry.first.starts_with("SCANCEL_") ||
           entry.first == "SBATCH_WAIT" || entry.first == "SBATCH_ARRAY_INX";
  });
  require_command(command.arguments.at(0));
  return process::capture(std::move(command));
}

[[noreturn]] void refuse(const std::string& program, const process::Captured& result) {
  const std::string_view said = trim(result.err.empty() ? result.out : result.err);
  throw Refusal("{}", said.empty() ? program + " " + result.exit.text() : std::string(said));
}

}  // namespace

void require_command(const std::string& name) {
  if (!process::find_program(name, get_env("PATH").value_or(""))) {
    throw Refusal("{} is not on PATH: run this on a Slurm cluster, or inside `sgang sandbox`",
                  name);
  }
}

std::string run(process::Command command) {
  const std::string program = command.arguments.at(0);
  process::Captured result = call(std::move(command));
  if (!result.exit.ok()) refuse(program, result);
  if (!trim(result.err).empty()) log_line(trim(result.err));
  return std::move(result.out);
}

JobId submit(const std::vector<std::string>& options, const fs::path& script,
             const std::vector<std::string>& script_arguments, process::Environment environment) {
  // The script has these options too, but SBATCH_* variables would override them there.
  std::vector<std::string> arguments{"sbatch", "--parsable"};
  arguments.insert(arguments.end(), options.begin(), options.end());
  arguments.push_back(script);
  arguments.insert(arguments.end(), script_arguments.begin(), script_arguments.end());
  const std::string out = run({std::move(arguments), std::move(environment)});
  // A site's wrapper may print more above, and a cluster's name may follow.
  const auto id = to_number<JobId>(split(split(trim(out), '\n').back(), ';').front());
  if (!id) throw Refusal("sbatch gave no job id: {}", trim(out));
  return *id;
}

void cancel(JobId job) { run({{"scancel", "--quiet", std::to_string(job)}}); }

void control(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), "scontrol");
  run({std::move(arguments)});
}

bool JobInfo::ended() const {
  const auto ends = {"BOOT_FAIL", "CANCELLED", "COMPLETED",     "DEADLINE", "FAILED",
                     "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "TIMEOUT"};
  return std::ranges::count(ends, state) > 0;
}

std::optional<JobInfo> query(JobId job) {
  const std::string format =
      "--Format=State:0|,RestartCnt:0|,PreemptTime:0|,TimeLeft:0|,TimeLimit:0|,Reason:0|,"
      "BatchHost:0|,Command:0";
  const process::Captured result =
      call({{"squeue", "--noheader", "--states=all", fmt::format("--jobs={}", job), format}});
  if (!result.exit.ok() && result.err.find("Invalid job id") == std::string::npos) {
    refuse("squeue", result);
  }
  std::vector<std::string> fields = split(trim(result.out), '|');
  constexpr std::ptrdiff_t command = 7;
  if (std::ssize(fields) <= command) return std::nullopt;
  return JobInfo{.state = fields[0],
                 .reason = fields[5],
                 .batch_host = fields[6],
                 .command = join({fields.begin() + command, fields.end()}, "|"),
                 .restarts = to_number<int>(fields[1]).value_or(0),
                 .preempted = fields[2] != "N/A" && fields[2] != "None" && !fields[2].empty(),
                 .time_left = spec::parse_duration(fields[3]),
                 .time_limit = spec::parse_duration(fields[4])};
}

int count_waiting(const std::vector<JobId>& arrays) {
  const std::string out =
      run({{"squeue", "--noheader", "--me", "--array", "--states=PD,CF", "--format=%F"}});
  return static_cast<int>(std::ranges::count_if(split(out, '\n'), [&](const std::string& line) {
    return std::ranges::count(arrays, to_number<JobId>(trim(line))) > 0;
  }));
}

std::optional<JobId> current_job() {
  return to_number<JobId>(get_env("SLURM_JOB_ID").value_or(""));
}

bool has_pmix() {
  const process::Captured result = call({{"srun", "--mpi=list"}});
  return (result.out + result.err).find("pmix") != std::string::npos;
}

}  // namespace sgang::slurm
