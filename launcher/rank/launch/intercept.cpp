#include "launcher/rank/launch/intercept.h"

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "base/text.h"
#include "comm/protocol/agent_socket.h"
#include "comm/protocol/variables.h"
#include "launcher/command/launch_choice.h"
#include "launcher/plan/gpus.h"
#include "launcher/plan/inheritance.h"
#include "launcher/rank/launch/arrivals.h"
#include "launcher/rank/launch/start.h"

namespace sgang::rank {
namespace {

class RefusalInEveryTask : public InputError {
 public:
  using InputError::InputError;
};

class Interception {
 public:
  Interception(LauncherStart start, bool direct)
      : start_(std::move(start)),
        launcher_(start_.launcher),
        context_(start_.context),
        place_(context_.place),
        direct_(direct) {}

  process::Command decide() {
    if (!launcher_.error.empty()) throw RefusalInEveryTask("{}", launcher_.error);
    if (!launcher_.saved_error.empty() && place_.nodes > 1)
      throw InputError("{}", launcher_.saved_error);
    // A replacement is alone in its step, and the launch has been accepted before.
    if (variable(protocol::variables::joins_late) == "1") return as_worker(start_);
    if (context_.once || context_.per_node) return run_itself();

    const std::string difference = find_difference();
    if (difference.empty() && may_replace()) {
      require_own_node_rank();
      return as_worker(start_);
    }
    if (is_tasks_own()) return run_itself();
    const bool has_node = place_.local_size == 1 && launcher_.runs_per_node();
    const std::string cause = difference.empty() || has_node ? unforeseen() : difference;
    // The first task may be running the launcher.
    if (has_node || (!launcher_.runs_per_node() && !start_.expected)) throw InputError("{}", cause);
    throw RefusalInEveryTask("{}", cause);
  }

 private:
  std::string variable(const char* name) const {
    return spec::value_of(start_.command.environment, name);
  }
  // Its ranks meet through the PMI that Slurm is asked for before they start.
  bool is_for_mpi() const {
    return launcher_.framework == spec::Framework::mpi ||
           launcher_.framework == spec::Framework::horovod;
  }
  std::string remedy() const {
    if (!context_.supervised) return "start one task for each launcher";
    return launcher_.runs_per_node() ? "set launch: per-node" : "set launch: once";
  }
  std::string unforeseen() const {
    return fmt::format("{} would start its ranks again in each of sgang's {}; {}", launcher_.name,
                       place_.size, remedy());
  }

  // Why the tasks are not the processes that the launcher asks for. Empty if they are.
  std::string find_difference() const {
    const auto disagreement = [&](int asked, std::string_view what, int ours) {
      return fmt::format("{} asks for {}{}{}, and sgang has started {}; make them agree",
                         launcher_.name, counted(asked, what),
                         what == "node" || asked == launcher_.ranks ? "" : " on a node",
                         launcher_.count_options(), ours);
    };
    const int64_t total = launcher_.ranks != 0
                              ? launcher_.ranks
                              : int64_t{launcher_.nodes} * std::max(launcher_.per_node, 1);
    // A job whose role says nothing of nodes has left the placing to Slurm.
    const bool placed_by_slurm = context_.supervised && direct_ && total == place_.size;
    if (launcher_.ranks != 0 && launcher_.ranks != place_.size)
      return disagreement(launcher_.ranks, "rank", place_.size);
    if (launcher_.per_node != 0 && launcher_.per_node != place_.local_size && !placed_by_slurm)
      return disagreement(launcher_.per_node, "rank", place_.local_size);
    if (launcher_.nodes != 0 && launcher_.nodes != place_.nodes && !placed_by_slurm)
      return disagreement(launcher_.nodes, "node", place_.nodes);
    if (launcher_.most_nodes != 0 &&
        (place_.nodes < launcher_.least_nodes || place_.nodes > launcher_.most_nodes))
      return disagreement(
          place_.nodes < launcher_.least_nodes ? launcher_.least_nodes : launcher_.most_nodes,
          "node", place_.nodes);
    if (std::string cause = difference_in_gpus(); !cause.empty()) return cause;
    if (std::string cause = spec::obstacle_to_replacing(launcher_, place_.nodes); !cause.empty())
      return cause + "; " + remedy();
    if (place_.master.port == 0 && !is_for_mpi())
      return launcher_.name +
             " would start its ranks again in each task; give sgang run --framework pytorch";
    return "";
  }

  std::string difference_in_gpus() const {
    using Counts = spec::Launcher::Counts;
    if (launcher_.counts == Counts::nothing) return "";
    const auto seen = static_cast<int>(plan::visible_gpus(start_.command.environment).size());
    const size_t own = split(variable("SGANG_GPUS"), ',').size();
    const bool counts_cpus =
        launcher_.counts == Counts::cpus || (launcher_.counts == Counts::gpus_or_cpus && seen == 0);
    if (counts_cpus) return place_.local_size > 1 ? "" : "it counts the node's CPUs";
    if (seen == 0 && launcher_.counts == Counts::gpus)
      return fmt::format("{}'s {} counts GPUs, and the task has none", launcher_.name,
                         launcher_.spelling("nproc-per-node"));
    const bool listed =
        !plan::changed_gpu_list(context_.gpu_lists, start_.command.environment).empty();
    if (listed && seen > 0 && seen != place_.local_size) {
      return fmt::format(
          "{} would start a rank for each of the {} that the command lists, and sgang has started "
          "{}; make them agree",
          launcher_.name, counted(seen, "GPU"), place_.local_size);
    }
    if (seen == 0 || own == 1 || listed ||
        gpu_ids(launcher_).size() == static_cast<size_t>(place_.local_size))
      return "";
    return fmt::format(
        "{} would start a rank for each GPU, and this task has {}; ask for a task for each",
        launcher_.name, own);
  }

  // Whether the tasks are starting one launcher between them, and sgang is to stand in for it.
  bool may_replace() {
    const bool has_node = place_.local_size == 1;
    const bool elsewhere =
        !context_.supervised && launcher_.runs_per_node() &&
        (launcher_.restarts > 0 || (launcher_.most_nodes != 0 && !launcher_.master.empty()));
    if (has_node && elsewhere) return false;
    if (launcher_.starts == spec::Launcher::Starts::itself && place_.size == 1) return false;
    if (direct_) return true;
    if (context_.alone || (has_node && launcher_.runs_per_node())) return false;
    return start_.expected || (!is_for_mpi() && !has_node && arrivals() == Arrivals::alike);
  }

  Arrivals arrivals() {
    if (!arrivals_) arrivals_ = await_other_tasks(start_);
    return *arrivals_;
  }

  // Whether no other task would start the same ranks.
  bool is_tasks_own() {
    if (context_.alone) return true;
    if (!launcher_.runs_per_node()) {
      // One that stays on its node is each task's own where the task has the node. If every rank
      // starts any other, all but the first refuse.
      const bool stays = !is_for_mpi() && launcher_.nodes <= 1 && place_.local_size == 1;
      return !start_.expected && (launcher_.ranks == 1 || stays || place_.rank == 0);
    }
    if (place_.local_size == 1) {
      // Nothing tells whether the nodes were meant to be one world, so all but the first refuse.
      const bool unclear = context_.supervised && !start_.expected &&
                           launcher_.option("nnodes") == nullptr &&
                           launcher_.option("num-machines") == nullptr && !launcher_.standalone &&
                           launcher_.per_node != 1;
      return !unclear || place_.rank == 0;
    }
    const bool doubled = launcher_.per_node == place_.local_size && context_.supervised;
    if (launcher_.nodes == place_.size && !doubled) return true;
    if (launcher_.per_node == 1 && launcher_.nodes <= 1 && launcher_.standalone) return true;
    if (start_.expected) return false;
    // A launcher for all of the node's ranks is not each rank's own, whatever its arguments.
    return arrivals() == Arrivals::only_this ||
           (arrivals() == Arrivals::different && workers_on_node(start_) != place_.local_size &&
            launcher_.per_node != 0);
  }

  // A rank's number comes from Slurm, so the line's own must say the same.
  void require_own_node_rank() const {
    if (!launcher_.static_rendezvous || !launcher_.node_rank || launcher_.nodes == 1) return;
    const bool by_node = launcher_.nodes == 0 || launcher_.nodes == place_.nodes;
    // A line that was written for one task on each node may take the task's number.
    if (!by_node || launcher_.node_rank == place_.node_rank || launcher_.node_rank == place_.rank)
      return;
    const bool accelerate = launcher_.kind == spec::Launcher::Kind::accelerate;
    throw InputError(
        "{}'s {} is {} on node {} of {}; leave it out, or give it as a variable that each node "
        "expands, such as $SLURM_NODEID",
        launcher_.name, launcher_.spelling(accelerate ? "machine-rank" : "node-rank"),
        *launcher_.node_rank, place_.node_rank, place_.nodes);
  }

  process::Command run_itself() {
    if (launcher_.runs_per_node()) return with_rendezvous(start_);
    if (context_.per_node && !context_.alone &&
        (launcher_.ranks > context_.bundle || (launcher_.ranks == 0 && is_for_mpi()))) {
      throw InputError(
          "{} would start the job's ranks again on each of its {} nodes; set launch: once",
          launcher_.name, place_.nodes);
    }
    // As under srun, it may use the rest of the user's allocation.
    if (!context_.supervised && !context_.once && variable("SLURM_JOB_NUM_NODES") != "1") {
      leave_task_to_launcher(start_, workers_on_node(start_));
      start_.command.environment["SLURM_OVERLAP"] = "1";
      return start_.command;
    }
    return with_nodes(start_);
  }

  LauncherStart start_;
  const spec::Launcher& launcher_;
  const LaunchContext& context_;
  const plan::Place& place_;
  bool direct_;
  std::optional<Arrivals> arrivals_;
};

// The other ranks would wait for this one, and a script may hide its status from srun.
void end_other_ranks(const LaunchContext& context, const InputError& error) {
  if (context.supervised) return protocol::report_failure_to_agent(error.what(), true);
  // srun ends the step when the first task has refused.
  std::signal(SIGTERM, SIG_IGN);
  const bool alike = dynamic_cast<const RefusalInEveryTask*>(&error) != nullptr;
  if (alike || context.place.size == 1 || !process::find_program("scancel")) return;
  log_line(error.what());
  // With SIGKILL, since a torchrun that waits for its peers answers no other signal.
  process::capture({{"scancel", context.step}});
}

}  // namespace

process::Command intercept(process::Command command, bool direct) {
  const auto context = load_context(command.environment);
  if (!context) {
    stop_watching(command.environment);
    return command;
  }
  try {
    if (spec::program_name(command.arguments.at(0)) == "srun") {
      if (!spec::needs_own_step(command.arguments) || command.environment.contains("SLURM_OVERLAP"))
        return command;
      // This srun is not the user's, but that of an mpirun that sgang has not seen start.
      if (std::ranges::any_of(command.arguments, [](const std::string& word) {
            return spec::is_one_of("orted prted hydra_pmi_proxy", spec::program_name(word));
          })) {
        throw InputError("mpirun runs in each rank, and would wait for ever; set launch: once");
      }
      throw InputError("{}", spec::srun_in_rank);
    }
    auto launcher =
        spec::find_launcher(command.arguments, launcher_setting(*context, command.environment));
    if (!launcher || launcher->only_prints()) {
      stop_watching(command.environment);
      return command;
    }
    const bool expected =
        direct || context->per_node || context->once || !context->launchers.empty();
    process::Command result =
        Interception({command, *context, *std::move(launcher), expected}, direct).decide();
    plan::note_added_variables(command.environment, result.environment);
    return result;
  } catch (const InputError& error) {
    end_other_ranks(*context, error);
    throw;
  }
}

}  // namespace sgang::rank
