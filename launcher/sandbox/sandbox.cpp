#include "launcher/sandbox/sandbox.h"

#include <pwd.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "base/error.h"
#include "base/text.h"
#include "launcher/process/signals.h"
#include "launcher/sandbox/cluster.h"
#include "launcher/sandbox/namespaces.h"

namespace sgang::sandbox {
namespace {

// Calls bind(2) or connect(2) for the socket on which process 1 takes orders.
Fd control_socket(int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format_to(std::begin(address.sun_path), "{}/control", state_directory);
  Fd socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (attach(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) return {};
  return socket;
}

std::string receive(const Fd& socket) {
  std::array<char, 4096> text{};
  const ssize_t got = ::recv(socket.get(), text.data(), text.size(), 0);
  return {text.data(), static_cast<size_t>(std::max<ssize_t>(got, 0))};
}

void serve(const Fd& listener, Cluster& cluster) {
  const Fd client(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  const std::vector<std::string> words = split(receive(client), ' ');
  std::string answer = "ok";
  try {
    cluster.control(words.front(), words.back());
  } catch (const Error& error) {
    answer = error.what();
  }
  ::send(client.get(), answer.data(), answer.size(), MSG_NOSIGNAL);
}

std::string account_line() {
  const passwd* const known = ::getpwuid(::geteuid());
  return fmt::format("{}:x:{}:{}::{}:/bin/bash", known != nullptr ? known->pw_name : "sandbox",
                     ::geteuid(), ::getegid(), get_env("HOME").value_or("/"));
}

// The terminal signals its whole foreground group itself.
void pass_on(const std::vector<process::Signals::Received>& received, pid_t child) {
  for (const auto& [number, from_terminal] : received) {
    if (number != SIGCHLD && (!from_terminal || number == SIGHUP)) ::kill(child, number);
  }
}

// When process 1 ends, the kernel kills the rest, and their mounts and networks go with them.
int run_as_process_1(Options& options, const std::string& account, process::Signals& signals) {
  const fs::path directory = fs::current_path();
  become_host("login");
  mount_proc();
  Cluster cluster(options, account);
  const Fd listener = control_socket(::bind);
  if (!listener || ::listen(listener.get(), 16) != 0) throw_errno("cannot listen for orders");

  process::Command& command = options.command;
  command.environment = cluster.environment();
  command.directory = directory;
  if (command.arguments.empty()) {
    command.arguments = {get_env("SHELL").value_or("bash")};
    log_line(fmt::format("A private Slurm with {} is up. Try `sinfo`. It ends with this shell.",
                         counted(options.nodes, "node")));
  }
  pid_t child = 0;
  try {
    child = process::spawn(command);
  } catch (const Error& error) {
    log_line(fmt::format("sgang: {}", error.what()));
    return 127;
  }
  for (;;) {
    std::array<pollfd, 2> fds{signals.interest(), {listener.get(), POLLIN, 0}};
    ::poll(fds.data(), fds.size(), -1);
    if (fds[1].revents != 0) serve(listener, cluster);
    pass_on(signals.take(), child);
    int status = 0;
    for (pid_t ended = 0; (ended = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended != child) continue;
      cluster.cancel_jobs();
      return process::Exit::from_wait(status).status();
    }
  }
}

}  // namespace

int run(Options options) {
  options.shared.push_back(fs::current_path());
  options.shared.push_back(process::sgang_program().parent_path().parent_path());
  // In a build tree it leads to the source.
  if (const fs::path package = process::prefix() / "share/sgang/python/sgang";
      fs::is_symlink(package))
    options.shared.push_back(package);
  for (fs::path& path : options.shared) path = fs::canonical(path);

  process::Signals signals{SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGQUIT};
  enter_user_namespace();
  const std::string account = account_line();
  process::Pipe lifeline;
  const pid_t child = ::fork();
  if (child < 0) throw_errno("cannot start the sandbox");
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    // From a new PID namespace the parent has no number to check, so a pipe shows if it has died.
    lifeline.write.reset();
    pollfd parent{lifeline.read.get(), POLLIN, 0};
    return ::poll(&parent, 1, 0) == 0 ? run_as_process_1(options, account, signals) : exit_failure;
  }
  for (;;) {
    if (const auto exit = process::try_wait(child)) return exit->status();
    pass_on(signals.wait(), child);
  }
}

void control(const std::string& action, const std::string& node) {
  const Fd socket = control_socket(::connect);
  if (!socket) throw InputError("--{}-node works only inside a sandbox", action);
  write_fully(socket.get(), action + " " + node);
  if (const std::string answer = receive(socket); answer != "ok") throw InputError("{}", answer);
}

}  // namespace sgang::sandbox
