#pragma once

// What a seed stands for: a job, a cluster, and the faults and commands that come to them.

#include "launcher/job/job_spec.h"
#include "scheduler.h"

namespace sgang::simulation {

enum class ProgramKind : uint8_t {
  engine,   // each rank has the whole state
  sharded,  // the engine under ZeRO or with servers: a death costs the steps since the checkpoint
  run,      // a script with sgang.Run
  restarting_run,  // one that declares that it cannot recover in place
  horovod,         // it asks for one generation, and cannot survive a death
  plain,           // it never connects, and saves by itself when it is warned
  rescued,         // it hands its state to its agent, unless it is killed
};

enum class FaultKind : uint8_t {
  kill,        // a program, by SIGKILL
  crash,       // a program fails, and its peers may exit before it has
  fatal,       // a program reports an error that no restart would cure
  freeze,      // a program is stopped
  hang,        // a program beats, and does nothing else
  kill_agent,  //
  kill_node,   //
  cut_node,    // for a while
  break_link,  // a generation breaks with no rank to blame
  takeover,    // the supervisor dies, perhaps between two actions
  preempt,     // the job's own allocation
  preempt_joiner,
  slow_slurm,        // for a while
  failing_slurm,     // for a while; some of the calls that fail take effect
  full_home,         // for a while
  full_checkpoints,  // for a while
  lose_checkpoints,
  scancel,
  cancel,
  suspend,
  resume,
  scale,
  number_of_kinds,
};
std::string_view name_of(FaultKind kind);

struct Fault {
  Ms time = 0;
  FaultKind kind = FaultKind::kill;
  Ms duration = 0;
};

struct Scenario {
  spec::JobSpec job;
  ProgramKind program = ProgramKind::engine;
  uint64_t steps = 0;
  uint64_t save_every = 0;
  Ms step_time = 0;
  uint64_t raises_after =
      0;                // a rescued script raises this many steps after each start; 0 for never
  bool staged = false;  // its command begins with a stage that needs all the ranks

  int nodes = 0;
  int nodes_at_first = 0;  // that an elastic job is given
  bool pmix = false;
  Ms time_limit = 0;
  Ms grace_time = 0;  // Slurm's, in a preemption
  Ms kill_wait = 0;
  bool preemption_requeues = true;
  bool steps_start_in_grace = true;
  bool cut_nodes_keep_the_disk = false;
  bool commands_see_the_lock = false;  // and need not go by the heartbeat

  std::vector<Fault> faults;  // in the order of their times

  static Scenario draw(Random& random);
  bool in_place() const { return program <= ProgramKind::run; }
  bool reports_steps() const { return program <= ProgramKind::restarting_run; }
  bool rescued() const { return program == ProgramKind::rescued; }
  std::string text() const;
};

}  // namespace sgang::simulation
