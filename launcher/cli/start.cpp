#include <set>

#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/cli/conflicts.h"
#include "launcher/cli/continuing.h"
#include "launcher/cli/follow.h"
#include "launcher/cli/job_files.h"
#include "launcher/cli/progress.h"
#include "launcher/cli/resources.h"
#include "launcher/cli/site_settings.h"
#include "launcher/cli/table.h"
#include "launcher/host/buckets.h"
#include "launcher/provenance/default_folder.h"
#include "launcher/queue/array.h"
#include "launcher/queue/batch_job.h"
#include "launcher/queue/observer.h"
#include "launcher/queue/state/attempt.h"
#include "launcher/queue/state/inference.h"
#include "launcher/rank/command.h"
#include "launcher/slurm/nodes.h"
#include "launcher/supervisor/supervisor.h"

namespace sgang::cli {
namespace {

using store::Record;

// Why a job cannot start beside those that are live, and the key to blame.
struct Conflict {
  std::string key;
  std::string text;
};

std::optional<Conflict> find_conflict(const spec::Submission& submission, const store::Owner& owner,
                                      const DirectoryUsers& users) {
  const spec::JobSpec& job = submission.job;
  const char* const beside = submission.other_command
                                 ? "; to evaluate beside it, write a second job file with its "
                                   "checkpoint.dir and no other key of checkpoint"
                                 : "";
  if (const auto last = Record::latest(job.name, owner); last && queue::is_active(*last)) {
    return Conflict{"name",
                    fmt::format("a job named {0} has not ended; see `sgang get {0}`, or end "
                                "it with `sgang cancel {0}`{1}",
                                job.name, beside)};
  }
  if (const auto text = users.conflict_with(job, submission.resume))
    return Conflict{"checkpoint.dir", *text + beside};
  return std::nullopt;
}

void require_alone(const spec::JobFile& file, const spec::Submission& submission,
                   const store::Owner& owner, const DirectoryUsers& users) {
  if (const auto conflict = find_conflict(submission, owner, users))
    file.where(conflict->key).refuse("{}", conflict->text);
}

// `sgang run` holds no lock while it waits for its allocation, so it checks again.
Record create_in_foreground(spec::Submission& submission, const store::Owner& owner,
                            slurm::JobId id) {
  store::CommandLock lock({submission.job.name});
  lock_checkpoints(lock, {&submission.job, 1});
  if (const auto conflict = find_conflict(submission, owner, DirectoryUsers(owner))) {
    discard_snapshot(submission.job);
    throw InputError("{}", conflict->text);
  }
  freeze_code(submission.job, {});
  return Record::create(submission, {std::nullopt, store::sandbox_id(), true, id.task});
}

// Refuses two jobs of one command line that could not both be live.
class Batch {
 public:
  void add(const spec::JobFile& file, const spec::Submission& submission) {
    const spec::JobSpec& job = submission.job;
    if (!names_.emplace(job.directory, job.name).second) {
      file.where("name").refuse("two files have this name");
    }
    if (has_default_directory(file)) return;
    const auto [other, is_new] = directories_.try_emplace(job.checkpoint.dir, job);
    if (is_new || job.checkpoint.dir.find("${SGANG_JOB_NAME}") != std::string::npos) return;
    if (other->second.directory != job.directory ||
        !can_share_checkpoints(job, other->second, submission.resume)) {
      file.where("checkpoint.dir").refuse("two files have this checkpoint directory");
    }
  }

 private:
  std::set<std::pair<std::string, std::string>> names_;  // with their projects
  std::map<std::string, spec::JobSpec> directories_;
};

std::optional<int> number_in(const char* variable) {
  return to_number<int>(get_env(variable).value_or(""));
}

int await(const std::vector<Record>& records) {
  int exit_code = 0;
  std::vector<queue::Observed> known;  // of the rest, once one has ended without ever starting
  for (size_t i = 0; i < records.size(); ++i) {
    const Record& record = records[i];
    if (records.size() > 1) fmt::print("{}:\n", record.name());
    const bool never_ran = !known.empty() && queue::at_rest(known[i].status) &&
                           known[i].status.ledger.supervisors == 0;
    const store::Status status = never_ran ? known[i].status : follow(record);
    if (!never_ran && status.ledger.supervisors == 0 && record.origin().array_task) {
      known = queue::Observer().observe(records);
    }
    const int code = status.exit_code.value_or(exit_failure);
    if (code != 0) {
      std::vector<std::string> lines = split(status.reason, '\n');
      for (std::string& line : lines) line = log_text(line, STDERR_FILENO);
      log_line(fmt::format("{} {}: {}", record.name(), lower(store::name_of(status.state)),
                           join(lines, "\n")));
    }
    if (exit_code == 0) exit_code = code;
  }
  return exit_code;
}

}  // namespace

spec::Submission prepare(const spec::JobFile& file, const JobArguments& arguments) {
  spec::Submission submission{.job = file.job,
                              .resume = arguments.resume,
                              .fresh = arguments.fresh,
                              .other_command = arguments.other_command};
  if (file.gpus_implied && !slurm::has_gpus()) {
    for (spec::Role& role : submission.job.roles) {
      if (!file.given({"roles", role.name, "gpus"})) role.gpus = {};
    }
  }
  require_resources(file);
  fit_to_site(submission);
  const store::Owner owner = store::Owner::here(file.job.directory);
  choose_checkpoints(file, submission, owner);
  bool first = true;
  for (const spec::Submission& task : queue::tasks_of(submission)) {
    // The check reads the data, which is worth doing again only against a checkpoint.
    const std::string& directory = task.job.checkpoint.dir;
    if (std::exchange(first, false) || fs::exists(directory)) preflight(file, task);
  }
  return submission;
}

store::CommandLock reserve(const std::vector<spec::JobFile>& files,
                           const std::vector<spec::Submission>& submissions) {
  std::vector<std::string> names;
  std::vector<spec::JobSpec> tasks;
  for (const spec::Submission& submission : submissions) {
    names.push_back(submission.job.name);
    for (spec::Submission& task : queue::tasks_of(submission)) tasks.push_back(std::move(task.job));
  }
  store::secure_home();
  store::CommandLock lock(names);
  lock_checkpoints(lock, tasks);
  for (size_t i = 0; i < files.size(); ++i) {
    const store::Owner owner = store::Owner::here(files[i].job.directory);
    const DirectoryUsers users(owner);
    for (const spec::Submission& task : queue::tasks_of(submissions[i])) {
      require_alone(files[i], task, owner, users);
      if (host::has_buckets(task.job)) warn_of_unsent_data(task.job.name, owner, task.job);
    }
  }
  return lock;
}

void take_code_and_checkpoints(const spec::JobFile& file, spec::Submission& submission) {
  freeze_code(submission.job, file.where("code"));
  try {
    claim_checkpoints(file, submission);
  } catch (const Error&) {
    discard_snapshot(submission.job);
    throw;
  }
}

int submit(const JobArguments& arguments, bool wait) {
  return submit_jobs(read_job_files(arguments), arguments, wait);
}

int submit_jobs(const std::vector<spec::JobFile>& files, const JobArguments& arguments, bool wait) {
  std::vector<spec::Submission> submissions;
  Batch together;
  for (const spec::JobFile& file : files) {
    submissions.push_back(prepare(file, arguments));
    together.add(file, submissions.back());
    require_within_limits(file);
  }
  std::optional lock = reserve(files, submissions);
  std::vector<Record> records;
  size_t queued = 0;
  try {
    for (size_t i = 0; i < files.size(); ++i) take_code_and_checkpoints(files[i], submissions[i]);
    for (; queued < submissions.size(); ++queued) {
      carry_secrets(submissions[queued].job);
      const std::vector<Record> made = queue::submit(submissions[queued]);
      fmt::print("submitted {} as Slurm job {}\n", submissions[queued].job.name,
                 made.front().origin().slurm_job.value_or(0));
      records.insert(records.end(), made.begin(), made.end());
    }
  } catch (const Error&) {
    for (; queued < submissions.size(); ++queued) discard_snapshot(submissions[queued].job);
    throw;
  }
  lock.reset();
  return wait ? await(records) : 0;
}

int batch(const std::string& record, const std::string& foreground_job) {
  const auto id = slurm::current_job();
  if (!id) throw InputError("this script is for sbatch");
  if (!record.empty()) {
    return supervisor::keep(id->task ? queue::task_record(record, *id->task) : Record(record));
  }
  const bool foreground = !foreground_job.empty();
  spec::Submission submission =
      spec::decode_submission(read_file(foreground ? foreground_job : "/dev/stdin"));
  submission.job = slurm::as_current_task(submission.job);
  // The output of `sgang render`, handed to sbatch by the user, finds its record again by its id.
  const store::Owner owner = store::Owner::here(submission.job.directory);
  const auto last = Record::latest(submission.job.name, owner);
  if (last && number_in("SLURM_RESTART_COUNT") > 0 && queue::batch_job(last->origin()) == id) {
    return supervisor::keep(*last);
  }
  if (foreground) return keep_in_foreground(create_in_foreground(submission, owner, *id));
  provenance::take_default_folder(submission, owner);
  // The job has waited for its nodes, and most sites need none of this.
  if (const auto failure = queue::failure_of([&] { fit_to_site(submission); }))
    log_line("sgang: warning: cannot read the site's settings: " + *failure);
  freeze_code(submission.job, {});
  return supervisor::keep(
      Record::create(submission, {id->number, store::sandbox_id(), false, id->task}));
}

int engine(const JobArguments& arguments) {
  spec::Submission submission;
  std::optional<spec::JobFile> file;
  if (!arguments.files.empty()) {
    file = read_one_job(arguments);
    require_unsupervised(*file, "sgang engine");
    submission.job = file->job;
  } else if (const auto text = get_env(protocol::variables::job)) {
    submission = spec::decode_submission(*text);
  } else {
    throw InputError("`sgang engine` needs a job file, or srun's --sgang-job");
  }
  if (!submission.job.train)
    throw InputError("the job {} has no train section", submission.job.name);
  submission.resume = arguments.resume;
  submission.fresh = arguments.fresh;

  process::require_installed(process::engine_program(), "the engine");
  const plan::Place place = plan::place_from_pmix(process::current_environment());
  const int servers = submission.job.servers();
  if (place.size <= servers) {
    throw InputError("the job has {}, so it needs at least {} ranks, not {}; use mpirun or srun",
                     counted(servers, "parameter server"), servers + 1, place.size);
  }
  if (file) {
    const store::Owner owner = unsupervised_owner(*file);
    choose_checkpoints(*file, submission, owner);
    require_alone(*file, submission, owner, DirectoryUsers(owner));
  }
  start_unsupervised(file ? &*file : nullptr, submission, place.rank == 0);
  submission.job = slurm::as_current_task(submission.job);
  submission.job.roles.front().max_replicas = servers == 0 ? place.rank + 1 : place.size - servers;
  const process::Command command =
      rank::rank_command(submission, place, host::Scratch(submission.job.name, ::getpid()),
                         process::current_environment());
  process::replace_with(command);
}

}  // namespace sgang::cli
