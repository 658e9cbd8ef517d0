#include "launcher/rank/launch/remote.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "launcher/command/shell_words.h"

namespace sgang::rank {
namespace {

// NAME,ADDRESS,PORT for each node, with spaces between. The first is the launcher's own.
constexpr const char* logins_variable = "SGANG_LOGINS";
constexpr int no_connection = 255;  // as ssh has it

struct Login {
  std::string host;
  std::string line;
};

fs::path link_logins(const LaunchContext& context) {
  fs::path directory = context.stand_ins + "-logins";
  link_stand_ins(context, directory, {"ssh", "pdsh"});
  return directory;
}

std::vector<Login> read_ssh(const std::vector<std::string>& words) {
  Login login;
  size_t at = 1;
  for (; at < words.size(); ++at) {
    const std::string& word = words[at];
    if (word.starts_with('-')) {
      if (word.find_first_of("BbcDEeFIiJLlmOopQRSWw") == word.size() - 1) ++at;
    } else if (login.host.empty()) {
      login.host = word.substr(word.find('@') + 1);
    } else {
      break;
    }
  }
  if (at >= words.size()) return {};
  login.line = join({words.begin() + static_cast<std::ptrdiff_t>(at), words.end()}, " ");
  return {login};
}

// In the command, %n is a host's number in the list.
std::vector<Login> read_pdsh(const std::vector<std::string>& words) {
  std::vector<std::string> hosts;
  size_t at = 1;
  for (; at + 1 < words.size() && words[at].starts_with('-'); ++at) {
    if (words[at] == "-w") hosts = split(words[at + 1], ',');
    if (spec::is_one_of("-w -x -f -l -t -u -R", words[at])) ++at;
  }
  std::vector<Login> logins;
  for (const std::string& host : hosts) {
    std::string line = join({words.begin() + static_cast<std::ptrdiff_t>(at), words.end()}, " ");
    if (const size_t mark = line.find("=%n"); mark != line.npos)
      line.replace(mark + 1, 2, std::to_string(logins.size()));
    logins.push_back({host, std::move(line)});
  }
  return logins;
}

std::optional<protocol::Endpoint> task_on(const std::string& host, const std::string& logins) {
  for (const std::string& entry : split(logins, ' ')) {
    const std::vector<std::string> parts = split(entry, ',');
    if (parts.size() == 3 && (parts[0] == host || parts[1] == host || host == "localhost"))
      return protocol::Endpoint{parts[0], parts[1], to_number<int>(parts[2]).value_or(0)};
  }
  return std::nullopt;
}

process::Command shell_command(const std::string& line, process::Environment environment) {
  const char* const shell = process::find_program("bash", environment) ? "bash" : "sh";
  return {.arguments = {shell, "-c", line},
          .environment = std::move(environment),
          .death_signal = SIGTERM};
}

// After the request, the caller's side of the link is the command's input as it is.
void forward_input(const Link& link) {
  std::thread([socket = link.descriptor()] {
    std::array<char, 65536> block{};
    for (ssize_t got = 0; (got = ::read(STDIN_FILENO, block.data(), block.size())) > 0;) {
      if (::send(socket, block.data(), static_cast<size_t>(got), MSG_NOSIGNAL) != got) break;
    }
    ::shutdown(socket, SHUT_WR);
  }).detach();
}

int run_on(const protocol::Endpoint& task, const std::string& line,
           const process::Environment& environment, bool with_input) {
  // The launcher's own node.
  if (task.port == 0)
    return process::wait_for(process::spawn(shell_command(line, environment))).status();
  const auto link = Link::call(task);
  const std::string request =
      fs::current_path().native() + '\0' + line + '\0' + plan::changes_between({}, environment);
  if (link && link->send(Link::Kind::run, request)) {
    with_input ? forward_input(*link) : void(::shutdown(link->descriptor(), SHUT_WR));
    while (const auto frame = link->receive()) {
      if (frame->kind == Link::Kind::status)
        return to_number<int>(frame->bytes).value_or(no_connection);
      write_fully(frame->kind == Link::Kind::output ? STDOUT_FILENO : STDERR_FILENO, frame->bytes);
    }
  }
  log_line(fmt::format("sgang: the job's task on {} does not answer", task.node));
  return no_connection;
}

// Until the command has ended and said all that it will. False if the caller has gone.
bool relay_output(const Link& link, pid_t child, std::array<pollfd, 2> fds) {
  std::optional<process::Exit> exit;
  std::array<char, 65536> block{};
  for (;;) {
    const bool open = fds[0].fd >= 0 || fds[1].fd >= 0;
    if (!exit) exit = process::try_wait(child);
    // A daemon that it has left behind may keep the pipes.
    if (::poll(fds.data(), fds.size(), exit ? 0 : open ? 200 : 5) <= 0) {
      if (exit) return link.send(Link::Kind::status, std::to_string(exit->status()));
      if (!link.send(Link::Kind::beat)) return false;
    }
    for (size_t i = 0; i < fds.size(); ++i) {
      if (fds[i].revents == 0) continue;
      const ssize_t got = ::read(fds[i].fd, block.data(), block.size());
      if (got <= 0) {
        fds[i].fd = -1;
      } else if (!link.send(i == 0 ? Link::Kind::output : Link::Kind::error_output,
                            {block.data(), static_cast<size_t>(got)})) {
        return false;
      }
    }
  }
}

}  // namespace

void describe_nodes_to_mpi(const LaunchContext& context, const std::vector<JobNode>& nodes,
                           process::Environment& environment) {
  std::vector<std::string> names;
  std::vector<std::string> slots;
  std::vector<std::string> logins;
  for (const JobNode& node : nodes) {
    names.push_back(node.first.node);
    slots.push_back(std::to_string(node.tasks));
    logins.push_back(fmt::format("{},{},{}", node.first.node, node.first.address,
                                 logins.empty() ? 0 : node.first.port));
  }
  environment["SLURM_NODELIST"] = join(names, ",");
  environment["SLURM_TASKS_PER_NODE"] = join(slots, ",");
  environment["SLURM_NNODES"] = std::to_string(nodes.size());
  std::erase_if(environment, [](const auto& entry) {
    return spec::is_one_of(
        "PMI_* PMIX_NAMESPACE PMIX_RANK PMIX_SERVER_* OMPI_COMM_WORLD_* HYDRA_BOOTSTRAP "
        "HYDRA_LAUNCHER_EXTRA_ARGS I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
        entry.first);
  });
  // As in a container, where the user is root. A rank in the launcher's place would not ask.
  if (::geteuid() == 0)
    environment["OMPI_ALLOW_RUN_AS_ROOT"] = environment["OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"] = "1";
  for (const char* name : {"PRTE_MCA_plm", "HYDRA_LAUNCHER", "I_MPI_HYDRA_BOOTSTRAP"})
    environment[name] = "ssh";
  // With rsh, Open MPI wants to find an ssh even for one node.
  environment["OMPI_MCA_plm"] = nodes.size() == 1 ? "isolated" : "rsh";
  if (nodes.size() == 1) return;

  environment[logins_variable] = join(logins, " ");
  const std::string ssh = link_logins(context) / "ssh";
  environment["HYDRA_LAUNCHER_EXEC"] = environment["I_MPI_HYDRA_BOOTSTRAP_EXEC"] = ssh;
  // Open MPI takes the first of these that it finds. By name it may find the ssh that is beside
  // mpirun. Its daemons on the other nodes look too, although they log in nowhere.
  environment["OMPI_MCA_plm_rsh_agent"] = environment["PRTE_MCA_plm_ssh_agent"] =
      (ssh.find_first_of(" :") == ssh.npos ? ssh : "ssh") + ":false";
  environment["OMPI_MCA_plm_rsh_no_tree_spawn"] = environment["PRTE_MCA_plm_ssh_no_tree_spawn"] =
      "1";
}

void put_logins_on_path(const LaunchContext& context, process::Environment& environment) {
  environment["PATH"] = link_logins(context).native() + ":" + environment["PATH"];
}

std::optional<int> log_in(const process::Command& command) {
  const bool is_ssh = spec::program_name(command.arguments.at(0)) == "ssh";
  const std::vector<Login> logins =
      is_ssh ? read_ssh(command.arguments) : read_pdsh(command.arguments);
  std::vector<protocol::Endpoint> tasks;
  for (const Login& login : logins) {
    const auto task = task_on(login.host, spec::value_of(command.environment, logins_variable));
    if (!task) return std::nullopt;
    tasks.push_back(*task);
  }
  if (tasks.empty()) return std::nullopt;
  if (is_ssh) {
    return run_on(tasks[0], logins[0].line, command.environment,
                  std::ranges::count(command.arguments, "-n") == 0);
  }
  std::vector<std::jthread> threads;
  for (size_t i = 0; i < tasks.size(); ++i) {
    threads.emplace_back([&, i] {
      // The other nodes would wait for this one. They end their commands once this process has
      // gone.
      if (const int status = run_on(tasks[i], logins[i].line, command.environment, false);
          status != 0)
        ::_exit(status);
    });
  }
  return 0;
}

void serve_login(const Link& link, const process::Environment& leaders,
                 const process::Environment& own) {
  const auto request = link.receive();
  if (!request || request->kind != Link::Kind::run) return;
  const std::vector<std::string> parts = split(request->bytes, '\0');
  const process::Environment callers = plan::with_changes(
      {}, std::string_view(request->bytes).substr(parts.at(0).size() + parts.at(1).size() + 2));
  process::Command command =
      shell_command(parts[1], plan::with_changes(own, plan::changes_between(leaders, callers)));
  if (::access(parts[0].c_str(), X_OK) == 0) command.directory = parts[0];
  process::Pipe out;
  process::Pipe error;
  command.descriptors = {{STDIN_FILENO, link.descriptor()},
                         {STDOUT_FILENO, out.write.get()},
                         {STDERR_FILENO, error.write.get()}};
  command.own_group = true;
  const pid_t child = process::spawn(command);
  out.write.reset();
  error.write.reset();
  if (!relay_output(link, child, {{{out.read.get(), POLLIN, 0}, {error.read.get(), POLLIN, 0}}}))
    ::kill(-child, SIGTERM);
}

}  // namespace sgang::rank
