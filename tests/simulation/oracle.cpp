#include "world.h"

namespace sgang::simulation {

using store::State;
using supervisor::Stage;

Ms Oracle::now() const { return world_.clock.now(); }

void Oracle::inflicted(FaultKind kind, const Program* victim) {
  ++inflicted_[static_cast<size_t>(kind)];
  fatal_with_state_ |= kind == FaultKind::fatal && victim->has_state;
  if (victim != nullptr && victim->slot == 0) ++faults_of_rank_zero_;
}

void Oracle::command_begins(FaultKind command) {
  if (command == FaultKind::resume) suspended_ = false;
}

void Oracle::command_succeeds(FaultKind command) {
  if (command == FaultKind::suspend) suspended_ = true;
  if (command == FaultKind::cancel && !end_) end_ = State::Cancelled;
}

// From its supervisor, at some time in its life.
bool Oracle::was_cut_off(const Program& program) const {
  return world_.network.was_cut_since(program.node(), program.started) ||
         world_.network.was_cut_since(program.keeper().node(), program.started);
}

void Oracle::program_starts(const Program& program) {
  // A Start may have been on its way, or have come from a supervisor that cannot see the record.
  const bool informed =
      program.keeper().alive() && program.keeper().snapshot() != nullptr &&
      program.keeper().snapshot()->state.stage == Stage::running &&
      !world_.network.was_cut_since(program.keeper().node(), program.keeper().job().started) &&
      !was_cut_off(program);
  if (end_ && informed) world_.fail("a rank starts after the job has ended as {}", name_of(*end_));
  if (suspended_ && informed) world_.fail("a rank starts while the job is suspended");
  if (!world_.scenario.rescued()) return;
  for (const Program& other : world_.programs) {
    if (other.alive() && other.attempt != program.attempt && &other.keeper() == &program.keeper() &&
        other.launch_of_all == program.launch_of_all && !was_cut_off(other) &&
        !was_cut_off(program)) {
      world_.fail("member {} starts beside member {} of an earlier attempt", program.member,
                  other.member);
    }
  }
}

void Oracle::agent_is_ended(const Agent& agent) {
  const Keeper& keeper = agent.keeper();
  const Ms since = keeper.job().started;
  if (agent.held_step() <= world_.disk.checkpoint || keeper.superseded() ||
      world_.network.was_cut_since(agent.node(), since) ||
      world_.network.was_cut_since(keeper.node(), since)) {
    return;
  }
  world_.fail("the supervisor has ended an agent that had yet to save step {}", agent.held_step());
}

void Oracle::raises(const Program& program) {
  ++raised_;
  // A fault that comes with an error may take the blame for it.
  if (++raised_under_[&program.keeper()] >
      world_.scenario.job.restart.max + 1 + world_.faults_inflicted)
    world_.fail("a script that keeps raising is started again and again");
}

bool Oracle::must_keep_every_step(const Program& program) const {
  using enum FaultKind;
  const int deaths = count(kill) + count(freeze);
  const int others = count(kill_agent) + count(kill_node) + count(cut_node) + count(preempt) +
                     count(lose_checkpoints);
  // Slurm's time limit does not wait for a slow save.
  return world_.scenario.rescued() &&
         deaths < std::min<int>(2, std::ssize(program.generation->members)) && others == 0 &&
         !save_failed_ && world_.scenario.time_limit >= 60'000;
}

void Oracle::issued(const Program& program, const protocol::Issue& issue) {
  if (issue.rank != program.slot && program.slot < issue.size && world_.scenario.job.servers() == 0)
    world_.fail("the member in slot {} has been given rank {}", program.slot, issue.rank);
  const supervisor::Snapshot& snapshot = *program.keeper().snapshot();
  // An agent that dies before it has reported cannot be told from a dead node.
  const int agents = count(FaultKind::kill_agent);
  const bool agent_unseen = agents > 1 || (agents == 1 && last_takeover_ >= 0);
  const bool replacement_can_come = count(FaultKind::kill_node) + count(FaultKind::cut_node) == 0 &&
                                    count(FaultKind::slow_slurm) == 0 && refused_steps_ == 0 &&
                                    !agent_unseen && count(FaultKind::preempt) == 0 &&
                                    faults_of_rank_zero_ + agents <= 3 &&
                                    count(FaultKind::lose_checkpoints) == 0 && !save_failed_;
  if (issue.rank == 0 && program.slot != 0 && !world_.scenario.job.train &&
      snapshot.state.stage == Stage::running && replacement_can_come &&
      program.keeper().job().state == BatchJob::State::running) {
    world_.fail("a survivor has become rank 0, though a replacement could come");
  }
}

void Oracle::generation_begins(const Generation& generation, uint64_t step) {
  if (world_.scenario.program == ProgramKind::sharded || !world_.scenario.in_place()) return;
  // An Issue may arrive after its members have been evicted.
  if (generation.number < generation.keeper->snapshot()->status.ledger.generation &&
      std::ranges::all_of(
          generation.members, [&](const Program* one) { return was_cut_off(*one); }))
    return;
  for (const Program& other : world_.programs) {
    if (other.healthy() && other.has_state && other.step > step && !was_cut_off(other) &&
        &other.keeper() == generation.keeper) {
      world_.fail("generation {} begins at step {} without member {}, which is at step {}",
                  generation.number, step, other.member, other.step);
    }
  }
}

void Oracle::takes_up(const Program& program, uint64_t step) {
  // The rank that was killed may have been one step ahead.
  const uint64_t lead = count(FaultKind::kill) + count(FaultKind::freeze);
  if (must_keep_every_step(program) && step + lead < highest_step_)
    world_.fail("the script goes on from step {}, and had reached step {}", step, highest_step_);
  // An agent that holds nothing cannot tell that checkpoints have vanished.
  if (world_.scenario.rescued() && count(FaultKind::lose_checkpoints) > 0) return;
  // A supervisor that is cut off does not know what its successor has saved.
  const bool informed = !program.keeper().superseded() && !was_cut_off(program);
  // Without the keys for sgang.Run, whatever follows a loop may have checkpoints of its own.
  const bool followed = world_.scenario.job.takes_steps() ||
                        (program.keeper().snapshot()->status.ledger.takes_steps && !loop_finished_);
  if (step == 0 && recorded_saved_step_ > 0 && informed && followed)
    world_.fail("the job starts from step 0 after it has saved");
}

void Oracle::commits(const Program& program, uint64_t step) {
  highest_step_ = std::max(highest_step_, step);
  if (program.rank != 0) return;
  for (const Program& other : world_.programs) {
    if (!other.healthy() || !other.has_state || other.generation == program.generation) continue;
    const bool same_launch =
        &other.keeper() == &program.keeper() && other.launch_of_all == program.launch_of_all;
    // The members of one launch leave a generation one by one.
    if (same_launch) continue;
    // One that takes steps through sgang does nothing more once its generation has broken.
    if (world_.scenario.in_place() && (other.generation == nullptr || other.generation->broken))
      continue;
    // Slurm has left its supervisor no time to wait for a node that is cut off, or a joining job.
    const supervisor::JobState& old = other.keeper().snapshot()->state;
    if ((old.terminated || keeper_killed_) && (was_cut_off(other) || other.in_joining_job()))
      continue;
    // No one can tell a batch host that is cut off to stop its own ranks.
    if (world_.network.was_cut_since(other.keeper().node(), other.started)) continue;
    if (world_.network.was_cut_since(program.keeper().node(), program.started)) continue;
    world_.fail(
        "the job runs twice: member {} takes step {} while member {} of another launch lives",
        program.member, step, other.member);
  }
}

void Oracle::loses_state(const Program& program, Death how) {
  const Scenario& scenario = world_.scenario;
  if (!scenario.in_place() || !program.has_state || program.step <= world_.disk.checkpoint) return;
  if (how == Death::by_lease && program.keeper().alive() && !was_cut_off(program))
    world_.fail("an agent has given up on a supervisor that was there");
  if (how != Death::by_supervisor || !program.healthy() || was_cut_off(program)) return;
  // A batch host that was cut off has been given up for dead, and the job goes on from its
  // checkpoint.
  const Keeper& keeper = program.keeper();
  if (keeper.superseded() && world_.network.was_cut_since(keeper.node(), keeper.job().started))
    return;

  if (scenario.program == ProgramKind::sharded) {
    if (program.generation == nullptr || program.generation->broken) return;
    for (const Program* member : program.generation->members) {
      if (member == nullptr || !member->healthy() || was_cut_off(*member)) return;
    }
  } else {
    for (const Program& other : world_.programs) {
      if (&other != &program && other.healthy() && other.has_state && other.step >= program.step)
        return;
    }
  }
  const supervisor::JobState& state = program.keeper().snapshot()->state;
  // Until restart.stall has passed, a hang cannot be told from a long step or a slow save. Once the
  // generation has broken, restart.silence is enough.
  const Ms patience = Duration(scenario.job.restart.silence + 2s).count();
  const bool hang_too_recent =
      count(FaultKind::hang) > 0 &&
      (program.generation != nullptr || now() - std::max(program.asked, last_takeover_) < patience);
  // The rank that saves alone may be one step behind another.
  const bool saves_alone =
      state.ending && state.ending->reason.starts_with("the ranks cannot reach") &&
      std::ranges::any_of(world_.programs, [&](const Program& other) {
        return &other != &program && other.has_state && other.step + 1 == program.step;
      });
  const bool excused = !state.formed || saves_alone || hang_too_recent || fatal_with_state_ ||
                       save_failed_ || count(FaultKind::lose_checkpoints) > 0;
  if (!excused) {
    world_.fail("step {} is lost: the supervisor has ended member {}, the last that had it",
                program.step, program.member);
  }
}

// A rank that has only lost its peer is to blame only if nothing is known of that peer.
void Oracle::noted(const std::string& text) {
  const int unseen = count(FaultKind::kill_node) + count(FaultKind::cut_node) +
                     count(FaultKind::break_link) + count(FaultKind::freeze);
  if (unseen == 0 && last_takeover_ < 0 && text.find("closed by peer") != std::string::npos)
    world_.fail("the wrong rank is blamed: {}", text);
}

void Oracle::recorded(const store::Status& status) {
  if (status.step > highest_step_)
    world_.fail("the record has step {}, which no rank took", status.step);
  if (status.saved_step.value_or(0) > world_.disk.checkpoint &&
      count(FaultKind::lose_checkpoints) == 0)
    world_.fail("the record has a checkpoint of step {}, and there is none", *status.saved_step);
  recorded_saved_step_ = status.saved_step.value_or(0);
  shown(status);
}

void Oracle::shown(const store::Status& status) {
  if (status.state == State::Succeeded && !done_)
    world_.fail("it is Succeeded with its work not done");
  if (status.state == State::Cancelled && count(FaultKind::cancel) + count(FaultKind::scancel) == 0)
    world_.fail("it is Cancelled, and no one has cancelled it: {}", status.reason);
  if (status.state == State::Failed && !may_fail(status.reason))
    world_.fail("it has failed for too little cause: {}", status.reason);
  if (store::has_ended(status.state)) end_ = status.state;
}

bool Oracle::may_fail(const std::string& reason) const {
  using enum FaultKind;
  const auto says = [&](const char* words) { return reason.find(words) != std::string::npos; };
  const int unseen_agents = last_takeover_ >= 0 || count(kill_agent) > 1 ? count(kill_agent) : 0;
  const int nodes = count(kill_node) + count(cut_node) + unseen_agents;
  const int failures = count(kill) + count(crash) + count(freeze) + count(hang) +
                       count(kill_agent) + count(break_link) + raised_;
  if (says("bad input")) return count(fatal) > 0;
  if (says("vanished")) return count(lose_checkpoints) > 0;
  if (says("cannot save") || says("cannot write")) return save_failed_;
  // Only where no supervisor could say what became of it.
  if (says("Slurm ended the job") || says("killed before"))
    return keeper_killed_ || unrecorded_ || nodes + count(failing_slurm) > 0;
  if (says("no progress since")) {
    return nodes > 0 || refused_steps_ > 0 || world_.scenario.time_limit < 60'000 ||
           count(slow_slurm) > 0;
  }
  if (says("deadline")) return world_.scenario.job.deadline.has_value();
  const spec::Restart& restart = world_.scenario.job.restart;
  if (restart.policy == spec::RestartPolicy::exit_code && failures + nodes + count(fatal) > 0)
    return true;
  // A node that is lost counts as it goes, and again where the batch host's loss is counted by an
  // agent.
  const int counted = failures + count(fatal) + 2 * nodes + count(preempt_joiner) + refused_steps_;
  return save_failed_ || counted > (restart.policy == spec::RestartPolicy::never ? 0 : restart.max);
}

void Oracle::ended(const store::Status& outcome) {
  for (const BatchJob& job : world_.slurm.jobs) {
    // A request to cancel one that is held may have failed, and the user been told.
    if (job.state != BatchJob::State::ended && !(job.held && count(FaultKind::failing_slurm) > 0))
      world_.fail("Slurm job {} is left in the queue", job.id);
  }
  for (const Program& program : world_.programs) {
    if (program.alive()) world_.fail("member {} is left running", program.member);
  }
  const State recorded = world_.disk.status.state;
  // A cancel can come too late, and a full disk may hide that for a while.
  const bool too_late = outcome.state == State::Cancelled && count(FaultKind::full_home) > 0;
  if (store::has_ended(recorded) && recorded != outcome.state && !too_late)
    world_.fail("it was shown as {}, and then as {}", name_of(outcome.state), name_of(recorded));
}

}  // namespace sgang::simulation
