#include "base/json.h"
#include "base/text.h"
#include "launcher/cli/job_files.h"
#include "launcher/cli/progress.h"
#include "launcher/cli/resources.h"
#include "launcher/cli/run.h"
#include "launcher/command/sbatch_options.h"
#include "launcher/command/shell_words.h"
#include "launcher/command/srun_arguments.h"
#include "launcher/job/expand.h"
#include "launcher/jobfile/checks/consistency.h"
#include "launcher/jobfile/shell_expansion.h"
#include "launcher/plan/plan.h"
#include "launcher/slurm/client.h"

namespace sgang::cli {
namespace {

// The key that an option of srun stands for. Inside an allocation there is nothing more to ask for.
std::vector<std::string> key_for(const spec::SlurmOption& option, bool allocates) {
  static const std::map<std::string, std::string> role_keys{{"nodes", "nodes"},
                                                            {"ntasks", "replicas"},
                                                            {"ntasks-per-node", "per_node"},
                                                            {"cpus-per-task", "cpus"},
                                                            {"gpus-per-task", "gpus"}};
  const std::string& name = option.name;
  if (role_keys.contains(name)) return {"roles", "*", role_keys.at(name)};
  if (name == "chdir") return {"workdir"};
  if (name == "job-name") return {"name"};
  const bool for_step =
      spec::is_one_of("input output error open-mode export propagate distribution", name);
  if (allocates && !for_step && spec::is_sbatch_option(name)) return {"slurm", name};
  return {"srun", spec::is_srun_option(name) && name != "cpu_bind" ? name : "--" + name};
}

// Asked for by node or in all, and so known for a replica only once the role is complete.
void share_gpus(const spec::SlurmOption& option, spec::JobSpec& job) {
  std::string text = option.value.value_or("");
  if (option.name == "gres") text = text == "gpu" ? "1" : text.substr(4);
  spec::Role& role = job.roles.front();
  const bool in_all = option.name == "gpus" || role.max_replicas == 1;
  const int sharers = in_all ? role.max_replicas : role.per_node;
  const auto gpus = spec::Gpus::parse(text);
  if (job.roles.size() > 1 || !gpus || sharers == 0 || gpus->count % sharers != 0) {
    throw InputError("--{}={} gives no whole number of GPUs to each replica; use --gpus-per-task",
                     option.name, option.value.value_or(""));
  }
  role.gpus = {gpus->count / sharers, gpus->type};
  if (option.name != "gpus") job.gpu_request = parse_enum<spec::GpuRequest>(option.name);
  spec::complete_placement(job, role);
}

bool has_command(const std::string& path) {
  // A pipe can be read only once.
  if (!fs::is_regular_file(path)) return false;
  try {
    return yaml::parse(spec::read_source(path).text, path).find("command") != nullptr;
  } catch (const InputError&) {
    return false;  // Its reader will say why.
  }
}

spec::JobFile read_with_options(RunArguments& run, bool allocates) {
  JobArguments& arguments = run.job;
  const auto& [options, command] = run.components.front();
  if (!command.empty()) {
    arguments.other_command = has_command(arguments.files.front());
    arguments.overrides.push_back("command=" + dump_json(spec::literal_words(command)));
  }
  if (run.framework && *run.framework != spec::Framework::none)
    arguments.flags.push_back(
        {"--framework", {"framework"}, std::string(enum_name(*run.framework))});
  spec::SlurmOptions gpus;
  for (const spec::SlurmOption& option : options) {
    std::string value = option.value.value_or("true");
    if (spec::is_one_of("gpus gpus-per-node", option.name) ||
        (option.name == "gres" && value.starts_with("gpu"))) {
      gpus.push_back(option);
      continue;
    }
    // The supervisor ends the others when a rank fails.
    if (spec::is_one_of("kill-on-bad-exit no-kill wait", option.name)) continue;
    if (option.name == "chdir") value = spec::escape_variables(fs::absolute(value).native());
    // Ctrl-C goes to the program, and would look like its failure.
    if (option.name == "pty") arguments.flags.push_back({"--pty", {"restart", "policy"}, "never"});
    arguments.flags.push_back({"--" + option.name, key_for(option, allocates), value});
  }
  spec::JobFile file = read_one_job(arguments);
  for (const spec::Role& role : file.job.roles) {
    if (command.empty() || role.command.empty()) continue;
    file.where("roles." + role.name + ".command")
        .refuse(
            "the role would run this, and not the command after --; use --set roles.{}.command=...",
            role.name);
  }
  if (!gpus.empty()) file.gpus_implied = false;
  for (const spec::SlurmOption& option : gpus) share_gpus(option, file.job);
  return file;
}

}  // namespace

int run_job(RunArguments run) {
  const auto allocation = slurm::current_job();
  spec::JobFile file = read_with_options(run, !allocation);
  file.job = slurm::as_current_task(file.job);
  if (file.job.slurm_option("array") != nullptr) {
    file.where("slurm.array").refuse("an array cannot run in the foreground; use sgang submit");
  }
  spec::Submission submission = prepare(file, run.job);
  std::optional lock = reserve({file}, {submission});
  carry_secrets(submission.job);
  if (allocation) {
    const auto number = [](const char* name) { return to_number<int>(get_env(name).value_or("")); };
    // These two describe only the first component of a heterogeneous allocation.
    if (!get_env("SLURM_HET_SIZE")) {
      plan::require_room(submission.job,
                         {.tasks = number("SLURM_NTASKS"), .nodes = number("SLURM_JOB_NUM_NODES")});
    }
    take_code_and_checkpoints(file, submission);
    const store::Record record =
        store::Record::create(submission, {.sandbox = store::sandbox_id(), .foreground = true});
    lock.reset();
    return keep_in_foreground(record);
  }
  // The record is made inside the allocation, so a refusal or a Ctrl-C while waiting leaves none.
  slurm::require_command("salloc");
  require_within_limits(file);
  take_code_and_checkpoints(file, submission);
  lock.reset();
  process::Command salloc{plan::as_arguments(plan::salloc_options(submission.job))};
  salloc.arguments.insert(salloc.arguments.begin(), {"salloc", "--kill-command=TERM"});
  constexpr int job_fd = 9;
  const Fd job = process::memory_file(spec::encode_submission(submission));
  salloc.descriptors[job_fd] = job.get();
  salloc.arguments.insert(
      salloc.arguments.end(),
      {process::sgang_program(), "batch", "--foreground", fmt::format("/dev/fd/{}", job_fd)});
  slurm::allocate_on_chosen_cluster(salloc);
  process::replace_with(salloc);
}

}  // namespace sgang::cli
