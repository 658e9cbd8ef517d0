#pragma once

#include "engine/strategy/servers.h"
#include "engine/train/tasks.h"

namespace sgang::engine {

// Steps under `strategy: ps`. The first server leads: it hands tasks to whichever workers are free,
// and tells the other servers whose gradient to take and when to commit, so that all servers pass
// through the same versions. Between stretches of this, no task is open, and the ranks act together
// as under any other strategy.
class Serving {
 public:
  struct Hooks {
    // Runs the model on a task, with this factor in its loss.
    std::function<Score(const Task&, double loss_scale)> compute;
    // On the leader, after each step.
    std::function<void(size_t samples, const Score&, double lr)> stepped;
  };

  Serving(const Course& course, ParameterServers& strategy, Hooks hooks)
      : course_(course), strategy_(strategy), hooks_(std::move(hooks)) {}

  int leader() const { return strategy_.servers().empty() ? 0 : strategy_.servers().front(); }
  // Whether there are both servers and workers.
  bool able() const { return !strategy_.servers().empty() && !strategy_.workers().empty(); }

  void begin_generation(Session& session);
  // Finishes the open tasks, and goes on to step `until` unless the leader has reason to stop
  // sooner. Every worker then has the latest weights. False if tasks are left open for want of a
  // worker.
  bool run(uint64_t until);

 private:
  // From the leader to a worker or to another server.
  struct Order {
    enum class Kind : uint8_t { rest, compute, push, send_weights, take_term, commit };
    Kind kind = Kind::rest;
    bool pull = false;  // before it rests or computes
    int worker = 0;
    uint64_t term = 0;
    Task task;
    double loss_scale = 1;
    double lr = 0;
  };
  struct Worker {
    std::optional<uint64_t> version;  // of the weights that it has
    double loss_scale = 1;
    std::optional<comm::Ticket> computing;
    bool done = false;
    Score score;
  };

  void work();
  void follow();
  void obey(const Order& order);
  void lead(uint64_t until);
  void hand_out(uint64_t until);
  void send_to(int worker, Order order);
  void await_a_worker();
  bool accept_a_gradient();
  void command(const Order& order);
  void tell(int rank, const Order& order);
  Order hear();
  const checkpoint::Progress& progress() const { return session_->progress(); }

  const Course& course_;
  const ServersConfig& config_ = course_.config.ps;
  ParameterServers& strategy_;
  Hooks hooks_;
  Session* session_ = nullptr;
  Order message_;
  Score score_;  // a worker's last, or on the leader, the step's so far

  TaskQueue queue_{course_};
  std::map<int, Worker> workers_;
  std::deque<int> free_;
  uint64_t terms_taken_ = 0;
  uint64_t too_stale_ = 0;
};

}  // namespace sgang::engine
