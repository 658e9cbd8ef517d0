#include "launcher/rank/launch/once.h"

#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <thread>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "comm/protocol/agent_socket.h"
#include "comm/protocol/sockets.h"
#include "launcher/plan/gpus.h"
#include "launcher/plan/inheritance.h"
#include "launcher/rank/launch/context.h"
#include "launcher/rank/launch/remote.h"

namespace sgang::rank {
namespace {

// A task listens only once its node is set up. If it fails instead, the step is ended.
Link lead(const protocol::Endpoint& task, std::string_view environment) {
  for (;; std::this_thread::sleep_for(5ms)) {
    auto link = Link::call(task);
    if (link && link->send(Link::Kind::lead, environment) && link->receive())
      return *std::move(link);
  }
}

Fd accept_caller(const Fd& listener) {
  return Fd(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
}

// Returns the link to the task that leads this one, and that task's environment.
std::pair<Link, process::Environment> await_leader(const Fd& listener) {
  for (;;) {
    pollfd interest{listener.get(), POLLIN, 0};
    ::poll(&interest, 1, -1);
    auto link = Link::answer(accept_caller(listener));
    const auto frame = link ? link->receive() : std::nullopt;
    if (frame && frame->kind == Link::Kind::lead && link->send(Link::Kind::ready))
      return {*std::move(link), plan::with_changes({}, frame->bytes)};
  }
}

void follow(const protocol::Endpoint& own, const process::Environment& environment,
            std::vector<Link> led) {
  Fd listener = protocol::listen_at(own.address, own.port);
  const auto [leader, leaders_environment] = await_leader(listener);
  for (;;) {
    std::array<pollfd, 2> fds{{{leader.descriptor(), POLLIN, 0}, {listener.get(), POLLIN, 0}}};
    ::poll(fds.data(), fds.size(), 1000);
    if (fds[0].revents != 0) return;
    while (::waitpid(-1, nullptr, WNOHANG) > 0) continue;
    Fd caller = accept_caller(listener);
    if (!caller || ::fork() != 0) continue;
    led.clear();
    listener.reset();
    ::close(leader.descriptor());
    if (const auto link = Link::answer(std::move(caller)))
      serve_login(*link, leaders_environment, environment);
    ::_exit(0);
  }
}

// A child keeps the links open, since the command may close what it inherits.
void hold_until_exit() {
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) throw_errno("cannot start a process");
  if (child > 0) return;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) ::close(fd);
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2})
    std::signal(signal, SIG_IGN);
  while (::getppid() == parent) ::pause();
  ::_exit(0);
}

}  // namespace

int run_once(process::Command command) {
  const auto context = load_context(command.environment);
  if (!context) throw InputError("`sgang once` is started by a rank's agent");
  const plan::Place& place = context->place;
  std::vector<Link> led;
  if (place.local_rank == 0) {
    try {
      if (place.local_size > 1) take_over_node(command.environment);
    } catch (const InputError& error) {
      protocol::report_failure_to_agent(error.what());
      throw;
    }
    for (const protocol::Endpoint& task : context->neighbours) led.push_back(lead(task, ""));
  }
  if (place.rank != 0) {
    follow(place.local_rank == 0 ? context->nodes.at(place.node_rank).first
                                 : context->neighbours.at(place.local_rank - 1),
           command.environment, std::move(led));
    return 0;
  }
  const std::string environment = plan::changes_between({}, command.environment);
  for (size_t node = 1; node < context->nodes.size(); ++node)
    led.push_back(lead(context->nodes[node].first, environment));
  // For an mpirun that starts unseen.
  const process::Environment before = command.environment;
  describe_nodes_to_mpi(*context, context->nodes, command.environment);
  plan::note_added_variables(before, command.environment);
  if (!led.empty()) hold_until_exit();
  process::replace_with(command);
}

void take_over_node(const process::Environment& environment) {
  const bool bound = std::ranges::any_of(environment, [](const auto& entry) {
    return spec::is_one_of("SLURMD_TRES_BIND SLURM_TRES_BIND SLURM_GPU_BIND SLURM_GPUS_PER_TASK",
                           entry.first);
  });
  const auto gpus = to_number<size_t>(spec::value_of(environment, "SLURM_GPUS_ON_NODE"));
  if (const size_t seen = plan::visible_gpus(environment).size();
      bound && seen > 0 && seen < gpus) {
    throw InputError(
        "the launcher must run itself, and --gpu-bind or --gpus-per-task shows its task {} of the "
        "node's {} GPUs; leave that out, and ask for GPUs by node",
        seen, *gpus);
  }
  cpu_set_t cpus;
  if (::sched_getaffinity(0, sizeof cpus, &cpus) != 0) return;
  if (!spec::value_of(environment, "SLURM_CPU_BIND_TYPE").starts_with("mask_cpu")) return;
  // As "0x0F,0xF0".
  for (const std::string& mask : split(spec::value_of(environment, "SLURM_CPU_BIND_LIST"), ',')) {
    for (size_t digit = 0; digit + 2 < mask.size(); ++digit) {
      const size_t value =
          std::string_view("0123456789abcdef").find(lower(mask)[mask.size() - 1 - digit]);
      for (size_t bit = 0; bit < 4 && value < 16; ++bit) {
        if ((value >> bit & 1) != 0) CPU_SET(digit * 4 + bit, &cpus);
      }
    }
  }
  ::sched_setaffinity(0, sizeof cpus, &cpus);
}

}  // namespace sgang::rank
