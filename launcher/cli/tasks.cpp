#include "base/text.h"
#include "launcher/cli/run.h"
#include "launcher/command/shell_words.h"
#include "launcher/host/hook.h"
#include "launcher/host/variables.h"
#include "launcher/rank/command.h"
#include "launcher/rank/container/config.h"
#include "launcher/rank/launch/intercept.h"
#include "launcher/rank/launch/once.h"
#include "launcher/rank/launch/remote.h"
#include "launcher/rank/task.h"

namespace sgang::cli {
namespace {

// As srun does: the directory is searched after PATH, and the status of a failure is its errno.
int execute_as_srun(process::Command command) {
  std::string& program = command.arguments.at(0);
  const std::string path = spec::value_of(command.environment, "PATH");
  const auto found = process::find_program(program, (path.empty() ? "/usr/bin:/bin" : path) + ":.");
  if (found && !process::find_program(program, path)) program = *found;
  const int cause = !found ? ENOENT : (::access(found->c_str(), X_OK) != 0 ? errno : ENOEXEC);
  try {
    process::replace_with(command);
  } catch (const Error& error) {
    log_line(fmt::format("sgang: {}", error.what()));
    return cause;
  }
}

// As a shell does.
int execute_in_line(const process::Command& command) {
  try {
    process::replace_with(command);
  } catch (const Error& error) {
    log_line(fmt::format("sgang: {}", error.what()));
    return 127;
  }
}

}  // namespace

int task(std::vector<std::string> words) {
  const auto framework = parse_enum<spec::Framework>(words.at(0));
  words.erase(words.begin());
  for (std::string& word : words) word = unescape_colon(word);
  host::raise_memlock();
  auto command = rank::prepare_task({std::move(words), framework, false, ::getpid()});
  return command ? execute_as_srun(*std::move(command)) : 0;
}

int unwrap(std::vector<std::string> words) {
  return execute_in_line(rank::intercept({std::move(words)}, true));
}

int intercept(std::vector<std::string> words) {
  const process::Command command{std::move(words)};
  if (!spec::is_one_of("ssh pdsh", command.arguments.at(0)))
    return execute_in_line(rank::intercept(command, false));
  const auto status = rank::log_in(command);
  return status ? *status : execute_in_line(command);
}

int once(std::vector<std::string> words) { return rank::run_once({std::move(words)}); }

int enter(std::vector<std::string> words) { rank::enter({std::move(words)}); }
int entered(std::vector<std::string> words) { rank::entered({std::move(words)}); }

int node_setup(std::vector<std::string> words) {
  process::Command command{std::move(words)};
  const std::string lines = spec::value_of(command.environment, rank::node_setup_variable);
  command.environment.erase(rank::node_setup_variable);
  host::set_up_node(lines, command.environment);
  process::replace_with(command);
}

}  // namespace sgang::cli
