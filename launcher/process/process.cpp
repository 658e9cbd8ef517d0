#include "launcher/process/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstring>

#include "base/error.h"
#include "base/text.h"

namespace sgang::process {
namespace {

// Everything that exec needs, made before fork, since a child of a threaded process cannot
// allocate.
class Prepared {
 public:
  explicit Prepared(const Command& command) : command_(command), strings_(command.arguments) {
    const auto found = find_program(strings_.at(0), command.environment);
    if (!found) throw Error("cannot run {}: not found on PATH", strings_[0]);
    program_ = *found;
    for (const auto& [name, value] : command.environment) {
      strings_.push_back(fmt::format("{}={}", name, value));
    }
    for (size_t i = 0; i < strings_.size(); ++i) {
      (i < command.arguments.size() ? arguments_ : variables_).push_back(strings_[i].data());
    }
    arguments_.push_back(nullptr);
    variables_.push_back(nullptr);
    // Copies above every target, so that moving one into place cannot overwrite another.
    const int floor = command.descriptors.empty() ? 0 : command.descriptors.rbegin()->first + 1;
    for (const auto& [target, source] : command.descriptors) {
      moves_.emplace_back(target, Fd(::fcntl(source, F_DUPFD_CLOEXEC, floor)));
    }
  }

  // Returns only on failure: errno, negated if it was the directory that failed.
  int exec() const {
    // First, so that one which has come since the fork is dropped.
    if (command_.ignored_signal != 0) std::signal(command_.ignored_signal, SIG_IGN);
    sigset_t none;
    ::sigemptyset(&none);
    ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
    if (command_.own_group) ::setpgid(0, 0);
    for (const auto& [target, source] : moves_) ::dup2(source.get(), target);
    if (!command_.directory.empty() && ::chdir(command_.directory.c_str()) != 0) return -errno;
    ::execve(program_.c_str(), arguments_.data(), variables_.data());
    return errno;
  }

  [[noreturn]] void fail(int code) const {
    if (code < 0) throw Error("cannot enter {}: {}", command_.directory, errno_text(-code));
    throw Error("cannot run {}: {}", program_.native(), errno_text(code));
  }

 private:
  const Command& command_;
  fs::path program_;
  std::vector<std::string> strings_;
  std::vector<char*> arguments_;
  std::vector<char*> variables_;
  std::vector<std::pair<int, Fd>> moves_;
};

}  // namespace

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (const char* equals = std::strchr(*entry, '=')) {
      environment.emplace(std::string(*entry, static_cast<size_t>(equals - *entry)), equals + 1);
    }
  }
  return environment;
}

std::optional<fs::path> find_program(const std::string& name, const std::string& path) {
  if (name.find('/') != std::string::npos) return name;
  for (const std::string& directory : split(path, ':')) {
    fs::path candidate = fs::path(directory.empty() ? "." : directory) / name;
    std::error_code ignored;
    if (::access(candidate.c_str(), X_OK) == 0 && fs::is_regular_file(candidate, ignored)) {
      return candidate;
    }
  }
  return std::nullopt;
}

std::optional<fs::path> find_program(const std::string& name, const Environment& environment) {
  const auto path = environment.find("PATH");
  return find_program(name, path == environment.end() ? "/usr/bin:/bin" : path->second);
}

pid_t spawn(const Command& command) {
  const Prepared prepared(command);
  Pipe failure;
  failure.write = Fd(::fcntl(failure.write.get(), F_DUPFD_CLOEXEC, 64));
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) throw_errno("cannot start {}", command.arguments[0]);
  if (child == 0) {
    if (command.death_signal != 0) {
      ::prctl(PR_SET_PDEATHSIG, command.death_signal);
      if (::getppid() != parent) ::_exit(127);
    }
    const int code = prepared.exec();
    write_fully(failure.write.get(), {reinterpret_cast<const char*>(&code), sizeof code});
    ::_exit(127);
  }
  failure.write.reset();
  if (int code = 0; read_fully(failure.read.get(), &code, sizeof code, "a pipe") != 0) {
    wait_for(child);
    prepared.fail(code);
  }
  return child;
}

void replace_with(const Command& command) {
  const Prepared prepared(command);
  prepared.fail(prepared.exec());
}

Exit wait_for(pid_t child) {
  int status = 0;
  while (::waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) throw_errno("cannot wait for process {}", child);
  }
  return Exit::from_wait(status);
}

std::optional<Exit> try_wait(pid_t child) {
  int status = 0;
  if (::waitpid(child, &status, WNOHANG) != child) return std::nullopt;
  return Exit::from_wait(status);
}

Captured capture(Command command) {
  Pipe out;
  Pipe err;
  const Fd nothing = open_file("/dev/null", O_RDONLY);
  command.descriptors.insert({{0, nothing.get()}, {1, out.write.get()}, {2, err.write.get()}});
  const pid_t child = spawn(command);
  out.write.reset();
  err.write.reset();

  Captured result;
  std::array<pollfd, 2> fds{{{out.read.get(), POLLIN, 0}, {err.read.get(), POLLIN, 0}}};
  std::array<char, 4096> block{};
  while (fds[0].fd >= 0 || fds[1].fd >= 0) {
    if (::poll(fds.data(), fds.size(), -1) < 0) continue;
    for (size_t i = 0; i < fds.size(); ++i) {
      if (fds[i].revents == 0) continue;
      const ssize_t got = ::read(fds[i].fd, block.data(), block.size());
      if (got <= 0) fds[i].fd = -1;
      if (got > 0)
        (i == 0 ? result.out : result.err).append(block.data(), static_cast<size_t>(got));
    }
  }
  result.exit = wait_for(child);
  return result;
}

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw_errno("cannot create a pipe");
  read.reset(ends[0]);
  write.reset(ends[1]);
}

Fd memory_file(std::string_view content) {
  Fd file(::memfd_create("sgang", MFD_CLOEXEC));
  if (!file || !write_fully(file.get(), content)) throw_errno("cannot create a memory file");
  ::lseek(file.get(), 0, SEEK_SET);
  return file;
}

fs::path sgang_program() {
  // Read once: the link changes its text when an upgrade replaces the file.
  static const fs::path self = fs::read_symlink("/proc/self/exe");
  return self;
}
fs::path prefix() { return sgang_program().parent_path().parent_path(); }

fs::path engine_program() { return prefix() / "libexec/sgang/sgang-engine"; }
fs::path spank_plugin() { return prefix() / "lib/sgang/spank_sgang.so"; }

fs::path require_installed(const fs::path& program, std::string_view part) {
  if (fs::exists(program)) return program;
  throw InputError(
      "this sgang was built without {}: there is no {}. Install the portable tarball or the wheel, "
      "or build again with the libraries that CMake reports as lacking",
      part, program.native());
}

}  // namespace sgang::process
