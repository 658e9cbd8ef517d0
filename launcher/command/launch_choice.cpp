#include "launcher/command/launch_choice.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "launcher/command/launch_count.h"
#include "launcher/command/surroundings.h"

namespace sgang::spec {
namespace {

// Whether one launcher would have started more than one of our ranks.
bool starts_several(const Launcher& launcher, int ranks, int per_node) {
  if (!launcher.runs_per_node()) return ranks != 1;
  if (per_node != 0) return per_node > 1 || (ranks != 1 && launcher.per_node > 1);
  return ranks != 1 && (launcher.per_node > 1 || launcher.ranks > std::max(launcher.nodes, 1));
}

bool has_same_counts(const Launcher& one, const Launcher& other) {
  return std::tie(one.ranks, one.nodes, one.per_node) ==
         std::tie(other.ranks, other.nodes, other.per_node);
}

}  // namespace

std::string obstacle_to_replacing(const Launcher& launcher, int nodes) {
  if (!launcher.unsupported.empty())
    return fmt::format("only {} itself can honour {}", launcher.name, quote(launcher.unsupported));
  if (nodes == 1) return "";
  if (launcher.standalone && launcher.nodes <= 1)
    return fmt::format("{}'s --standalone makes each node a world of its own", launcher.name);
  for (const auto& [name, value] : launcher.saved_variables) {
    if (value.find_first_of("$`\"\\") != value.npos)
      return fmt::format("a shell must work out {} in .deepspeed_env", name);
  }
  return "";
}

Difference difference_in_every_rank(const Launches& launches, int ranks, int per_node,
                                    const Variables& env) {
  const Launcher& largest = launches.largest().launcher;
  const int nodes = ranks == 1 ? 1 : per_node != 0 && ranks != 0 ? ranks / per_node : 0;
  for (const FoundLaunch& one : launches.all) {
    if (std::string cause = obstacle_to_replacing(one.launcher, nodes); !cause.empty())
      return {std::move(cause)};
    if (!has_same_counts(one.launcher, largest)) {
      return {"its launchers ask for different numbers of ranks"};
    }
  }
  const auto several = [&](auto& one) { return starts_several(one.launcher, ranks, per_node); };
  if (std::ranges::none_of(launches.all, several)) return {};
  const bool across_nodes = launches_once(launches) && nodes != 1;
  for (const LaunchingScript& script : launches.scripts) {
    if (std::string cause = harm_in_every_rank(script, env, {.across_nodes = across_nodes});
        !cause.empty())
      return {std::move(cause)};
    if (launches_again(script))
      return {"one rank would start the next launch while another is still in the last"};
  }

  if (largest.has_uneven_hosts()) return {"Slurm would choose how many ranks each node has", true};
  if (launches.sources_program)
    return {"a file that it sources would run its programs in every rank", true};
  // Only Python's launchers are sure to meet sgang when they start.
  const bool is_mpirun = largest.kind == Launcher::Kind::mpirun;
  if (!launches.all_direct() && (is_mpirun || launches.hides_hook))
    return {fmt::format("sgang might not see {} start", largest.name), true};
  for (const LaunchingScript& script : launches.scripts) {
    if (std::string cause = harm_in_every_rank(script, env, {.printing = is_mpirun});
        !cause.empty())
      return {std::move(cause), true};
  }
  return {};
}

bool launches_once(const Launches& launches) {
  return std::ranges::any_of(launches.all, [](auto& one) { return !one.launcher.runs_per_node(); });
}

bool always_launches(const Launches& launches) {
  if (launches.all.empty() || launches.tests_rank || launches.optional) return false;
  if (launches.all_direct()) return true;
  // A script whose torchrun starts one process is each rank's own, as in a sweep.
  const Launcher& launcher = launches.largest().launcher;
  const bool stays = launcher.standalone || launcher.nodes == 1 || launches.reads_rank;
  const bool single = launcher.runs_per_node() && launcher.per_node == 1 && launcher.nodes <= 1 &&
                      !launcher.counts_by_variable && !launcher.uses_gpus && stays;
  return !single && !(launches.reads_rank && launches_once(launches));
}

bool counts_are_certain(const Launches& launches) {
  const Launcher& largest = launches.largest().launcher;
  return std::ranges::none_of(launches.all, &FoundLaunch::conditional) ||
         std::ranges::all_of(launches.all,
                             [&](auto& one) { return has_same_counts(one.launcher, largest); });
}

std::string unseen_launcher(const Launches& launches, int nodes) {
  for (const FoundLaunch& one : launches.all) {
    const Launcher& launcher = one.launcher;
    if (!one.may_escape) continue;
    const bool is_mpirun = launcher.kind == Launcher::Kind::mpirun;
    const bool wired = launcher.kind == Launcher::Kind::torchrun ? !launcher.standalone
                       : launcher.runs_per_node() ? launcher.option("machine-rank") != nullptr ||
                                                        launcher.option("node-rank") != nullptr
                                                  : is_mpirun;
    if (wired || nodes == 1) continue;
    return fmt::format(
        "sgang would not see {} start, and so cannot tell it of the job's nodes; call it by its "
        "name alone, or keep sgang's hook, as with PYTHONPATH=DIR:$PYTHONPATH",
        launcher.name);
  }
  return "";
}

std::string unseen_hosts(const Launches& launches) {
  for (const FoundLaunch& one : launches.all) {
    const auto is_named = [](const LauncherHost& host) {
      return !is_one_of("localhost 127.0.0.1", host.name);
    };
    if (!one.may_escape || one.launcher.runs_per_node() ||
        std::ranges::none_of(one.launcher.hosts, is_named))
      continue;
    return fmt::format(
        "sgang would not see {} start, and so cannot put the job's nodes for the hosts that it is "
        "given{}; call it by its name alone, or leave the hosts out",
        one.launcher.name, one.launcher.count_options());
  }
  return "";
}

std::string repeated_node_rank(const Launcher& launcher, int nodes) {
  if (nodes < 2 || launcher.nodes == 1 || !launcher.static_rendezvous || !launcher.node_rank)
    return "";
  const bool accelerate = launcher.kind == Launcher::Kind::accelerate;
  return fmt::format(
      "{}'s {} is {} on each of the {} nodes, so they would wait for each other for ever; leave it "
      "out, or give it as a variable that each node expands, such as $SLURM_NODEID",
      launcher.name, launcher.spelling(accelerate ? "machine-rank" : "node-rank"),
      *launcher.node_rank, nodes);
}

}  // namespace sgang::spec
