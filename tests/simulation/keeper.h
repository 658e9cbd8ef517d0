#pragma once

#include "launcher/supervisor/core/core.h"
#include "network.h"

namespace sgang::simulation {

struct BatchJob;

// A batch script: the keeper, and the loop of the supervisor that it has now. The core is the real
// one.
class Keeper {
 public:
  Keeper(World& world, BatchJob& job);

  int node() const { return node_; }
  BatchJob& job() const { return job_; }
  bool alive() const { return alive_; }
  bool has_supervisor() const { return core_ != nullptr; }
  // As of the last turn.
  const supervisor::Snapshot* snapshot() const { return snapshot_ ? &*snapshot_ : nullptr; }
  bool superseded() const;
  int launches_of_all = 0;  // the ranks

  void accept(Link& link) { links_.push_back(&link); }
  void receive(Link& link, const SharedMessage& message);
  void signal(int number);
  void task_ended(uint64_t launch);
  void read_record(bool asked_for);
  // At once, or before it has carried out all the actions of some turn.
  void kill_supervisor();
  void kill(bool with_node);

 private:
  void start_supervisor();
  void end_supervisor();
  void exit(int code);
  void post(supervisor::Event event);
  void turn();
  // Only for as long as this supervisor lives.
  void after(Ms delay, std::function<void()> work);
  void in_background(std::function<void(Fiber&)> work);
  void ask_slurm(std::function<void()> effect, std::function<void(bool answered)> then);
  void start_step(uint64_t launch, const std::vector<int>& nodes);
  void write_record();
  Link* link_of(supervisor::AgentId agent);

  void act(const supervisor::action::Send& send);
  void act(const supervisor::action::StartProgram& order);
  void act(const supervisor::action::Drop& drop);
  void act(const supervisor::action::Launch& launch);
  void act(const supervisor::action::LaunchOne& launch);
  void act(const supervisor::action::EndLaunches& end);
  void act(const supervisor::action::ProbeNodes& probe);
  void act(const supervisor::action::QueryJob& query);
  void act(const supervisor::action::KeepNodes& keep);
  void act(const supervisor::action::SubmitJoiners& submit);
  void act(const supervisor::action::CountJoiners& count);
  void act(const supervisor::action::CancelJoiners& cancel);
  void act(const supervisor::action::Prepare& prepare);
  void act(const supervisor::action::InterruptHook&) {}
  void act(const supervisor::action::TearDown& order);
  void act(const supervisor::action::Log& log);
  void act(const supervisor::action::Publish& publish);
  void act(const supervisor::action::ReadRequest& read);
  void act(const supervisor::action::ClearSuspendRequest& clear);
  void act(const supervisor::action::ForgetContact& forget);
  void act(const supervisor::action::Requeue& requeue);
  void act(const supervisor::action::Move& move);
  void act(const supervisor::action::CancelJob& cancel);
  void act(const supervisor::action::Exit& exit);

  World& world_;
  BatchJob& job_;
  int node_;
  supervisor::Allocation allocation_;
  std::vector<int> nodes_;
  bool alive_ = true;
  int last_signal_ = 0;
  std::optional<supervisor::Snapshot> snapshot_;
  std::vector<Link*> links_;
  Fiber* waiting_ = nullptr;  // for its turn

  // Of the present supervisor.
  int life_ = 0;
  std::unique_ptr<supervisor::Core> core_;
  std::vector<supervisor::Event> events_;
  std::vector<supervisor::Action> actions_;
  Ms next_turn_ = -1;
  bool doomed_ = false;
  std::set<uint64_t> sruns_;
  std::vector<Fiber*> threads_;
  int requests_ = 0;  // to Slurm, unanswered
  std::optional<int> exit_code_;
  store::Request request_;
  std::optional<store::Status> unwritten_;
  std::optional<Ms> failing_since_;
  bool flush_ = false;
  bool outage_ = false;
  bool retrying_ = false;
  bool told_superseded_ = false;
};

}  // namespace sgang::simulation
