#include <algorithm>
#include <set>

#include "base/file.h"
#include "base/text.h"
#include "launcher/command/dialects/dialects.h"
#include "launcher/command/dialects/hosts.h"

namespace sgang::spec {
namespace {

constexpr OptionSyntax deepspeed_syntax{
    .flags =
        "help|h module no-python no-local-rank no-ssh no-ssh-check force-multi save-pid "
        "elastic-training bind-cores-to-rank quiet|q",
    .values =
        "hostfile|H include|i exclude|e num-nodes num-gpus|num-accelerators min-elastic-nodes "
        "max-elastic-nodes master-port master-addr node-rank launcher launcher-args "
        "enable-each-rank-log autotuning bind-core-list ssh-port venv-script log-level"};

constexpr int most_gpus = 4096;

// "a:0,2@b" names two GPUs of a, and all of b.
using GpuFilter = std::map<std::string, std::set<int>>;

GpuFilter read_gpu_filter(LauncherReader& reader, std::string_view option) {
  GpuFilter filter;
  for (const std::string& entry : split(*reader.value(option), '@')) {
    const size_t colon = entry.find(':');
    std::set<int>& gpus = filter[entry.substr(0, colon)];
    if (colon == entry.npos) continue;
    for (const std::string& gpu : split(entry.substr(colon + 1), ','))
      gpus.insert(reader.number_in(option, gpu, 0).value_or(0));
  }
  return filter;
}

// With no host file, "localhost" has the GPUs that the process sees. So only those that are
// included by number are known.
std::vector<LauncherHost> included_gpus(LauncherReader& reader, const GpuFilter& filter) {
  std::vector<LauncherHost> hosts;
  for (const auto& [name, gpus] : filter) {
    if (gpus.empty()) return {};
    hosts.push_back({name, static_cast<int>(gpus.size()), {gpus.begin(), gpus.end()}});
  }
  reader.launcher.unread_file.clear();
  return hosts;
}

void apply_gpu_filter(LauncherReader& reader, std::string_view option,
                      std::vector<LauncherHost>& hosts) {
  Launcher& launcher = reader.launcher;
  const bool includes = option == "include";
  if (!reader.value(option)) {
    launcher.counts_by_variable = true;
    return hosts.clear();
  }
  GpuFilter filter = read_gpu_filter(reader, option);
  if (hosts.empty()) {
    if (!includes) return reader.leave_to_launcher(option);
    hosts = included_gpus(reader, filter);
    return;
  }
  for (LauncherHost& host : hosts) {
    const auto named = filter.extract(host.name);
    if (!named || named.mapped().empty()) {
      if (includes != !!named) host.ranks = 0;
      continue;
    }
    if (const int last = *named.mapped().rbegin(); last >= host.ranks) {
      return reader.reject("deepspeed's {} names slot {} of {}, which has {}",
                           launcher.spelling(option), last, host.name, host.ranks);
    }
    for (int gpu = 0; gpu < std::min(host.ranks, most_gpus); ++gpu) {
      if (named.mapped().contains(gpu) == includes) host.gpus.push_back(gpu);
    }
    host.ranks = static_cast<int>(host.gpus.size());
  }
  if (!filter.empty()) {
    reader.reject("deepspeed's {} names {}, which is not in the host file",
                  launcher.spelling(option), quote(filter.begin()->first));
  }
  std::erase_if(hosts, [](const LauncherHost& host) { return host.ranks == 0; });
  if (hosts.empty()) reader.reject("deepspeed's {} leaves no slot", launcher.spelling(option));
}

void read_deepspeed_counts(LauncherReader& reader) {
  Launcher& launcher = reader.launcher;
  const auto count = [&](const char* name) {
    return reader.value(name) == "-1" ? 0 : reader.number(name).value_or(0);
  };
  const auto filters = [&](const char* name) {
    return reader.has(name) && reader.value(name) != "";
  };
  launcher.nodes = count("num-nodes");
  launcher.per_node = count("num-gpus");
  if (filters("include") + filters("exclude") + (launcher.nodes + launcher.per_node > 0) > 1)
    reader.reject("deepspeed takes only one of --include, --exclude and --num_nodes or --num_gpus");

  std::vector<LauncherHost> hosts = hosts_in_file(reader, "hostfile");
  for (const char* name : {"include", "exclude"}) {
    if (filters(name)) apply_gpu_filter(reader, name, hosts);
  }
  if (std::cmp_greater(launcher.nodes, hosts.size()) && !hosts.empty()) {
    reader.reject("deepspeed's {} is {}, and its host file has {}", launcher.spelling("num-nodes"),
                  launcher.nodes, counted(hosts.size(), "host"));
  } else if (launcher.nodes != 0 && !hosts.empty()) {
    hosts.resize(launcher.nodes);
  }
  if (!launcher.counts_by_variable) fill_hosts(launcher, hosts);
  const bool counted_here = launcher.per_node != 0 || launcher.ranks != 0;
  if (!counted_here && !launcher.counts_by_variable)
    launcher.counts = Launcher::Counts::gpus_if_any;
  launcher.uses_gpus =
      counted_here && value_of(reader.setting.environment, "DS_ACCELERATOR") != "cpu";
}

// They are for the ranks of a job on several nodes, where a shell exports them.
void read_deepspeed_variables(LauncherReader& reader) {
  const Environment& environment = reader.setting.environment;
  if (!reader.setting.read) return;
  std::string name = value_of(environment, "DS_ENV_FILE");
  if (name.empty()) name = ".deepspeed_env";
  for (const fs::path& path : {fs::path(value_of(environment, "HOME")) / name, fs::path(name)}) {
    std::string text = reader.setting.read(path).value_or("");
    if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
    size_t number = 0;
    for (const std::string& whole : split(text, '\n')) {
      ++number;
      const std::string_view line = trim(whole);
      if (line.empty() || line.starts_with('#')) continue;
      const size_t equals = line.find('=');
      std::string_view variable = trim(line.substr(0, equals));
      if (variable.starts_with("export ")) variable = trim(variable.substr(7));
      if (equals == line.npos || !is_variable_name(variable)) {
        reader.launcher.saved_error =
            fmt::format("{}:{}: the line must be NAME=VALUE", path.native(), number);
        return;
      }
      reader.launcher.saved_variables.emplace_back(variable, trim(line.substr(equals + 1)));
    }
  }
}

}  // namespace

void read_deepspeed(LauncherReader& reader) {
  Launcher& launcher = reader.launcher;
  reader.read_options(deepspeed_syntax);
  read_deepspeed_counts(reader);
  if (reader.has("no-ssh")) {
    const bool unknown = launcher.counts_by_variable;
    launcher.node_rank = reader.number("node-rank", 0);
    launcher.counts_by_variable = unknown;
    launcher.master = reader.value("master-addr").value_or("");
  } else {
    read_deepspeed_variables(reader);
  }
  reader.leave_to_launcher(
      "autotuning bind-core-list elastic-training enable-each-rank-log save-pid venv-script");
  reader.choose_start();
  if (!reader.has("no-local-rank")) launcher.local_rank_option = "--local_rank";
}

}  // namespace sgang::spec
