#include <algorithm>

#include "base/text.h"
#include "launcher/cli/job_files.h"
#include "launcher/host/tool.h"
#include "launcher/host/volumes.h"
#include "launcher/plan/inheritance.h"
#include "launcher/plan/limits.h"
#include "launcher/plan/task.h"
#include "launcher/slurm/client.h"
#include "launcher/slurm/config.h"

namespace sgang::cli {
namespace {

// Variables expand on the nodes, so a path that has any may mean nothing here.
// One that is missing may also be in the image, and a bucket has no copy yet.
std::optional<std::string> local_path(const spec::JobSpec& job, const spec::Role& role,
                                      const std::string& path) {
  try {
    const process::Environment environment = process::current_environment();
    std::string resolved =
        host::host_path(job, role, plan::resolve_path(job, path, environment), environment);
    if (!resolved.starts_with('/')) return std::nullopt;
    const spec::Image& image = job.image_of(role);
    const bool certain = !spec::uses_variables(path) && (image.empty() || image.runtime == "host");
    std::error_code ignored;
    if (certain || fs::exists(resolved, ignored)) return resolved;
  } catch (const InputError&) {
    return std::nullopt;
  }
  return std::nullopt;
}

void require_workdir(const spec::JobFile& file, const spec::JobSpec& job, const spec::Role& role) {
  const std::string& given = job.workdir_of(role);
  const bool made_by_mount =
      (job.code && !job.code->mount.empty()) ||
      std::ranges::any_of(job.volumes_of(role), [&](const spec::Volume& volume) {
        return host::lies_in(volume.mount, given);
      });
  if (const auto workdir = local_path(job, role, given);
      workdir && !made_by_mount && job.setup_programs.empty() && !fs::is_directory(*workdir)) {
    file.where(role.workdir.empty() ? "workdir" : "roles." + role.name + ".workdir")
        .refuse("workdir {} is not a directory", *workdir);
  }
}

void require_writable(const spec::JobFile& file, const fs::path& directory) {
  fs::path existing = directory;
  std::error_code ignored;
  while (!fs::exists(existing, ignored) && existing.has_relative_path()) {
    existing = existing.parent_path();
  }
  const bool is_directory = fs::is_directory(existing, ignored);
  if (is_directory && ::access(existing.c_str(), W_OK | X_OK) == 0) return;
  const std::string cause = errno_text(is_directory ? errno : ENOTDIR);
  file.where("checkpoint.dir")
      .refuse("cannot write checkpoints in {}: {}", existing.native(), cause);
}

void check_with_engine(const spec::JobFile& file, spec::Submission submission,
                       const std::string& checkpoints) {
  process::require_installed(process::engine_program(), "the engine");
  spec::JobSpec& job = submission.job;
  // The hooks may be what fetches the data.
  const bool fetched = !job.setup.empty() || !job.node_setup.empty() || !job.setup_programs.empty();
  for (std::string* path : spec::paths_in(job.train.value())) {
    const auto local = local_path(job, job.roles.front(), *path);
    if (!local || (fetched && !fs::exists(*local))) return;
    *path = spec::escape_variables(*local);
  }
  process::Command check{{process::engine_program(), "--check"}};
  check.environment[engine::config_variable] = engine::encode_config(
      plan::engine_config(submission, {{"SGANG_CHECKPOINT_DIR", checkpoints}}));
  const process::Captured result = process::capture(check);
  write_fully(STDERR_FILENO, result.err);
  if (result.exit.ok()) return;
  // The key at fault, and on the next lines the cause.
  const size_t end = result.out.find('\n');
  if (end == std::string::npos) throw Error("the engine's check {}", result.exit.text());
  file.where(result.out.substr(0, end)).refuse("{}", trim(result.out.substr(end)));
}

}  // namespace

void require_within_limits(const spec::JobFile& file) {
  const std::string otherwise = get_env("SBATCH_PARTITION").value_or("");
  std::optional<plan::Excess> excess;
  bool may_be_lifted = false;
  try {
    excess = plan::find_excess(file.job, slurm::describe_partitions(), otherwise);
    may_be_lifted = excess && slurm::may_adjust_jobs();
  } catch (const slurm::Refusal&) {
    return;  // The submission will say why.
  }
  if (!excess) return;
  const yaml::Location where = file.where(excess->key);
  if (!excess->has_qos) {
    if (!may_be_lifted) where.refuse("this job could never start: {}", excess->cause);
    try {
      const std::string partition =
          slurm::test_submission(plan::as_arguments(plan::sbatch_options(file.job)),
                                 plan::outside_any_job(process::current_environment()));
      if (!partition.empty() && partition != excess->partition) return;
    } catch (const slurm::Refusal& refusal) {
      if (!slurm::is_no_answer(refusal.what()))
        where.refuse("this job could never start: {}\n{}", excess->cause, refusal.what());
    }
  }
  // The test passes a job that is over MaxTime, which then waits for ever.
  log_line(fmt::format("{}: warning: it can start only if its QOS{} lifts the limit: {}",
                       where.text(), excess->has_qos ? "" : " or the site's filter",
                       excess->cause));
}

void preflight(const spec::JobFile& file, const spec::Submission& submission) {
  const spec::JobSpec& job = submission.job;
  for (const spec::Role& role : job.roles) require_workdir(file, job, role);
  // Slurm would fail the job for this, with no place to say why.
  for (const auto& [name, value] : job.slurm) {
    const fs::path parent = fs::path(value.value_or("")).parent_path();
    if ((name == "output" || name == "error") && parent.native().find('%') == std::string::npos &&
        !fs::is_directory(parent)) {
      file.where("slurm." + name)
          .refuse("there is no directory {} for slurm.{}", parent.native(), name);
    }
  }
  if (!job.takes_steps()) return;
  const auto checkpoints = local_path(job, job.roles.front(), job.checkpoint.dir);
  if (checkpoints) require_writable(file, *checkpoints);
  if (job.train)
    check_with_engine(file, submission, submission.fresh ? "" : checkpoints.value_or(""));
}

}  // namespace sgang::cli
