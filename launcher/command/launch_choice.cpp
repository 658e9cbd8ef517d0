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
    if (std::tie(one.launcher.ranks, one.launcher.nodes, one.launcher.per_node) !=
        std::tie(largest.ranks, largest.nodes, largest.per_node)) {
      return {"its launchers ask for different numbers of ranks"};
    }
  }
  const auto several = [&](auto& one) { return starts_several(one.launcher, ranks, per_node); };
  if (std::ranges::none_of(launches.all, several)) return {};
  for (const LaunchingScript& script : launches.scripts) {
    if (std::string cause = harm_in_every_rank(script, env, false); !cause.empty())
      return {std::move(cause)};
    if (launches_again(script))
      return {"one rank would start the next launch while another is still in the last"};
  }

  if (largest.has_uneven_hosts()) return {"Slurm would choose how many ranks each node has", true};
  // Only Python's launchers are sure to meet sgang when they start.
  const bool is_mpirun = largest.kind == Launcher::Kind::mpirun;
  if (!launches.all_direct() && (is_mpirun || launches.hides_hook))
    return {fmt::format("sgang might not see {} start", largest.name), true};
  for (const LaunchingScript& script : launches.scripts) {
    if (std::string cause = harm_in_every_rank(script, env, is_mpirun); !cause.empty())
      return {std::move(cause), true};
  }
  return {};
}

bool launches_once(const Launches& launches) {
  return std::ranges::any_of(launches.all, [](auto& one) { return !one.launcher.runs_per_node(); });
}

bool always_launches(const Launches& launches) {
  if (launches.all.empty()) return false;
  if (!launches.all_direct()) return !launches.tests_rank && !launches.optional;
  return !launches.tests_rank;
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
