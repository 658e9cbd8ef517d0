#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "plugin.h"

namespace sgang::spank {

std::optional<std::string> ask_sgang(const Settings& settings, std::vector<std::string> arguments,
                                     char** environment) {
  constexpr size_t longest_answer = size_t{1} << 20;
  arguments.insert(arguments.begin(), settings.sgang);
  std::vector<char*> pointers;
  pointers.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  pointers.push_back(nullptr);

  std::array<int, 2> pipe{};
  if (::pipe2(pipe.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category());
  posix_spawn_file_actions_t actions{};
  ::posix_spawn_file_actions_init(&actions);
  // The standard input may be the batch script, or the task's own.
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  ::posix_spawn_file_actions_adddup2(&actions, pipe[1], STDOUT_FILENO);
  pid_t child = 0;
  const int error =
      ::posix_spawn(&child, pointers[0], &actions, nullptr, pointers.data(), environment);
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(pipe[1]);

  std::string answer;
  std::array<char, 4096> block{};
  while (answer.size() <= longest_answer) {
    const ssize_t got = ::read(pipe[0], block.data(), block.size());
    if (got == 0 || (got < 0 && errno != EINTR)) break;
    if (got > 0) answer.append(block.data(), static_cast<size_t>(got));
  }
  ::close(pipe[0]);
  if (error != 0)
    throw std::system_error(error, std::generic_category(), "cannot run " + settings.sgang);

  int status = -1;
  while (::waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (answer.size() > longest_answer) throw std::length_error("the job's environment is too large");
  return status == 0 ? std::optional(answer) : std::nullopt;
}

}  // namespace sgang::spank
