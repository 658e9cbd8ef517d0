#include "launcher/rank/agent.h"

#include <sys/prctl.h>

#include <csignal>
#include <memory>

#include "base/host.h"
#include "base/text.h"
#include "comm/protocol/lease.h"
#include "comm/protocol/replay.h"
#include "comm/protocol/sockets.h"
#include "comm/protocol/variables.h"
#include "launcher/host/variables.h"
#include "launcher/process/signals.h"
#include "launcher/process/stopwatch.h"
#include "launcher/rank/program.h"

namespace sgang::rank {
namespace {

constexpr Duration tick_interval = 100ms;
// For a program's handler of SIGTSTP.
constexpr Duration time_to_suspend = 500ms;
constexpr Duration time_for_standby = 60s;

std::string take_variable(const char* name) {
  const auto value = get_env(name);
  if (!value) throw InputError("`sgang agent` is started by a supervisor, which sets {}", name);
  ::unsetenv(name);
  return *value;
}

class Agent {
 public:
  Agent(store::Record record, store::Contact contact, spec::PortRange ports, uint64_t launch,
        uint64_t task)
      : record_(std::move(record)),
        contact_(std::move(contact)),
        port_(protocol::listen_anywhere(ports.first, ports.last)),
        hello_{.secret = contact_.secret,
               .launch = launch,
               .task = task,
               .endpoint = {.node = node_name(), .port = protocol::port_of(port_.get())}} {}

  int run() {
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    host::raise_memlock();
    while (!leaving_ || program_) turn();
    if (rescue_) rescue_->leave(succeeded_);
    while (rescue_ && rescue_->is_saving()) turn();
    rescue_.reset();
    if (scratch_) scratch_->leave(last_);
    if (!lapsed_) return 0;
    log_line(fmt::format("sgang: the agent on {} has lost its supervisor at {} port {}",
                         hello_.endpoint.node, contact_.address, contact_.port));
    if (has_heard_ && !warned_) fall_back(record_, hello_.launch == 0);
    return exit_failure;
  }

 private:
  void turn() {
    // A supervisor that has taken over must wait for the save too.
    const bool needed = !leaving_ || (!lapsed_ && is_saving());
    if (!supervisor_.open() && needed && now_ >= next_call_) call();
    std::vector<pollfd> fds = program_ ? program_->interests() : std::vector<pollfd>{};
    if (rescue_) std::ranges::copy(rescue_->interests(), std::back_inserter(fds));
    fds.push_back(signals_.interest());
    fds.push_back(supervisor_.interest());
    ::poll(fds.data(), fds.size(), static_cast<int>(tick_interval.count()));
    now_ = stopwatch_.now();

    take_signals();
    if (suspend_at_ && now_ >= *suspend_at_) suspend();
    for (const protocol::Message& message : supervisor_.pump()) {
      has_heard_ = true;
      replay_.received(message);
      obey(message);
    }
    start_if_due(warned_);
    if (rescue_) tend_rescue();
    if (program_) tend();

    const spec::Restart& restart = submission_.job.restart;
    if (now_ >= next_beat_) {
      next_beat_ = now_ + restart.beat_interval();
      protocol::Beat beat =
          program_ ? protocol::Beat{program_->gpu_use(), step_} : protocol::Beat{};
      beat.saving = is_saving();
      supervisor_.send(beat);
      lease_.beat_sent(now_);
    }
    if (!leaving_ && now_ - lease_.start() > restart.lease()) {
      lapsed_ = leaving_ = true;
      supervisor_.close();
    }
  }

  bool is_saving() const {
    return leaving_ && rescue_ && (rescue_->is_keeping() || rescue_->is_saving());
  }

  void take_signals() {
    for (const auto& [number, from_terminal] : signals_.take()) {
      // Under --pty the program has had the terminal's too.
      if (number == SIGCHLD || from_terminal) continue;
      if (number == SIGTSTP || number == SIGCONT) {
        suspend_at_ = number == SIGTSTP ? std::optional(now_ + time_to_suspend) : std::nullopt;
        if (program_) program_->signal_group(number);
      } else if (number == SIGTERM || (program_ && !program_->pass_on(number))) {
        // The supervisor first, so that it knows why the program's peers fail.
        if (!std::exchange(warned_, true)) supervisor_.send(protocol::Warned{});
        if (program_) program_->warn(program_->warning_signal());
      }
    }
  }

  // Slurm follows its SIGTSTP with a SIGSTOP, which could not be passed on.
  void suspend() {
    suspend_at_.reset();
    if (program_) program_->signal_group(SIGSTOP);
    ::raise(SIGSTOP);
  }

  // Also calls a supervisor that has taken over, which must be told what it missed.
  void call() {
    next_call_ = now_ + tick_interval;
    Fd socket = protocol::dial(contact_.address, contact_.port);
    if (socket) hello_.endpoint.address = protocol::address_of(socket.get());
    supervisor_ = protocol::Channel(std::move(socket));
    lease_.connected();
    next_beat_ = now_;
    supervisor_.send(hello_);
    if (warned_) supervisor_.send(protocol::Warned{});
    for (const protocol::Message& message : replay_.messages()) supervisor_.send(message);
  }

  void tell(const protocol::Message& message) {
    replay_.sent(message);
    supervisor_.send(message);
  }

  void obey(const protocol::Message& message) {
    if (!std::holds_alternative<protocol::Beat>(message)) start_if_due(true);
    std::visit(protocol::Overloaded{
                   [&](const protocol::Beat&) { lease_.beat_answered(); },
                   [&](const protocol::Start& order) {
                     hello_.member = order.member;
                     waiting_start_ = {order, now_ + time_for_standby};
                   },
                   [&](const protocol::Signal& signal) {
                     if (program_) program_->stop(signal.number);
                   },
                   [&](const protocol::Release& release) {
                     leaving_ = true;
                     succeeded_ = release.succeeded;
                     last_ = release.last || hello_.launch == 0;
                   },
                   [&](const protocol::Stores& stores) {
                     if (rescue_) rescue_->set_stores(stores.stores);
                   },
                   [&](const protocol::Halt&) {
                     if (program_) program_->terminate(now_);
                   },
                   [&](const auto&) {
                     if (program_) program_->channel().send(message);
                   },
               },
               message);
  }

  void start_if_due(bool at_once) {
    if (!waiting_start_ || leaving_) return;
    if (at_once || !rescue_ || !rescue_->standby_is_importing() || now_ > waiting_start_->second)
      start(std::exchange(waiting_start_, std::nullopt)->first);
  }

  void start(const protocol::Start& order) {
    step_ = 0;
    try {
      submission_ = spec::decode_submission(order.job);
      program_.reset();
      port_.reset();
      if (!scratch_) scratch_.emplace(record_.path().filename(), ::getpid());
      if (!rescue_) offer_rescue(order.place);
      program_ = std::make_unique<Program>(order, submission_, *scratch_, contact_.secret,
                                           rescue_.get(), now_);
      tell(protocol::Started{order.member, program_->pid()});
    } catch (const Error& error) {
      const bool bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
      tell(protocol::Failed{error.what()});
      tell(protocol::Exited{.member = order.member, .code = bad_input ? exit_bad_input : 127});
    }
  }

  void offer_rescue(const protocol::Place& place) {
    // A rank that joins a running job belongs to a program that recovers in place.
    if (!submission_.job.allows_rescue() || !place.on_node_known) return;
    try {
      rescue_ = std::make_unique<rescue::Service>(
          submission_, place, scratch_->tmpdir().parent_path(), contact_.secret);
    } catch (const Error& error) {
      log_line(fmt::format("sgang: rescue is off: {}", error.what()));
    }
  }

  void tend_rescue() {
    for (const protocol::Message& message : rescue_->tend(now_)) tell(message);
    if (!program_) return;
    for (const std::string& line : rescue_->take_log()) program_->log(line);
  }

  void tend() {
    if (leaving_) program_->terminate(now_);
    relay();
    const auto exit = program_->check(now_);
    if (!exit) return;
    relay();
    // A program that has left on Slurm's signal must not be taken for one that has finished.
    take_signals();
    if (rescue_) tend_rescue();
    tell(*exit);
    program_.reset();
  }

  void relay() {
    // First, so that all that it has said is passed on ahead of this.
    const bool has_died = program_->take_death();
    if (const auto reason = program_->take_failure(now_)) tell(protocol::Failed{*reason});
    for (const protocol::Message& message : program_->channel().pump()) {
      program_->heard(now_);
      if (const auto* declared = std::get_if<protocol::Declare>(&message))
        program_->declare(declared->recovery);
      if (std::holds_alternative<protocol::Concluded>(message)) program_->conclude();
      if (const auto* beat = std::get_if<protocol::Beat>(&message)) {
        step_ = beat->step;
        program_->watch_lifeline();
      } else {
        tell(message);
      }
    }
    if (has_died) tell(protocol::Died{});
  }

  process::Signals signals_{SIGCHLD, SIGTERM, SIGINT,  SIGHUP,   SIGQUIT, SIGUSR1, SIGUSR2,
                            SIGALRM, SIGURG,  SIGXCPU, SIGWINCH, SIGTSTP, SIGCONT};
  store::Record record_;
  store::Contact contact_;
  Fd port_;  // kept for the program until it starts
  protocol::Hello hello_;
  protocol::Channel supervisor_;
  protocol::Replay replay_;

  spec::Submission submission_;
  std::optional<host::Scratch> scratch_;
  std::unique_ptr<rescue::Service> rescue_;
  std::unique_ptr<Program> program_;
  // For a standby that has yet to end its imports, and until when.
  std::optional<std::pair<protocol::Start, Clock::time_point>> waiting_start_;

  process::Stopwatch stopwatch_;
  Clock::time_point now_ = stopwatch_.now();
  protocol::Lease lease_{now_};
  Clock::time_point next_beat_;
  Clock::time_point next_call_;
  std::optional<Clock::time_point> suspend_at_;
  uint64_t step_ = 0;       // as the program last said
  bool has_heard_ = false;  // from a supervisor
  bool warned_ = false;
  bool leaving_ = false;
  bool succeeded_ = false;
  bool last_ = true;
  bool lapsed_ = false;
};

}  // namespace

int run_agent(const std::optional<store::Record>& joining) {
  if (joining) {
    const auto own_job = to_number<uint64_t>(get_env("SLURM_JOB_ID").value_or(""));
    return Agent(*joining, joining->contact(), joining->submission().job.ports, 0,
                 own_job.value_or(0))
        .run();
  }

  namespace variables = protocol::variables;
  // Slurm's own tasks reach srun at this address, and the supervisor is on the same host.
  store::Contact contact{.address = get_env("SLURM_LAUNCH_NODE_IPADDR").value_or(""),
                         .port = to_number<int>(take_variable(variables::port)).value_or(0),
                         .secret = take_variable(variables::secret)};
  const uint64_t launch = to_number<uint64_t>(take_variable(variables::launch)).value_or(0);
  // A supervisor of an earlier release gives none.
  const auto ports = get_env(variables::ports)
                         ? spec::PortRange::parse(take_variable(variables::ports))
                         : std::nullopt;
  return Agent(store::Record(take_variable(variables::record)), std::move(contact),
               ports.value_or(spec::PortRange{}), launch,
               plan::place_from_slurm(process::current_environment()).rank)
      .run();
}

}  // namespace sgang::rank
