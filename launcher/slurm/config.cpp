#include "launcher/slurm/config.h"

#include "base/text.h"
#include "launcher/slurm/client.h"

namespace sgang::slurm {
namespace {

Settings read_settings() {
  Settings all;
  if (!process::find_program("scontrol")) return all;
  for (const std::string& line : split(run({{"scontrol", "show", "config"}}), '\n')) {
    const size_t equals = line.find('=');
    if (equals == std::string::npos) continue;
    const std::string value(trim(line.substr(equals + 1)));
    if (!value.empty() && !value.starts_with("(null"))
      all.values.emplace(trim(line.substr(0, equals)), value);
  }
  return all;
}

}  // namespace

const Settings& settings() {
  static const Settings once = read_settings();
  return once;
}

std::string cluster_name() {
  const auto told = get_env("SLURM_CLUSTER_NAME");
  return told && current_job() ? *told : settings().get("ClusterName");
}

bool limits_memory_by_process_group() {
  return settings().get("ProctrackType") == "proctrack/pgid" &&
         settings().has("JobAcctGatherParams", "overmemorykill");
}

bool confines_gpus() {
  // 20.11 binds no task unasked, and has no --gpu-bind=none.
  return settings().get("ConstrainDevices") == "yes" && settings().has("TaskPlugin", "cgroup") &&
         settings().get("SLURM_VERSION") >= "21.08";
}

bool may_adjust_jobs() {
  return !settings().get("JobSubmitPlugins").empty() ||
         !settings().get("CliFilterPlugins").empty() ||
         settings().has("AccountingStorageType", "slurmdbd");
}

bool isolates_job_networks() { return settings().has("SwitchType", "slingshot"); }

spec::PortRange srun_ports() {
  return spec::PortRange::parse(settings().get("SrunPortRange")).value_or(spec::PortRange{});
}

spec::Seconds node_timeout() {
  // It reads "300 sec".
  const std::string text = settings().get("SlurmdTimeout");
  return spec::Seconds(to_number<int>(text.substr(0, text.find(' '))).value_or(0));
}

}  // namespace sgang::slurm
