#include "launcher/jobfile/checks/launcher_checks.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "launcher/command/launch_choice.h"
#include "launcher/command/shell_commands.h"
#include "launcher/command/shell_values.h"

namespace sgang::spec {
namespace {

// What a rank will find, as far as that is certain at submission.
SearchSetting setting_at_submission(const JobSpec& job, const Role& role, Environment known) {
  const bool in_image = !job.image_of(role).empty();
  std::erase_if(known, [&](const auto& entry) {
    return (describes_place(entry.first) && !entry.first.starts_with("PET_")) ||
           (job.has_setup() && !is_one_of("HOME PATH HF_HOME XDG_CACHE_HOME", entry.first));
  });
  size_t allowance = yaml::most_text;
  for (const auto& [name, value] : job.env_of(role)) {
    known[name] = value && allowance > 0 ? expand_known(*value, known) : "";
    allowance -= std::min(allowance, known[name].size());
  }
  const bool in_code = job.code && job.code->mount.empty();
  fs::path directory = in_code ? expand_known(job.code->from, known) : job.directory;
  if (!job.workdir_of(role).empty()) directory = expand_known(job.workdir_of(role), known);
  known["PWD"] = known["SLURM_SUBMIT_DIR"] = directory;
  // An image has files of its own at the host's paths.
  const auto read = [files = files_in(directory), directory, in_image,
                     own = job.directory](const std::string& path) {
    const bool is_hosts =
        !in_image || (directory / path).lexically_normal().native().starts_with(own);
    return is_hosts ? files(path) : std::nullopt;
  };
  return {std::move(known), !job.has_setup() && !in_image, read};
}

const LauncherOption* nodes_option(const Launcher& launcher) {
  return launcher.option(launcher.kind == Launcher::Kind::accelerate ? "num-machines" : "nnodes");
}

int workers_per_node(const Launcher& launcher) {
  return launcher.per_node != 0 ? launcher.per_node : launcher.nodes <= 1 ? launcher.ranks : 0;
}

// As `--nnodes $SLURM_NTASKS`, in a line that was written for one task on each node.
bool counts_tasks_as_nodes(const Role& role, const Launcher& launcher) {
  const LauncherOption* const nodes = nodes_option(launcher);
  return nodes != nullptr && nodes->value().find("NTASKS") != std::string::npos &&
         launcher.per_node > 1 && launcher.per_node == role.per_node;
}

// The command may write its launcher's host file or configuration before that is read.
bool may_write_files(const Launches& launches) {
  const Launcher& launcher = launches.largest().launcher;
  const LauncherOption* file = launcher.option("hostfile");
  if (file == nullptr) file = launcher.option("config-file");
  if (file == nullptr) return false;
  const auto is_other = [&](const ShellCommand& command, const LaunchingScript& script) {
    const std::string text = script.text.substr(command.offset, command.end - command.offset);
    const bool is_program = purpose_of(command.texts()) == Purpose::program;
    return !script.launches.contains(command.offset) &&
           (is_program || text.find(program_name(file->value())) != text.npos);
  };
  bool writes = false;
  for (const LaunchingScript& script : launches.scripts) {
    for_each_command(
        parse_script(script.text).body, [&](const ShellCommand& command, const Pipeline&) {
          writes |= command.kind == ShellCommand::Kind::simple && is_other(command, script);
        });
  }
  return writes;
}

// A launcher in every rank is what was meant, if the launchers are told that they are that many.
bool starts_in_each_rank(const Role& role, const FoundLaunch& launch) {
  const Launcher& launcher = launch.launcher;
  const LauncherOption* const nodes = nodes_option(launcher);
  if (nodes == nullptr) return false;
  const auto names = [&](const char* variable) {
    return nodes->value().find(variable) != std::string::npos;
  };
  return names("WORLD_SIZE") || (names("NTASKS") && !counts_tasks_as_nodes(role, launcher)) ||
         (!launch.direct && launcher.nodes > 1 && launcher.nodes == role.max_replicas &&
          role.nodes != launcher.nodes);
}

}  // namespace

JobLaunchers::JobLaunchers(JobFile& file, const Environment& environment)
    : file_(file), job_(file.job), environment_(environment) {}

yaml::Location JobLaunchers::where(const Role& role) const {
  return file_.where(role.command.empty() ? "command" : "roles." + role.name + ".command");
}

bool JobLaunchers::gives(const Role& role, std::string_view keys) const {
  return std::ranges::any_of(split(keys, ' '),
                             [&](auto& key) { return file_.given({"roles", role.name, key}); });
}

const Launches& JobLaunchers::launches_of(const Role& role) {
  const bool own = !role.command.empty() || !role.args.empty();
  const auto [entry, fresh] = found_.try_emplace(own ? role.name : "");
  if (!fresh || job_.command_of(role).empty()) return entry->second;
  SearchSetting setting = setting_at_submission(job_, role, environment_);
  Command command = job_.command_of(role);
  std::ranges::copy(job_.args_of(role), std::back_inserter(command.arguments));
  size_t allowance = size_t{2} << 20;
  for (std::string& word : command.arguments) {
    if (allowance > 0) word = expand_known(word, setting.environment);
    allowance -= std::min(allowance, word.size());
  }
  entry->second = find_launches(command, std::move(setting));
  if (entry->second.starts_srun) where(role).refuse("{}", srun_in_rank);
  for (const FoundLaunch& one : entry->second.all) {
    if (!one.launcher.error.empty() && one.literal && (one.direct || !entry->second.optional))
      where(role).refuse("{}", one.launcher.error);
  }
  return entry->second;
}

bool JobLaunchers::complete(Role& role) {
  const Launches& launches = launches_of(role);
  const bool has_replicas = gives(role, "replicas");
  if (launches.all.empty() || !(always_launches(launches) || launches.all_direct()))
    return has_replicas;
  const FoundLaunch& launch = launches.largest();
  const Launcher& launcher = launch.launcher;
  const bool in_each = !launch.direct && starts_in_each_rank(role, launch);
  if (job_.framework == Framework::none && !in_each) job_.framework = launcher.framework;
  if (in_each || !counts_are_certain(launches)) return has_replicas;

  const bool holds = holds_launcher(role, launch);
  if (launcher.counts == Launcher::Counts::gpus_if_any && launch.direct && role.gpus.count > 1 &&
      role.per_node > 1 && !job_.per_node && !job_.once) {
    where(role).refuse(
        "{} would start a rank for each GPU, so write the role as per_node: {}, gpus: 1",
        launcher.name, role.gpus.count * role.per_node);
  }
  take_gpus(role, launcher, holds);
  if (job_.roles.size() > 1) return has_replicas;
  if (launcher.standalone && launcher.per_node == 0 && !gives(role, "nodes per_node") &&
      has_replicas && !job_.per_node)
    role.nodes = 1;
  FoundLaunch counted = launch;
  if (holds) {
    counted.launcher.ranks = counted.launcher.per_node = 0;
    if (role.per_node == 0 && (launcher.nodes != 0 || role.nodes != 0)) role.per_node = 1;
  }
  return take_counts(role, counted);
}

// Whether a replica stands for a launcher, and has the resources of all its processes.
bool JobLaunchers::holds_launcher(const Role& role, const FoundLaunch& launch) const {
  const Launcher& launcher = launch.launcher;
  const int each = workers_per_node(launcher);
  if (each < 2) return false;
  const int nodes = std::max({launcher.nodes, role.nodes, 1});
  if (!launcher.runs_per_node() && nodes > 1 && launcher.kind != Launcher::Kind::deepspeed)
    return false;
  if (role.per_node != 0) return role.per_node == 1 && (launcher.per_node != 0 || nodes == 1);
  if (gives(role, "replicas")) return role.max_replicas == nodes && launcher.ranks != nodes;
  return !launch.direct && role.gpus.count != 1 &&
         (role.gpus.count > 1 || gives(role, "cpus memory"));
}

void JobLaunchers::take_gpus(Role& role, const Launcher& launcher, bool holds) {
  if (!launcher.uses_gpus || gives(role, "gpus")) return;
  role.gpus.count = holds ? std::min(workers_per_node(launcher), 64) : 1;
  file_.gpus_implied = launcher.counts != Launcher::Counts::gpus;
}

bool JobLaunchers::take_counts(Role& role, const FoundLaunch& launch) {
  const Launcher& launcher = launch.launcher;
  const bool sized = gives(role, "replicas nodes per_node");
  bool has_replicas = gives(role, "replicas");
  if (!launcher.unread_file.empty() && !sized &&
      launcher.ranks + launcher.nodes + launcher.per_node == 0 && !launcher.counts_by_variable &&
      launch.literal) {
    where(role).refuse(
        "there is no {} {} for {} to read here, so nothing says how many ranks to start; give the "
        "role's nodes and per_node",
        launcher.kind == Launcher::Kind::accelerate ? "configuration" : "host file",
        quote(launcher.unread_file), launcher.name);
  }
  if (role.per_node == 0 && launcher.per_node > 1 && role.gpus.count == launcher.per_node) {
    where(role).refuse(
        "gpus is for each of a node's {0} ranks; write gpus: 1, or per_node: {0} if you mean that",
        launcher.per_node);
  }
  if (launcher.most_nodes != 0 && take_range(role, launcher)) return true;

  // A variable may have another value on the node. Under `launch: once` the role is room for the
  // launcher, which need not fill it.
  const bool certain = launch.literal && !may_write_files(launches_of(role)) && !job_.once &&
                       (launch.direct || !job_.per_node);
  Role taken = role;
  int replicas = has_replicas ? role.max_replicas : 0;
  bool agrees = true;
  const auto take = [&](int asked, int& ours, const char* key) {
    if (asked == 0) return;
    agrees &= ours == 0 || asked == ours;
    if (!agrees && certain) {
      where(role).refuse("{} asks for {}: {}{}, and the role has {}; keep one, or make them agree",
                         launcher.name, key, asked, launcher.count_options(), ours);
    }
    ours = asked;
  };
  if (launcher.ranks != 0 && role.nodes != 0 && role.per_node != 0 && !has_replicas)
    replicas = role.nodes * role.per_node;
  take(launcher.ranks, replicas, "replicas");
  take(launcher.per_node, taken.per_node, "per_node");
  // Hosts with unequal slots: Slurm spreads the ranks over that many nodes.
  const bool spread = launcher.nodes != 0 && role.nodes == 0 && launcher.has_uneven_hosts();
  if (!spread) take(launcher.nodes, taken.nodes, "nodes");
  const auto divides = [&](int part) { return part == 0 || replicas % part == 0; };
  if (!certain && !(agrees && divides(taken.nodes) && divides(taken.per_node))) return has_replicas;
  if (spread) file_.spread_over = launcher.nodes;
  role.nodes = taken.nodes;
  role.per_node = taken.per_node;
  if (replicas != 0 && !std::exchange(has_replicas, true))
    role.min_replicas = role.max_replicas = replicas;
  return has_replicas;
}

// True if the role takes the launcher's range of nodes.
bool JobLaunchers::take_range(Role& role, const Launcher& launcher) {
  const int each = std::max(role.per_node != 0 ? role.per_node : launcher.per_node, 1);
  if (!gives(role, "replicas nodes")) {
    constexpr int64_t beyond_limit = 1'000'000;
    role.per_node = each;
    role.min_replicas =
        static_cast<int>(std::min(int64_t{launcher.least_nodes} * each, beyond_limit));
    role.max_replicas =
        static_cast<int>(std::min(int64_t{launcher.most_nodes} * each, beyond_limit));
    return true;
  }
  const int least = role.nodes != 0 ? role.nodes : role.min_replicas / each;
  const int most = role.nodes != 0 ? role.nodes : role.max_replicas / each;
  if (least < launcher.least_nodes || most > launcher.most_nodes) {
    where(role).refuse(
        "{} asks for {} to {} nodes, and the role has {}; keep one, or make them agree",
        launcher.name, launcher.least_nodes, launcher.most_nodes,
        most > launcher.most_nodes ? most : least);
  }
  return false;
}

void JobLaunchers::choose_launch() {
  const bool everywhere = std::ranges::all_of(job_.roles, [&](const Role& role) {
    const Launches& launches = launches_of(role);
    return always_launches(launches) &&
           !(starts_in_each_rank(role, launches.largest()) && !launches.all_direct());
  });
  // For roles that share the job's command, the choice depends only on the ranks per node.
  std::set<std::pair<const Launches*, int>> chosen;
  std::set<std::string> names;
  for (const Role& role : job_.roles) {
    const Launches& launches = launches_of(role);
    if (launches.all.empty() || !chosen.emplace(&launches, std::min(role.per_node, 2)).second)
      continue;
    choose_for(role, everywhere);
    if (always_launches(launches) && (job_.once || job_.per_node || role.max_replicas == 1)) {
      const int nodes = role.max_replicas == 1 ? 1 : role.nodes;
      std::string cause = unseen_launcher(launches, nodes);
      if (cause.empty() && !may_write_files(launches)) cause = unseen_hosts(launches);
      if (!cause.empty()) where(role).refuse("{}", cause);
    }
    for (const FoundLaunch& one : launches.all) names.insert(one.launcher.name);
  }
  if (everywhere) job_.launchers.assign(names.begin(), names.end());
  if (!job_.once) return;
  for (const Role& role : job_.roles) {
    if (!role.command.empty() && job_.roles.size() > 1)
      where(role).refuse(
          "under launch: once only the first rank runs a command, so a role can have none of its "
          "own");
    if (job_.restart_policy(role) == RestartPolicy::always)
      file_.where("restart.policy")
          .refuse("a command that runs once for all its ranks cannot restart always");
  }
}

void JobLaunchers::choose_for(const Role& role, bool everywhere) {
  const Launches& launches = launches_of(role);
  const FoundLaunch& launch = launches.largest();
  const Launcher& launcher = launch.launcher;
  const bool certain = always_launches(launches);
  if (!certain && !launches.all_direct()) return;
  if (const std::string cause = repeated_node_rank(launcher, role.nodes);
      !cause.empty() && launch.literal && !job_.once)
    where(role).refuse("{}", cause);
  if (!launcher.saved_error.empty() && role.nodes > 1)
    where(role).refuse("{}", launcher.saved_error);
  int ranks = 0;
  for (const Role& one : job_.roles) ranks += one.max_replicas;
  const bool once = launches_once(launches);
  if (job_.per_node && once && role.nodes != 1 &&
      (launcher.nodes > 1 || launcher.ranks > std::max(role.per_node, 1)))
    where(role).refuse(
        "{} would start the job's ranks again on each node; set launch: once, or leave `launch` "
        "out",
        launcher.name);
  if (job_.per_node || job_.once || starts_in_each_rank(role, launch)) return;

  Difference difference =
      difference_in_every_rank(launches, ranks, role.per_node, job_.env_of(role));
  if (counts_tasks_as_nodes(role, launcher)) difference = {"SLURM_NTASKS would count the ranks"};
  const bool has_node = ranks == 1 || role.per_node == 1;
  const bool holds =
      has_node && (workers_per_node(launcher) > 1 ||
                   (launcher.counts != Launcher::Counts::nothing && role.gpus.count > 1));
  if (holds && once && ranks > 1)
    difference = {fmt::format("each replica stands for several of {}'s processes", launcher.name)};
  if (!difference && launcher.restarts > 0 && launch.direct && !holds &&
      !file_.given({"restart", "max"}))
    job_.restart.max = launcher.restarts;
  // The launcher can run in a rank that has its node to itself.
  if (ranks == 1 || (has_node && !once && !launches.hides_hook) || !difference) return;

  const bool saves =
      job_.stepping || file_.given({"checkpoint", "every"}) || file_.given({"checkpoint", "keep"});
  const bool shared = job_.roles.size() == 1 || std::ranges::all_of(job_.roles, [](auto& one) {
                        return one.command.empty();
                      });
  if (!saves && !file_.given({"launch"}) && certain && everywhere && (shared || !once)) {
    (once ? job_.once : job_.per_node) = true;
  } else if (!difference.tolerable && (launch.direct || job_.roles.size() == 1) &&
             !(has_node && !once)) {
    where(role).refuse("{}, so every rank runs the command in place of {}, and then {}; {}",
                       saves
                           ? "checkpoint.every, checkpoint.keep and sgang.Run need launch: per-rank"
                       : file_.given({"launch"}) ? "the job has launch: per-rank"
                       : !certain ? "the command asks for its rank, or may do without its launcher"
                                  : "the roles' commands differ",
                       launcher.name, difference.cause,
                       fmt::format("move other work to `setup` and `teardown`{}",
                                   saves  ? ""
                                   : once ? ", or set launch: once"
                                          : ", or set launch: per-node"));
  }
}

}  // namespace sgang::spec
