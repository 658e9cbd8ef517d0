#include <set>

#include "base/text.h"
#include "engine/checkpoint/directory.h"
#include "launcher/cli/follow.h"
#include "launcher/cli/job_files.h"
#include "launcher/cli/rivals.h"
#include "launcher/plan/plan.h"
#include "launcher/rank/program.h"
#include "launcher/store/queue.h"
#include "launcher/supervisor/supervisor.h"

namespace sgang::cli {
namespace {

using store::Record;

void require_alone(const spec::JobFile& file) {
  const spec::JobSpec& job = file.job;
  if (const auto last = Record::latest(job.name); last && is_active(*last)) {
    file.where("name").refuse(
        "a job named {0} has not ended; see `sgang get {0}`, or end it with `sgang cancel {0}`",
        job.name);
  }
  if (const auto rival = checkpoint_rival(job)) file.where("checkpoint.dir").refuse("{}", *rival);
}

std::vector<spec::Submission> prepare(const JobArguments& arguments) {
  std::vector<spec::Submission> submissions;
  std::set<std::string> taken;
  for (const spec::JobFile& file : read_job_files(arguments)) {
    if (!taken.insert(file.job.name).second) file.where("name").refuse("two files have this name");
    if (file.job.train && !taken.insert(file.job.checkpoint.dir).second) {
      file.where("checkpoint.dir").refuse("two files have this checkpoint directory");
    }
    submissions.push_back({.job = file.job, .resume = arguments.resume, .fresh = arguments.fresh});
    preflight(file, submissions.back());
    require_alone(file);
  }
  return submissions;
}

std::optional<int> number_in(const char* variable) {
  return to_number<int>(get_env(variable).value_or(""));
}

}  // namespace

int submit(const JobArguments& arguments, bool wait) {
  std::vector<Record> records;
  for (spec::Submission& submission : prepare(arguments)) {
    const Record& record =
        records.emplace_back(Record::create(submission, {.sandbox = store::sandbox_id()}));
    try {
      fmt::print("submitted {} as Slurm job {}\n", record.name(), store::enqueue(record));
    } catch (const slurm::Refusal&) {
      record.remove();
      throw;
    }
  }
  int exit_code = 0;
  for (const Record& record : wait ? records : std::vector<Record>{}) {
    const store::Status status = follow(record);
    const int code = status.exit_code.value_or(exit_failure);
    if (code != 0) {
      log_line(fmt::format("{} {}: {}", record.name(), lower(store::name_of(status.state)),
                           status.reason));
    }
    if (exit_code == 0) exit_code = code;
  }
  return exit_code;
}

int run(const JobArguments& arguments) {
  spec::Submission submission = prepare(arguments).front();
  if (slurm::current_job()) {
    plan::require_room(submission.job, {.tasks = number_in("SLURM_NTASKS"),
                                        .nodes = number_in("SLURM_JOB_NUM_NODES")});
    return supervisor::keep(
        Record::create(submission, {.sandbox = store::sandbox_id(), .foreground = true}));
  }
  // The record is made inside the allocation, so a refusal or a Ctrl-C while waiting leaves none.
  slurm::require_command("salloc");
  process::Command salloc{plan::as_arguments(plan::salloc_options(submission.job))};
  salloc.arguments.insert(salloc.arguments.begin(), {"salloc", "--kill-command=TERM"});
  constexpr int job_fd = 9;
  const Fd job = process::memory_file(spec::encode_submission(submission));
  salloc.descriptors[job_fd] = job.get();
  salloc.arguments.insert(
      salloc.arguments.end(),
      {process::sgang_program(), "batch", "--foreground", fmt::format("/dev/fd/{}", job_fd)});
  process::replace_with(salloc);
}

int batch(const std::string& record, const std::string& foreground_job) {
  if (!record.empty()) return supervisor::keep(Record(record));
  const bool foreground = !foreground_job.empty();
  const auto id = slurm::current_job();
  if (!id) throw InputError("this script is for sbatch");
  spec::Submission submission =
      spec::decode_submission(read_file(foreground ? foreground_job : "/dev/stdin"));
  // The output of `sgang render`, handed to sbatch by the user, finds its record again by its id.
  const auto last = Record::latest(submission.job.name);
  if (last && number_in("SLURM_RESTART_COUNT") > 0 && last->origin().slurm_job == id) {
    return supervisor::keep(*last);
  }
  return supervisor::keep(Record::create(
      submission, {foreground ? std::nullopt : id, store::sandbox_id(), foreground}));
}

int engine(const JobArguments& arguments) {
  spec::Submission submission;
  if (!arguments.files.empty()) {
    const spec::JobFile file = read_job_files(arguments).front();
    require_alone(file);
    submission.job = file.job;
  } else if (const auto text = get_env(plugin_job_variable)) {
    submission = spec::decode_submission(*text);
  } else {
    throw InputError("`sgang engine` needs a job file, or srun's --sgang-job");
  }
  if (!submission.job.train)
    throw InputError("the job {} has no train section", submission.job.name);
  submission.resume = arguments.resume;

  plan::Place place = plan::Place::from_slurm(process::current_environment());
  const auto pmix_rank = number_in("PMIX_RANK");
  if (!pmix_rank && place.size > 1) {
    throw InputError("the ranks cannot find each other without PMIx; pass --mpi=pmix to srun");
  }
  // Whoever started the ranks has decided how many there are.
  place.rank = pmix_rank.value_or(0);
  submission.job.roles.front().max_replicas = place.rank + 1;
  const process::Command command = rank::rank_command(submission, place);
  if (arguments.fresh && place.rank == 0) {
    checkpoint::Directory(command.environment.at("SGANG_CHECKPOINT_DIR")).move_aside();
  }
  process::replace_with(command);
}

}  // namespace sgang::cli
