#include "launcher/supervisor/supervisor.h"

#include <fcntl.h>

#include <csignal>

#include "base/outage.h"
#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/plan/frameworks.h"
#include "launcher/plan/task.h"
#include "launcher/process/signals.h"
#include "launcher/process/stopwatch.h"
#include "launcher/queue/record_access.h"
#include "launcher/queue/state/attempt.h"
#include "launcher/queue/state/commands.h"
#include "launcher/slurm/client.h"
#include "launcher/supervisor/core/core.h"
#include "launcher/supervisor/journal.h"
#include "launcher/supervisor/preparation.h"
#include "launcher/supervisor/server.h"
#include "launcher/supervisor/slurm_requests.h"
#include "launcher/supervisor/snapshot_store.h"
#include "launcher/supervisor/sruns.h"
#include "launcher/supervisor/tensorboard.h"

namespace sgang::supervisor {
namespace {

// For what no descriptor announces, such as typed input and a write that hangs.
constexpr Duration longest_wait = 50ms;

// So that it reaches no child.
Fd from_keeper(int number) {
  ::fcntl(number, F_SETFD, FD_CLOEXEC);
  return Fd(number);
}

std::optional<std::string> take_variable(const char* name) {
  std::optional<std::string> value = get_env(name);
  ::unsetenv(name);
  return value;
}

Allocation this_allocation(const spec::JobSpec& job, slurm::JobId id, bool foreground) {
  const auto number_in = [](const char* name) {
    return to_number<int>(get_env(name).value_or("")).value_or(0);
  };
  std::vector<std::string> lists;
  while (const auto list =
             get_env(fmt::format("SLURM_JOB_NODELIST_HET_GROUP_{}", lists.size()).c_str())) {
    lists.push_back(*list);
  }
  if (lists.empty()) lists.push_back(get_env("SLURM_JOB_NODELIST").value_or("its nodes"));
  const int nodes = number_in("SLURM_JOB_NUM_NODES");
  return {.id = id,
          .node_list = join(lists, " and "),
          .batch_host = get_env("SLURMD_NODENAME").value_or(""),
          .nodes = nodes,
          .ranks = plan::ranks_in(job, nodes, number_in("SLURM_NTASKS")),
          .slurm_restarts = number_in("SLURM_RESTART_COUNT"),
          .foreground = foreground,
          .ranks_need_peers = plan::needs_peers(job)};
}

// The only loop that does I/O. It turns what happens into events for the core, and carries out the
// core's actions. It decides nothing, and leaves what may block to other threads. Only as
// TensorBoard starts and ends does it touch the record itself.
class Supervisor {
 public:
  Supervisor(store::Record record, slurm::JobId id, std::string secret)
      : record_(std::move(record)),
        submission_(outlast_outage([this] { return record_.submission(); })),
        allocation_(this_allocation(
            job_, id, outlast_outage([this] { return record_.origin(); }).foreground)),
        request_(record_.request().value_or(store::Request{})),
        core_(job_, allocation_,
              {outlast_outage([this] { return record_.status(); }), request_, record_.history()},
              snapshots_.snapshot(), now()),
        server_(from_keeper(listener_fd), std::move(secret)) {
    allow_connections(job_.ranks());
    if (core_.state().stage != Stage::preparing) {
      preparation_.adopt(core_.status().ledger.checkpoint_dir);
      queue::failure_of([this] { hooks_.keep_scratch(); });
    }
  }
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor() {
    hooks_.interrupt();
    inbox_.await_background();
  }

  int run(std::optional<int> earlier_signal) {
    std::vector<Event> events;
    // A second SIGINT means more than the first.
    if (earlier_signal && (earlier_signal != SIGINT || !core_.state().interrupted))
      events.emplace_back(event::Signalled{*earlier_signal});
    std::vector<Action> actions;
    for (;; events.clear()) {
      attempt([&] { gather(events); });
      const Now time = now();
      events.emplace_back(event::Tick{});
      for (const Event& event : events) attempt([&] { core_.handle(event, time); });
      attempt([&] { snapshots_.store(core_.take_changes(), Clock::now() - time.time); });
      core_.take_actions(actions);
      for (const Action& action : actions)
        attempt([&] { std::visit([this](const auto& one) { act(one); }, action); });
      encoded_ = {};
      if (exit_code_) return *exit_code_;
      attempt([this] { tend_tensorboard(); });
      wait();
    }
  }

 private:
  Now now() { return {stopwatch_.now(), unix_ms()}; }

  // An error fails the job in the usual way, so that the ranks save and the teardown runs. One that
  // keeps coming would never let it get that far.
  template <typename Work>
  void attempt(const Work& work) {
    constexpr int most_errors = 1000;
    try {
      work();
    } catch (const std::exception& error) {
      if (++errors_ > most_errors) throw;
      inbox_.post(event::Broke{error.what()});
    }
  }

  void wait() {
    std::array<pollfd, 3> fds{server_.interest(), signals_.interest(), inbox_.interest()};
    const Time time = stopwatch_.now();
    const auto left = std::clamp(core_.wake_at(), time, time + longest_wait) - time;
    ::poll(fds.data(), fds.size(), static_cast<int>(std::chrono::ceil<Duration>(left).count()));
  }

  // Signals first, since they explain what the agents say; and srun's end last, for the same
  // reason.
  void gather(std::vector<Event>& events) {
    for (const auto& signal : signals_.take()) {
      if (signal.number != SIGCHLD) events.emplace_back(event::Signalled{signal.number});
    }
    journal_.check();
    for (Event& event : inbox_.take()) events.push_back(std::move(event));
    server_.receive(events);
    sruns_.check(events);
  }

  void tend_tensorboard() {
    if (!job_.tensorboard || core_.state().stage == Stage::preparing) return;
    if (core_.state().stage == Stage::over) board_.reset();
    if (core_.state().ending) return;
    if (!board_) board_.emplace(job_, record_, core_.status().ledger, hooks_.environment(), inbox_);
    board_->check();
  }

  void act(const action::Send& send) {
    if (encoded_.first != send.message)
      encoded_ = {send.message, protocol::Channel::line_of(*send.message)};
    server_.send(send.agent, encoded_.second);
  }
  void act(const action::StartProgram& order) {
    if (!start_) {
      start_ = {
          .echo = echo_, .record = record_.path(), .job = spec::encode_submission(submission_)};
      if (spec::find_option(job_.srun, "export") != nullptr) {
        start_->exports =
            to_hex(plan::changes_between(process::current_environment(), hooks_.environment()));
      }
    }
    protocol::Start start = *order.start;
    std::tie(start.echo, start.record, start.job, start.exports) =
        std::tie(start_->echo, start_->record, start_->job, start_->exports);
    server_.send(order.agent, protocol::Channel::line_of(std::move(start)));
  }
  void act(const action::Drop& drop) { server_.drop(drop.agent); }

  void act(const action::Launch& launch) { sruns_.launch(launch); }
  void act(const action::LaunchOne& launch) { sruns_.launch(launch); }
  void act(const action::EndLaunches&) { sruns_.end_all(); }
  void act(const action::ProbeNodes&) { sruns_.probe_nodes(); }

  template <typename Request>
    requires requires(SlurmRequests slurm, Request request) { slurm.make(request); }
  void act(const Request& request) {
    slurm_.make(request);
  }
  void act(const action::Move& move) { slurm_.make(move, core_.status().ledger); }

  void act(const action::Prepare& prepare) {
    hooks_.reset(core_.status().restarts);
    inbox_.in_background([this, prepare, ledger = core_.status().ledger] {
      event::Prepared prepared;
      try {
        prepared.failure = preparation_.prepare(prepare.again, ledger);
        if (!prepared.failure)
          prepared.failure = prepare_srun_files(hooks_, allocation_.foreground);
        if (!prepared.failure) prepared.mpi = mpi_of(job_, hooks_.environment());
      } catch (const std::exception& error) {
        prepared.failure = {error.what(), exit_failure};
      }
      inbox_.post(std::move(prepared));
    });
  }
  void act(const action::InterruptHook&) { hooks_.interrupt(); }
  void act(const action::TearDown& order) {
    board_.reset();
    hooks_.reset(core_.status().restarts);
    inbox_.in_background([this, order, ledger = core_.status().ledger] {
      event::TornDown torn_down;
      try {
        torn_down = preparation_.tear_down(order, ledger);
      } catch (const std::exception& error) {
        torn_down.failures.push_back({error.what(), exit_failure});
      }
      inbox_.post(std::move(torn_down));
    });
  }

  void act(const action::Log& log) {
    if (echo_) log_line("sgang: " + log.text);
    journal_.log(log.text);
  }
  void act(const action::Publish& publish) {
    journal_.publish(core_.status(), core_.take_history(), publish.flush);
  }
  void act(const action::ReadRequest&) { journal_.read_request(); }
  void act(const action::ForgetContact&) {
    inbox_.in_background([this] { record_.forget_contact(); });
  }
  void act(const action::ClearSuspendRequest&) {
    inbox_.in_background([this] {
      outlast_outage([this] {
        queue::RecordAccess access(record_);
        queue::clear_suspend_request(access, allocation_.id);
      });
    });
  }
  void act(const action::Exit& exit) {
    if (!exit.message.empty()) log_line("sgang: " + exit.message);
    exit_code_ = exit.code;
  }

  process::Signals signals_{SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGUSR1};
  store::Record record_;
  spec::Submission submission_;
  const spec::JobSpec& job_ = submission_.job;
  Allocation allocation_;
  // The ranks' output and the job's story also go to the supervisor's own streams.
  bool echo_ = allocation_.foreground || job_.slurm_option("output") != nullptr ||
               spec::find_option(job_.srun, "output") != nullptr ||
               spec::find_option(job_.srun, "error") != nullptr;
  SnapshotStore snapshots_{{from_keeper(snapshot_fds[0]), from_keeper(snapshot_fds[1])}};
  process::Stopwatch stopwatch_{snapshots_.lag()};
  store::Request request_;
  Core core_;
  uint64_t number_ = core_.status().ledger.supervisors;

  Inbox inbox_;
  Server server_;
  store::Contact contact_{.port = server_.port(), .secret = server_.secret()};
  Journal journal_{record_, allocation_.id, number_, request_, inbox_};
  Hooks hooks_{job_, record_, number_, echo_, from_keeper(kept_exports_fd), inbox_};
  Preparation preparation_{submission_, record_, hooks_, inbox_};
  Sruns sruns_{job_, allocation_, hooks_, record_.path(), contact_};
  SlurmRequests slurm_{job_, record_, allocation_.id, contact_, hooks_, inbox_};
  std::optional<TensorBoard> board_;

  std::optional<protocol::Start> start_;                       // what is the same for every rank
  std::pair<SharedMessage, protocol::Channel::Line> encoded_;  // the last message sent
  int errors_ = 0;
  std::optional<int> exit_code_;
};

}  // namespace

int supervise(const store::Record& record) {
  const auto id = slurm::current_job();
  if (!id) throw InputError("a supervisor runs inside a Slurm allocation");
  // So that it reaches no command but srun, which is handed it.
  const auto secret = take_variable(protocol::variables::secret);
  if (!secret) throw InputError("`sgang supervise` is started by `sgang submit` and `run`");
  const auto signal = to_number<int>(take_variable(signal_variable).value_or(""));
  // Slurm may have been told to pass on no variables.
  ::setenv("SGANG_HOME", record.path().parent_path().parent_path().parent_path().c_str(), 0);
  return Supervisor(record, *id, *secret).run(signal);
}

}  // namespace sgang::supervisor
