#include "launcher/supervisor/core/drain.h"

#include "base/text.h"

namespace sgang::supervisor {
namespace {

// For released agents to go, and for srun to pass on their last output.
constexpr Duration time_to_drain = 10s;

}  // namespace

void Drain::begin() {
  context_.state.stage = Stage::draining;
  context_.state.deadline = context_.now.time + time_to_drain;
  context_.status_changed = true;
  probe_ = Probe::not_asked;
  agents_.release_all();
}

void Drain::take_over() {
  not_before_ = context_.now.time + spec::Restart::time_to_terminate + 1s;
  // One that is cut off has not even heard that it is released.
  if (context_.state.agents_leaving && context_.state.stage == Stage::draining)
    agents_.fence(context_.now.time);
}

void Drain::wait_for_save() {
  JobState& state = context_.state;
  if (state.stage != Stage::draining || hurried_) return;
  const Duration patience = std::max<Duration>(time_to_drain, context_.job.restart.silence);
  // In steps of a second, so that the snapshot is not stored for each beat of each agent.
  if (state.deadline < context_.now.time + patience)
    state.deadline = context_.now.time + patience + 1s;
}

bool Drain::finished() {
  JobState& state = context_.state;
  if (!context_.reached(not_before_) || !agents_have_left()) return false;
  agents_.end_launches();
  if (!nodes_are_probed() || (must_fence() && !context_.reached(state.fenced_until))) return false;
  // A launch of all the ranks needs all the nodes.
  if (!state.ending && !(state.lost_nodes.empty() && state.kept_nodes.empty()))
    state.ending = {Ending::Kind::lost_nodes, context_.status.reason};
  return true;
}

// A job that may go on must not run beside what is left of it, and a doubtful failure may yet turn
// out to be a preemption. But once Slurm is ending the job, there is no time to wait for that.
bool Drain::must_fence() const {
  const JobState& state = context_.state;
  if (!state.ending) return true;
  const bool may_go_on = state.ending->kind > Ending::Kind::cancelled || state.ending->doubtful;
  return may_go_on && !state.terminated;
}

// A released agent that has fallen silent is taken for a lost node, as any other would be.
bool Drain::agents_have_left() {
  JobState& state = context_.state;
  // srun has the ranks' last output to pass on, but it would wait for a dead node.
  if (agents_.leaving.empty() && (!agents_.sruns_running() || !state.lost_nodes.empty()))
    return true;
  // The agents are keeping their ranks' last lines until the record can be written.
  if (context_.record_outage) state.deadline = std::max(state.deadline, context_.now.time + 2s);
  if (!context_.reached(state.deadline)) return false;
  if (!must_fence()) return true;

  const spec::Restart& restart = context_.job.restart;
  bool all_judged = true;
  for (const auto& [agent, leaving] : agents_.leaving) {
    // One that still beats is waiting for a process that is stuck in the kernel.
    if (!leaving.has_program || leaving.heard > state.deadline - time_to_drain / 2) continue;
    if (!context_.reached(leaving.heard + restart.silence)) {
      all_judged = false;
      continue;
    }
    agents_.fence(leaving.heard);
    agents_.lose_node(leaving.node);
    if (!state.ending) {
      state.ending = {Ending::Kind::lost_nodes,
                      fmt::format("{} has been silent for {}", leaving.node,
                                  spec::format_duration(restart.silence))};
    }
  }
  if (all_judged) agents_.leaving.clear();
  return all_judged;
}

// Slurm hands out a dead node until it has noticed, and one such node aborts the whole step.
bool Drain::nodes_are_probed() {
  const JobState& state = context_.state;
  if (!state.false_start || (state.ending && state.ending->kind != Ending::Kind::lost_nodes))
    return true;
  if (probe_ == Probe::not_asked) {
    probe_ = Probe::asked;
    context_.act(action::ProbeNodes{});
  }
  return probe_ == Probe::answered;
}

void Drain::on(const event::NodesProbed& probed) {
  probe_ = Probe::answered;
  std::optional<Ending>& ending = context_.state.ending;
  for (const std::string& node : probed.dead) agents_.lose_node(node);
  if (!probed.dead.empty() && (!ending || ending->kind == Ending::Kind::lost_nodes))
    ending = {Ending::Kind::lost_nodes, "Slurm cannot start a task on " + join(probed.dead, ", ")};
}

}  // namespace sgang::supervisor
