#include "launcher/plan/inheritance.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "launcher/command/shell_values.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/gpus.h"

namespace sgang::plan {
namespace {

// NAME=DIGEST, each with a comma after it.
constexpr const char* noted_variable = "SGANG_PLACE_VARIABLES";

constexpr std::string_view mpiruns_variables =
    "OMPI_UNIVERSE_SIZE OMPI_APP_* OMPI_ARGV OMPI_COMMAND OMPI_FILE_LOCATION OMPI_FIRST_RANKS "
    "OMPI_NUM_APP_CTX OMPI_WORLD_* OMPI_MCA_ess* OMPI_MCA_orte_* OMPI_MCA_pmix OMPI_MCA_plm* "
    "OMPI_MCA_initial_wdir OMPI_MCA_num_procs OMPI_MCA_mpi_oversubscribe OMPI_MCA_shmem_RUNTIME_* "
    "PRTE_LAUNCHED MPI_LOCALRANKID MPI_LOCALNRANKS";

std::string noted_entry(const std::string& name, const spec::Environment& environment) {
  return fmt::format("{}={:x}", name,
                     std::hash<std::string>{}(spec::value_of(environment, name)) & 0xffffff);
}

// The patterns also take in the variables of a heterogeneous job's components.
void erase_options(std::string_view patterns, spec::Environment& environment) {
  std::erase_if(environment,
                [&](const auto& entry) { return spec::is_one_of(patterns, entry.first); });
}

bool is_setting(const std::string& name) {
  return name == spec::secrets_variable ||
         spec::is_one_of(
             "SLURM_CONF SLURM_CONF_SERVER SLURM_JWT SLURM_TIME_FORMAT SGANG_HOME "
             "SGANG_SANDBOX SGANG_SITE",
             name);
}

}  // namespace

void note_place_variables(const std::vector<std::string>& names, spec::Environment& environment) {
  std::string& noted = environment[noted_variable];
  for (const std::string& name : names) noted += noted_entry(name, environment) + ",";
}

void note_added_variables(const spec::Environment& before, spec::Environment& environment) {
  std::vector<std::string> added;
  for (const auto& [name, value] : environment) {
    if (!before.contains(name) && !spec::describes_place(name)) added.push_back(name);
  }
  note_place_variables(added, environment);
}

spec::Environment outside_any_rank(spec::Environment environment) {
  const auto noted = environment.extract(noted_variable);
  if (!noted) return environment;
  for (const std::string& entry : split(noted.mapped(), ',')) {
    const std::string name = entry.substr(0, entry.find('='));
    if (entry == noted_entry(name, environment)) environment.erase(name);
  }
  const spec::Environment lists = gpu_lists(environment);
  std::erase_if(environment, [&](const auto& entry) {
    const std::string& name = entry.first;
    if (name.starts_with("SGANG_"))
      return spec::is_one_of(
          "SGANG_LAUNCH_CONTEXT SGANG_TORCHRUN SGANG_REPLACED_LAUNCHER SGANG_GPU* SGANG_LOGINS",
          name);
    return spec::describes_place(name) && !spec::is_one_of("SLURM* PMI*", name) &&
           !lists.contains(name);
  });
  remove_stand_ins(environment);
  remove_from_path("PYTHONPATH", environment, [](const std::string& entry) {
    return spec::program_name(entry) == hook_directory_name;
  });
  return environment;
}

bool is_task_of_srun(const spec::Environment& environment) {
  // 26.05 gives a batch script a negative one, and earlier releases none.
  return to_number<uint32_t>(spec::value_of(environment, "SLURM_STEP_ID")).has_value();
}

spec::Environment outside_any_job(spec::Environment environment) {
  if (!environment.contains("SLURM_JOB_ID")) return environment;
  environment = outside_any_rank(std::move(environment));
  // Also under another tool's launcher, which has noted nothing.
  const bool in_step = is_task_of_srun(environment) || environment.contains("RANK");
  // An mpirun would take these for a sign that another has started it.
  if (environment.contains("OMPI_UNIVERSE_SIZE") || environment.contains("MPI_LOCALRANKID"))
    std::erase_if(environment, [](const auto& entry) {
      return spec::is_one_of(mpiruns_variables, entry.first);
    });
  const spec::Environment lists = gpu_lists(environment);
  std::erase_if(environment, [&](const auto& entry) {
    const std::string& name = entry.first;
    const bool of_job =
        lists.contains(name) ||
        spec::is_one_of("SLURM* _SLURM* SRUN_CPUS_PER_TASK PMIX_* PMI_* OMPI_COMM_WORLD_* SGANG_*",
                        name);
    return (of_job || (in_step && spec::describes_place(name))) && !is_setting(name);
  });
  return environment;
}

spec::Environment without_plugin(spec::Environment environment) {
  std::erase_if(environment, [](const auto& entry) {
    return entry.first.starts_with("_SLURM_SPANK_OPTION_sgang") ||
           entry.first.starts_with("SLURM_SPANK__SLURM_SPANK_OPTION_sgang") ||
           entry.first.starts_with("SLURM_SGANG");
  });
  return environment;
}

spec::Environment for_own_step(const spec::JobSpec& job, spec::Environment environment) {
  // Each step says how it wants its CPUs and GPUs. From 23.11 on srun ends with an error if the
  // first disagrees, and the second would bind the GPUs by task all the same.
  erase_options("SLURM_TRES_PER_TASK* SLURM_GPUS_PER_TASK*", environment);
  // From 23.11 on sbatch derives this from --gpus-per-task.
  if (job.slurm_option("gpu-bind") == nullptr && job.slurm_option("tres-bind") == nullptr)
    erase_options("SLURM_TRES_BIND*", environment);
  // srun dies if it finds two kinds, and applies the first component's to all. With none, a step
  // has the memory of its component.
  const size_t kinds = environment.count("SLURM_MEM_PER_NODE") +
                       environment.count("SLURM_MEM_PER_CPU") +
                       environment.count("SLURM_MEM_PER_GPU");
  if (kinds > 1 || job.heterogeneous()) erase_options("SLURM_MEM_PER_*", environment);
  // From 24.11 on a site can have one rank's lack of memory kill every task of the step. A release
  // that does not know this variable ignores it, where it would refuse --oom-kill-step.
  if (job.slurm_option("oom-kill-step") == nullptr) environment["SLURM_OOM_KILL_STEP"] = "0";
  return without_plugin(std::move(environment));
}

spec::Environment without_gpu_binding(spec::Environment environment) {
  erase_options("SLURM_GPU_BIND* SLURM_TRES_BIND*", environment);
  return environment;
}

void remove_stand_ins(spec::Environment& environment) {
  remove_from_path("PATH", environment, [](const std::string& entry) {
    return spec::program_name(entry).starts_with(stand_ins_prefix);
  });
  std::erase_if(environment, [](const auto& entry) {
    return entry.first.starts_with("BASH_FUNC_") &&
           entry.second.find(stand_ins_prefix) != std::string::npos;
  });
}

void remove_from_path(const std::string& name, spec::Environment& environment,
                      const std::function<bool(const std::string&)>& unwanted) {
  std::vector<std::string> entries = split(spec::value_of(environment, name), ':');
  if (std::erase_if(entries, unwanted) == 0) return;
  environment[name] = join(entries, ":");
  if (entries.empty()) environment.erase(name);
}

}  // namespace sgang::plan
