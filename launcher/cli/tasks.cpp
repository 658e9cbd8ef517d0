#include "base/text.h"
#include "launcher/cli/run.h"
#include "launcher/host/hook.h"
#include "launcher/host/variables.h"
#include "launcher/rank/command.h"
#include "launcher/rank/container/config.h"
#include "launcher/rank/task.h"
#include "launcher/rank/unwrap.h"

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

}  // namespace

int task(std::vector<std::string> words) {
  const auto framework = parse_enum<spec::Framework>(words.at(0));
  words.erase(words.begin());
  for (std::string& word : words) word = unescape_colon(word);
  host::raise_memlock();
  return execute_as_srun(rank::prepare_task({std::move(words), framework, false, ::getpid()}));
}

int unwrap(std::vector<std::string> words) {
  process::Command command{std::move(words)};
  rank::unwrap(command);
  process::replace_with(command);
}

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
