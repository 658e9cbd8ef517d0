#include "launcher/slurm/config.h"

#include "base/text.h"
#include "launcher/slurm/client.h"

namespace sgang::slurm {
namespace {

std::map<std::string, std::string> read_settings() {
  std::map<std::string, std::string> all;
  if (!process::find_program("scontrol")) return all;
  for (const std::string& line : split(run({{"scontrol", "show", "config"}}), '\n')) {
    const size_t equals = line.find('=');
    if (equals == std::string::npos) continue;
    const std::string value(trim(line.substr(equals + 1)));
    if (!value.empty() && !value.starts_with("(null"))
      all.emplace(trim(line.substr(0, equals)), value);
  }
  return all;
}

std::string setting(const std::string& name) {
  const auto found = settings().find(name);
  return found != settings().end() ? found->second : "";
}

bool setting_has(const std::string& name, std::string_view word) {
  return lower(setting(name)).find(word) != std::string::npos;
}

}  // namespace

const std::map<std::string, std::string>& settings() {
  static const std::map<std::string, std::string> once = read_settings();
  return once;
}

std::string cluster_name() {
  const auto told = get_env("SLURM_CLUSTER_NAME");
  return told && current_job() ? *told : setting("ClusterName");
}

bool limits_memory_by_process_group() {
  return setting("ProctrackType") == "proctrack/pgid" &&
         setting_has("JobAcctGatherParams", "overmemorykill");
}

bool confines_gpus() {
  // 20.11 binds no task unasked, and has no --gpu-bind=none.
  return setting("ConstrainDevices") == "yes" && setting_has("TaskPlugin", "cgroup") &&
         setting("SLURM_VERSION") >= "21.08";
}

bool may_adjust_jobs() {
  return !setting("JobSubmitPlugins").empty() || !setting("CliFilterPlugins").empty() ||
         setting_has("AccountingStorageType", "slurmdbd");
}

bool isolates_job_networks() { return setting_has("SwitchType", "slingshot"); }

spec::PortRange srun_ports() {
  return spec::PortRange::parse(setting("SrunPortRange")).value_or(spec::PortRange{});
}

spec::Seconds node_timeout() {
  // It reads "300 sec".
  const std::string text = setting("SlurmdTimeout");
  return spec::Seconds(to_number<int>(text.substr(0, text.find(' '))).value_or(0));
}

}  // namespace sgang::slurm
