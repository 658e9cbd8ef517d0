#pragma once

// Slurm, as it behaves under `sbatch --no-kill` and `srun --no-kill`.

#include <deque>
#include <set>

#include "launcher/queue/state/job_access.h"
#include "network.h"

namespace sgang::simulation {

struct BatchJob {
  enum class State : uint8_t { pending, running, completing, ended };

  uint64_t id = 0;
  uint64_t array = 0;  // of a joining job
  State state = State::pending;
  std::string outcome;  // once it is completing; empty if it is being requeued
  bool held = false;
  int restarts = 0;
  std::set<int> excluded;
  Ms earliest = 0;

  // Of its present run.
  int run = 0;
  std::vector<int> nodes;  // the first is the batch host
  Ms started = 0;
  std::optional<Ms> preempted;
  Ms ended = 0;
  bool past_kill_wait = false;
  std::set<int> unsignalled;  // nodes that have been out of reach since it began to complete
  Keeper* keeper = nullptr;
  std::vector<Agent*> tasks;
};

class Slurm {
 public:
  // How long it takes to notice a dead node. Shorter than the default, to keep schedules short.
  static constexpr Ms node_timeout = 60'000;

  explicit Slurm(World& world) : world_(world) {}

  // What becomes of one request from that node.
  struct Fate {
    Ms before = 0;  // it takes effect, if it does
    Ms after = 0;   // the answer then comes
    bool takes_effect = true;
    bool answered = true;
  };
  Fate fate_of_request(int node);
  Ms slow_until = 0;
  Ms failing_until = 0;

  // Nothing if too few nodes are left.
  std::optional<uint64_t> submit(const queue::Avoid& avoid);
  uint64_t submit_joiners(int count, const std::vector<std::string>& avoided);
  slurm::JobInfo query(uint64_t id) const;
  void cancel(uint64_t id);
  void cancel_array(uint64_t array, bool only_waiting);
  int count_waiting(const std::vector<uint64_t>& arrays) const;
  void hold(uint64_t id, bool held);
  // False if it refuses.
  bool requeue(uint64_t id, bool hold, bool only_if_running);
  void keep_only(BatchJob& job, const std::vector<std::string>& nodes);
  void preempt(BatchJob& job);

  // From the job's processes, and from the network.
  void script_ended(BatchJob& job, int code);
  void task_ended(BatchJob& job);
  void notice_later(int node);
  void node_is_back();

  std::deque<BatchJob> jobs;

 private:
  BatchJob& add(const std::vector<std::string>& avoided);
  void schedule_soon();
  void schedule();
  std::vector<int> free_nodes_for(const BatchJob& job) const;
  void start(BatchJob& job, std::vector<int> nodes);
  void terminate(BatchJob& job, std::string outcome);
  void signal_nodes(BatchJob& job);
  void try_to_complete(BatchJob& job);
  void notice(int node);

  World& world_;
  std::set<int> down_;
  bool scheduling_ = false;
};

}  // namespace sgang::simulation
