#include "launcher/cli/continuing.h"

#include "base/outage.h"
#include "base/text.h"
#include "launcher/job/expand.h"
#include "launcher/jobfile/canonical.h"
#include "launcher/jobfile/shell_expansion.h"
#include "launcher/plan/task.h"
#include "launcher/provenance/continuation.h"
#include "launcher/provenance/default_folder.h"
#include "launcher/queue/array.h"

namespace sgang::cli {
namespace {

template <typename Action>
void at_checkpoint_key(const spec::JobFile& file, const Action& action) {
  try {
    action();
  } catch (const InputError& error) {
    file.where("checkpoint.dir").refuse("{}", error.what());
  }
}

// Nothing where the directory is a bucket, or known only on the nodes.
std::optional<fs::path> directory_here(const spec::JobSpec& job) {
  const auto directory = provenance::checkpoint_directory(job);
  return directory && !directory->native().starts_with("/buckets/") ? directory : std::nullopt;
}

provenance::Request request_here(const spec::JobSpec& job, const fs::path& directory) {
  const process::Environment environment = process::current_environment();
  return provenance::request_of(job, plan::job_environment(job, environment),
                                store::EnvironmentDigests::of(environment), directory);
}

// As a step runs it, here.
spec::JobSpec with_command(spec::JobSpec job, const std::vector<std::string>& command) {
  job.command = {.arguments = spec::literal_words(command)};
  job.args.clear();
  for (spec::Role& role : job.roles) {
    role.command = {};
    role.args.clear();
  }
  const std::string here = provenance::without_links(fs::current_path());
  if (job.workdir.empty() && here != provenance::without_links(job.directory))
    job.workdir = spec::escape_variables(here);
  return job;
}

}  // namespace

bool has_default_directory(const spec::JobFile& file) {
  const yaml::Node* const section = file.root.find("checkpoint");
  const yaml::Node* const directory = section != nullptr ? section->find("dir") : nullptr;
  return directory == nullptr || directory->text.empty();
}

void choose_checkpoints(const spec::JobFile& file, spec::Submission& submission,
                        const store::Owner& owner) {
  if (!has_default_directory(file)) return;
  at_checkpoint_key(file, [&] { provenance::choose_default_folder(submission, owner); });
}

void claim_checkpoints(const spec::JobFile& file, spec::Submission& submission) {
  const store::Owner owner = store::Owner::here(submission.job.directory);
  // Again, since a job that is submitted with this one may have taken the folder of their name.
  choose_checkpoints(file, submission, owner);
  at_checkpoint_key(file, [&] {
    // An array's tasks share one where they can, so that their code is read once.
    const bool alike =
        spec::canonical_job(submission.job).find("ARRAY_TASK_ID") == std::string::npos;
    std::optional<provenance::Request> request;
    bool continues = true;
    for (const spec::Submission& task : queue::tasks_of(submission)) {
      const auto directory = directory_here(task.job);
      const auto request_once = [&] {
        return request && alike ? *request : request.emplace(request_here(task.job, *directory));
      };
      continues &=
          directory && provenance::Continuation(task, owner, *directory, request_once).check();
    }
    submission.continues = continues;
  });
  if (has_default_directory(file) && !provenance::claim_default_folder(submission.job, owner)) {
    claim_checkpoints(file, submission);
  }
}

store::Owner unsupervised_owner(const spec::JobFile& file) {
  if (has_default_directory(file) || slurm::current_job())
    return store::Owner::here(file.job.directory);
  return {.project = file.job.directory};
}

void start_unsupervised(const spec::JobFile* file, const spec::Submission& submission,
                        bool leader) {
  const store::Owner owner =
      file != nullptr ? unsupervised_owner(*file) : store::Owner::here(submission.job.directory);
  spec::Submission task = submission;
  task.job = slurm::as_current_task(submission.job);
  const auto start = [&] {
    const auto directory = directory_here(task.job);
    if (!directory || (task.fresh && !leader)) return;
    provenance::Continuation continuation(task, owner, *directory,
                                          [&] { return request_here(task.job, *directory); });
    continuation.check();
    if (!leader) return;
    if (file != nullptr && has_default_directory(*file) &&
        !provenance::claim_default_folder(task.job, owner)) {
      throw InputError("another project has just taken {}; run this again", directory->native());
    }
    if (task.fresh) continuation.move_aside();
    for (const std::string& line : continuation.begin(false)) log_line(line);
    make_directories(*directory);
  };
  const auto patiently = [&] { outlast_outage(start); };
  file != nullptr ? at_checkpoint_key(*file, patiently) : patiently();
}

spec::JobSpec job_for_steps(const spec::JobFile& file) {
  spec::Submission submission{file.job};
  const store::Owner owner = unsupervised_owner(file);
  if (has_default_directory(file)) {
    at_checkpoint_key(file, [&] { provenance::take_default_folder(submission, owner); });
  }
  // `sgang engine` does this itself, with its own --resume or --fresh.
  if (file.job.train) return submission.job;
  start_unsupervised(&file, {with_command(submission.job, {})}, false);
  return submission.job;
}

void start_step(const spec::JobSpec& job, const std::vector<std::string>& command) {
  if (job.train || command.empty()) return;
  spec::Submission step{with_command(job, command)};
  step.other_command = true;
  try {
    start_unsupervised(nullptr, step, true);
  } catch (const InputError& error) {
    throw InputError("{}\nFor a step, write: sgang run FILE --resume -- COMMAND.", error.what());
  }
}

}  // namespace sgang::cli
