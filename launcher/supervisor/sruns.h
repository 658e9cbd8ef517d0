#pragma once

#include <map>

#include "launcher/plan/plan.h"
#include "launcher/supervisor/core/events.h"
#include "launcher/supervisor/hooks.h"
#include "launcher/supervisor/input.h"
#include "launcher/supervisor/node_probe.h"

namespace sgang::supervisor {

// The supervisor's sruns: those that start agents, and the one that probes the nodes.
class Sruns {
 public:
  Sruns(const spec::JobSpec& job, const Allocation& allocation, const Hooks& hooks, fs::path record,
        store::Contact contact);
  Sruns(const Sruns&) = delete;
  Sruns& operator=(const Sruns&) = delete;
  ~Sruns() { end_all(); }

  void launch(const action::Launch& launch);
  void launch(const action::LaunchOne& launch);
  void probe_nodes();
  void end_all();

  // Adds SrunEnded and NodesProbed events, and passes on what has been typed.
  void check(std::vector<Event>& events);

 private:
  void start(uint64_t number, const plan::Step& step);

  const spec::JobSpec& job_;
  int ranks_;
  const Hooks& hooks_;
  fs::path record_;
  store::Contact contact_;
  bool pty_;
  Input input_;
  std::map<uint64_t, pid_t> running_;  // by launch
  std::vector<Event> failed_;          // to start at all
  std::optional<NodeProbe> probe_;
};

// Expands the paths among srun's options and makes the directories of its output, which Slurm does
// only from 23.02 on. A mistake there fails the job once, and not each of its launches.
std::optional<HookFailure> prepare_srun_files(const Hooks& hooks, bool foreground);

// srun's --mpi for the job's programs, or empty for the site's default. It may run srun to find
// out.
std::string mpi_of(const spec::JobSpec& job, process::Environment environment);

}  // namespace sgang::supervisor
