#include "launcher/rank/rescue/standby.h"

#include <csignal>

#include "base/error.h"
#include "base/text.h"
#include "launcher/job/word_list.h"
#include "launcher/rank/process_tree.h"

namespace sgang::rank::rescue {

bool allows_standby(const spec::JobSpec& job) {
  const spec::Command& command = job.command_of(job.roles.front());
  std::string line(trim(command.script));
  for (size_t at = 0; (at = line.find("\\\n", at)) != std::string::npos;) line.erase(at, 2);
  // With any of these, the line may do something else when it runs again.
  if (line.find_first_of(";&|<>()`*?\n") != std::string::npos ||
      line.find("RESTART_COUNT") != std::string::npos) {
    return false;
  }
  const std::vector<std::string> words = line.empty() ? command.arguments : split(line, ' ');
  return job.restart.standby && !words.empty() &&
         spec::is_one_of("python* torchrun accelerate deepspeed",
                         fs::path(words.front()).filename().native());
}

bool Standby::is_wanted() const {
  const std::scoped_lock lock(mutex_);
  return !given_up_ && pid_ == 0;
}

bool Standby::is_importing() const {
  const std::scoped_lock lock(mutex_);
  return pid_ != 0 && !ready_;
}

pid_t Standby::pid() const {
  const std::scoped_lock lock(mutex_);
  return pid_;
}

void Standby::adopt(Connection caller, pid_t pid, const process::Command& command) {
  std::unique_lock lock(mutex_);
  if (given_up_ || (ready_ && !ready_->has_hung_up())) throw Error("no standby is wanted");
  ready_.reset();
  set_aside(pid_ = pid);
  command_ = command;
  lock.unlock();
  try {
    caller.ask(Json::object());
  } catch (const Error&) {
    lock.lock();
    if (pid_ == pid) set_aside(pid_ = 0);
    throw;
  }
  lock.lock();
  if (pid_ == pid) ready_ = std::move(caller);
}

std::optional<pid_t> Standby::fork(const process::Command& command) {
  const std::scoped_lock lock(mutex_);
  if (!ready_ || command.arguments != command_.arguments || !command.own_group) return std::nullopt;
  process::Environment changes;
  std::ranges::set_difference(command.environment, command_.environment,
                              std::inserter(changes, changes.end()));
  try {
    const std::array streams{command.descriptors.at(STDOUT_FILENO),
                             command.descriptors.at(STDERR_FILENO)};
    ready_->set_deadline(Clock::now() + 2s);
    ready_->send({{"environment", changes}}, streams);
    return ready_->receive().at("pid").get<pid_t>();
  } catch (const Error&) {
    // It is killed with whatever it has forked, as any process that a program leaves behind.
    ready_.reset();
    set_aside(pid_ = 0);
    kill_descendants();
    return std::nullopt;
  }
}

bool Standby::end() {
  const std::scoped_lock lock(mutex_);
  // One that has hung up may have been reaped, and its number given to another process.
  const bool lives = pid_ != 0 && !(ready_ && ready_->has_hung_up());
  if (lives) ::kill(pid_, SIGKILL);
  given_up_ |= pid_ != 0;
  ready_.reset();
  set_aside(pid_ = 0);
  return lives;
}

}  // namespace sgang::rank::rescue
