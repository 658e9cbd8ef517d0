// A shell, or a command, beside a running rank. It is a step of the job, so it needs no ssh.

#include "base/json.h"
#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/control.h"
#include "launcher/cli/ranks.h"
#include "launcher/cli/run.h"
#include "launcher/plan/inheritance.h"
#include "launcher/queue/batch_job.h"
#include "launcher/queue/observer.h"
#include "launcher/rank/container/namespaces.h"

namespace sgang::cli {
namespace {

std::string name_of(const store::RankStatus& rank) {
  return fmt::format("{}-{}", rank.role, rank.index);
}

const store::RankStatus& running_rank(const store::Record& record, const store::Status& status,
                                      const std::string& wanted) {
  const std::string name = wanted.empty() ? "" : rank_named(record.submission().job, "", wanted);
  if (status.state != store::State::Running) {
    throw InputError("{} is not running: it is {}", record.name(), store::name_of(status.state));
  }
  for (const store::RankStatus& rank : status.ranks) {
    if (rank.state == store::State::Running && rank.pid &&
        (name.empty() || name == name_of(rank))) {
      return rank;
    }
  }
  throw InputError("{} of {} is not running", name.empty() ? "any rank" : name, record.name());
}

// The rank may be in a joining job, or in any part of a heterogeneous one.
slurm::JobInfo slurm_job_on(const std::string& node, const store::Record& record,
                            const store::Status& status) {
  const auto batch = queue::batch_job(record.origin());
  const auto is_ours = [&](uint64_t id) { return std::ranges::count(status.slurm_jobs, id) > 0; };
  for (const slurm::JobInfo& job : slurm::query_own(node)) {
    if (batch && batch->task
            ? job.id == batch->text() ||
                  (job.own_number != batch->number && is_ours(job.own_number))
            : is_ours(job.own_number) ||
                  is_ours(to_number<uint64_t>(split(job.id, '+').front()).value_or(0))) {
      return job;
    }
  }
  throw Error("Slurm has no job of {} running on {}", record.name(), node);
}

}  // namespace

int attach(const std::string& name, const std::string& rank_name,
           const std::vector<std::string>& command, bool json) {
  const store::Record record = record_to_control(name);
  const store::Status status = queue::observe(record);
  const store::RankStatus& rank = running_rank(record, status, rank_name);
  const slurm::JobInfo job = slurm_job_on(rank.node, record, status);
  const std::vector<std::string> parts = split(job.id, '+');

  process::Command srun{
      {"srun", "--jobid=" + (parts.size() > 1 ? parts[0] : std::to_string(job.own_number)),
       "--overlap", "--whole", "--nodes=1", "--ntasks=1", "--nodelist=" + rank.node, "--mpi=none",
       "--job-name=attach", "--chdir=/", "--quiet"},
      plan::outside_any_job(process::current_environment())};
  if (parts.size() > 1) srun.arguments.push_back("--het-group=" + parts[1]);
  if (::isatty(STDIN_FILENO) != 0 && ::isatty(STDOUT_FILENO) != 0) {
    srun.arguments.emplace_back("--pty");
  }
  srun.arguments.insert(srun.arguments.end(),
                        {process::sgang_program(), "beside", std::to_string(*rank.pid)});
  for (const std::string& word : command) srun.arguments.push_back(escape_colon(word));
  if (!json) process::replace_with(srun);
  fmt::print("{}\n", dump_json({{"name", name},
                                {"rank", name_of(rank)},
                                {"node", rank.node},
                                {"pid", rank.pid},
                                {"slurm_job", job.own_number},
                                {"command", srun.arguments}},
                               2));
  return 0;
}

int beside(std::vector<std::string> words) {
  using namespace std::string_literals;
  const auto program = to_number<pid_t>(words.empty() ? "" : words[0]);
  if (!program) throw InputError("`sgang beside` is started by `sgang attach`");
  process::Command command{.environment = rank::join_namespaces(*program)};
  if (const auto terminal = get_env("TERM")) command.environment["TERM"] = *terminal;
  for (size_t i = 1; i < words.size(); ++i) command.arguments.push_back(unescape_colon(words[i]));
  // An image may lack the user's own.
  for (const std::string& shell : {get_env("SHELL").value_or(""), "/bin/bash"s, "/bin/sh"s}) {
    if (command.arguments.empty() && ::access(shell.c_str(), X_OK) == 0)
      command.arguments = {shell};
  }
  if (command.arguments.empty()) throw InputError("the rank's image has no shell; name a command");
  process::replace_with(command);
}

}  // namespace sgang::cli
