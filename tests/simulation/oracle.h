#pragma once

#include "comm/protocol/messages.h"
#include "launcher/store/status.h"
#include "program.h"
#include "scenario.h"

namespace sgang::simulation {

// Knows what has really happened, and fails the schedule where sgang breaks a promise:
//
//   - No committed step is lost, unless a fault has taken every copy of it.
//   - No job runs twice: not beside itself, not after it has ended, and not while it is suspended.
//   - A rescued script never runs beside its earlier attempt, loses no step to a single kill or to
//   a
//     stop, and is not started again and again after its own errors.
//   - The recorded state is true, and a job fails only for a cause that it has had.
//   - Once the faults stop, the job ends, and leaves nothing in the queue.
class Oracle {
 public:
  explicit Oracle(World& world) : world_(world) {}

  void inflicted(FaultKind kind, const Program* victim);
  void command_begins(FaultKind command);
  void command_succeeds(FaultKind command);
  void supervisor_died() { last_takeover_ = now(); }
  void keeper_was_killed() { keeper_killed_ = true; }
  // It has refused a step, or handed out a dead node.
  void slurm_held_up_the_job() { ++refused_steps_; }
  void verdict_was_not_recorded() { unrecorded_ = true; }
  void save_has_failed() { save_failed_ = true; }

  void program_starts(const Program& program);
  void issued(const Program& program, const protocol::Issue& issue);
  void generation_begins(const Generation& generation, uint64_t step);
  void takes_up(const Program& program, uint64_t step);
  void commits(const Program& program, uint64_t step);
  void loses_state(const Program& program, Death how);
  void agent_is_ended(const Agent& agent);
  void raises(const Program& program);
  void loop_is_finished() { loop_finished_ = true; }
  void work_is_done() { done_ = true; }

  void noted(const std::string& text);
  void recorded(const store::Status& status);
  void shown(const store::Status& status);
  void ended(const store::Status& outcome);

 private:
  Ms now() const;
  int count(FaultKind kind) const { return inflicted_[static_cast<size_t>(kind)]; }
  bool was_cut_off(const Program& program) const;
  bool must_keep_every_step(const Program& program) const;
  bool may_fail(const std::string& reason) const;

  World& world_;
  std::array<int, static_cast<size_t>(FaultKind::number_of_kinds)> inflicted_{};
  int faults_of_rank_zero_ = 0;
  bool fatal_with_state_ = false;  // the others then have the state that led to the error
  Ms last_takeover_ = -1;
  bool keeper_killed_ = false;
  int refused_steps_ = 0;
  bool unrecorded_ = false;
  bool save_failed_ = false;

  int raised_ = 0;
  std::map<const Keeper*, int> raised_under_;
  uint64_t highest_step_ = 0;
  uint64_t recorded_saved_step_ = 0;
  bool loop_finished_ = false;
  bool done_ = false;
  std::optional<store::State> end_;  // once the record or a command has shown one
  bool suspended_ = false;
};

}  // namespace sgang::simulation
