#include "launcher/supervisor/rendezvous.h"

#include <fcntl.h>

#include <csignal>

#include "base/text.h"
#include "launcher/host/hook.h"
#include "launcher/host/scratch.h"
#include "launcher/plan/frameworks.h"
#include "launcher/plan/task.h"
#include "launcher/slurm/client.h"
#include "launcher/supervisor/server.h"

namespace sgang::supervisor {
namespace {

// From the last task that called. A node's prolog may keep its tasks back for minutes.
constexpr Duration patience = 5min;

class Rendezvous {
 public:
  Rendezvous(const spec::JobSpec& job, Server& server, pid_t srun)
      : job_(job), server_(server), srun_(srun) {}

  void run() {
    while (srun_lives() && (size_ == 0 || !clients_.empty())) {
      pollfd interest = server_.interest();
      ::poll(&interest, 1, 50);
      std::vector<Event> events;
      server_.receive(events);
      for (const Event& event : events) {
        if (const auto* connected = std::get_if<event::Connected>(&event)) greet(*connected);
        if (const auto* gone = std::get_if<event::Disconnected>(&event)) lose(gone->agent);
      }
      if (answered_ || size_ == 0) continue;
      if (endpoints_.size() == size_) {
        answer();
      } else if (Clock::now() - last_call_ > patience) {
        uint64_t missing = 0;
        while (endpoints_.contains(missing)) ++missing;
        refuse(fmt::format("task {} has not started after five minutes", missing));
      }
    }
  }

 private:
  bool srun_lives() const { return ::kill(srun_, 0) == 0; }

  void lose(AgentId client) {
    const auto gone = clients_.extract(client);
    if (gone && !answered_) refuse(fmt::format("task {} ended before all had met", gone.mapped()));
  }

  void greet(const event::Connected& connected) {
    const protocol::Hello& hello = connected.hello;
    if (hello.task >= hello.tasks || (size_ != 0 && hello.tasks != size_)) return;
    size_ = hello.tasks;
    endpoints_[hello.task] = hello.endpoint;
    clients_[connected.agent] = hello.task;
    last_call_ = Clock::now();
    if (own_address_.empty()) own_address_ = connected.own_address;
    if (!refusal_.empty()) send(connected.agent, protocol::Failed{refusal_});
  }

  void send(AgentId client, const protocol::Message& message) {
    server_.send(client, protocol::Channel::line_of(message));
  }

  std::string run_setup() const {
    if (!job_.has_setup()) return "";
    const spec::JobSpec job = slurm::as_current_task(job_);
    plan::Environment variables = plan::job_environment(job, process::current_environment());
    variables["SGANG_TMPDIR"] = host::Scratch(job.name, srun_).tmpdir();
    try {
      variables["SGANG_CHECKPOINT_DIR"] = plan::resolve_path(job, job.checkpoint.dir, variables);
    } catch (const InputError&) {
      variables.erase("SGANG_CHECKPOINT_DIR");  // It needs a variable that `setup` exports.
    }
    host::Hook hook = host::Hook::setup(job, variables);
    hook.command().descriptors[STDOUT_FILENO] = STDERR_FILENO;
    const pid_t child = process::spawn(hook.command());
    std::optional<process::Exit> exit;
    while (!(exit = process::try_wait(child))) {
      // This process leads the group, and has nothing more to do.
      if (!srun_lives()) ::kill(0, SIGTERM);
      ::poll(nullptr, 0, 5);
    }
    if (!exit->ok()) throw Error("setup {}", exit->text());
    return hook.exports();
  }

  void answer() {
    std::string exports;
    try {
      exports = to_hex(run_setup());
    } catch (const Error& error) {
      return refuse(error.what());
    }
    std::vector<protocol::Endpoint> endpoints;
    for (const auto& [task, endpoint] : endpoints_) endpoints.push_back(endpoint);
    const plan::Placement placement(std::move(endpoints), own_address_);
    for (const auto& [client, task] : clients_) {
      send(client, protocol::Start{
                       .place = placement.place(static_cast<int>(task), plan::needs_peers(job_)),
                       .exports = exports});
    }
    answered_ = true;
  }

  void refuse(const std::string& reason) {
    refusal_ = reason;
    for (const auto& [client, task] : clients_) send(client, protocol::Failed{reason});
    answered_ = true;
  }

  const spec::JobSpec& job_;
  Server& server_;
  pid_t srun_;
  uint64_t size_ = 0;
  std::map<uint64_t, protocol::Endpoint> endpoints_;
  std::map<AgentId, uint64_t> clients_;
  std::string own_address_;
  std::string refusal_;
  Clock::time_point last_call_;
  bool answered_ = false;
};

}  // namespace

std::string open_rendezvous(const spec::JobSpec& job, pid_t srun) {
  Server server(protocol::listen_anywhere(job.ports.first, job.ports.last), random_hex(16));
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child < 0) throw_errno("cannot start the tasks' rendezvous");
  if (child > 0) {
    process::wait_for(child);
    return fmt::format("{}:{}:{}", server.port(), job.ports.text(), server.secret());
  }
  // No child of srun's, and out of reach of the terminal, whose signals are for srun to read.
  if (::fork() != 0) ::_exit(0);
  ::setsid();
  const Fd nothing = open_file("/dev/null", O_RDWR);
  ::dup2(nothing.get(), STDIN_FILENO);
  ::dup2(nothing.get(), STDOUT_FILENO);
  // Whoever reads srun's messages waits for every writer to end.
  if (!job.has_setup()) ::dup2(nothing.get(), STDERR_FILENO);
  allow_connections(INT32_MAX);
  try {
    Rendezvous(job, server, srun).run();
  } catch (const std::exception& error) {
    log_line(fmt::format("sgang: {}", error.what()));
  }
  ::_exit(0);
}

}  // namespace sgang::supervisor
