#pragma once

#include <future>
#include <map>
#include <set>

#include "base/clock.h"
#include "launcher/plan/plan.h"
#include "launcher/slurm/client.h"
#include "launcher/supervisor/hooks.h"
#include "launcher/supervisor/input.h"
#include "launcher/supervisor/roll_call.h"

namespace sgang::supervisor {

// The supervisor's dealings with Slurm while the job runs. Requests to slurmctld are made in the
// background, since it may take minutes to answer.
class Allocation {
 public:
  Allocation(const spec::JobSpec& job, Journal& journal, const Hooks& hooks, store::Contact contact,
             bool foreground);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  slurm::JobId id() const { return id_; }
  // How many ranks it has room for.
  int ranks() const;
  // srun's --mpi for the job's programs, or empty for the site's default.
  std::string mpi() const;

  // In hexadecimal, what `setup` exported, where the job keeps srun from passing it on.
  std::string exports_for_agents() const;

  // Starts an agent for each task of a step, and returns the launch's number.
  uint64_t launch(const plan::Step& step);
  // The launches whose srun has ended since the last call.
  std::map<uint64_t, process::Exit> reap();
  bool launches_running() const { return !sruns_.empty(); }
  void end_launches();
  // Starts a RollCall, and is then called until it gives the answer.
  std::optional<std::vector<std::string>> absent_nodes();

  // Takes in the answers that have come, and asks again where it is time to.
  void tick();
  // True from `restart.grace` before the time limit, or a quarter of the limit if that is less.
  bool time_is_short() const { return time_is_short_; }

  // Keeps enough joining jobs in the queue to bring `missing` more replicas.
  void seek_joiners(int missing, const std::string& partition, const std::string& own_address,
                    const std::function<std::vector<std::string>()>& avoided);
  void joiner_arrived();
  void cancel_joiners();
  // Gives back every node but these and the batch host.
  void keep_only(std::set<std::string> nodes);
  bool shrunk() const { return !kept_.empty(); }
  bool gave_back(const std::string& node) const { return shrunk() && !kept_.contains(node); }

 private:
  process::Environment step_environment() const;
  Duration next_pause();
  void recount_joiners();
  void in_background(std::function<void()> call);

  const spec::JobSpec& job_;
  Journal& journal_;
  const Hooks& hooks_;
  store::Contact contact_;
  bool pty_;
  Input input_;
  slurm::JobId id_;
  std::map<uint64_t, pid_t> sruns_;
  std::optional<RollCall> roll_call_;
  std::set<std::string> kept_;

  std::future<std::optional<slurm::JobInfo>> info_;
  Clock::time_point next_query_ = Clock::now();
  std::optional<Clock::time_point> warning_at_;
  bool time_is_short_ = false;

  std::future<uint64_t> joiner_array_;
  int joiners_queued_ = 0;
  std::future<int> joiners_waiting_;
  Clock::time_point next_recount_;
  Duration pause_{};
  std::string joiner_partition_;
  Clock::time_point next_joiners_ = Clock::now();
  std::vector<std::future<void>> calls_;
};

}  // namespace sgang::supervisor
