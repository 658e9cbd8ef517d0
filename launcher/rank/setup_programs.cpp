#include "launcher/rank/setup_programs.h"

#include <fcntl.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/host/node_lock.h"
#include "launcher/job/setup_programs.h"
#include "launcher/rank/container/config.h"
#include "launcher/rank/launch/context.h"

namespace sgang::rank {
namespace {

// Each of a program's variables is SGANG_SETUP_INDEX_PART, with one of these parts.
constexpr const char* name_part = "NAME";
constexpr const char* directory_part = "DIRECTORY";
constexpr const char* mark_part = "MARK";  // a file that says that it has succeeded
constexpr const char* lock_part = "LOCK";  // empty where another rank runs it
constexpr const char* word_part = "WORD_";
constexpr const char* set_part = "SET_";
constexpr const char* unset_part = "UNSET_";
// The rank's own, which a program may have yet to make.
constexpr const char* ranks_directory_variable = "SGANG_SETUP_DIRECTORY";

std::string program_prefix(size_t index) { return fmt::format("SGANG_SETUP_{}_", index); }

// A launcher in the program starts a world of its own, unless the job's `env` says otherwise.
process::Command setup_command(const spec::JobSpec& job, const spec::SetupProgram& program,
                               const plan::Place& place, const host::Scratch& scratch,
                               const process::Environment& inherited) {
  process::Command command =
      rank_command({.job = spec::job_running(job, program)}, place, scratch, inherited);
  stop_watching(command.environment);
  const spec::Variables given = job.env_of(program.keys);
  std::erase_if(command.environment, [&](const auto& entry) {
    return entry.first.starts_with("PET_") &&
           std::ranges::count(given, entry.first, &spec::Variables::value_type::first) == 0;
  });
  return command;
}

// With its variables as their difference from the rank's.
process::Environment parts_of(const process::Command& command, const process::Environment& ranks) {
  process::Environment parts{{directory_part, command.directory}};
  for (size_t i = 0; i < command.arguments.size(); ++i)
    parts[word_part + std::to_string(i)] = command.arguments[i];
  for (const auto& [name, value] : command.environment) {
    if (const auto old = ranks.find(name); old == ranks.end() || old->second != value)
      parts[set_part + name] = value;
  }
  for (const auto& [name, value] : ranks) {
    if (!command.environment.contains(name)) parts[unset_part + name];
  }
  return parts;
}

// Removes the variables whose names start so, and returns them by the rest of their names.
process::Environment take_starting(process::Environment& all, const std::string& start) {
  process::Environment taken;
  for (auto it = all.lower_bound(start); it != all.end() && it->first.starts_with(start);
       it = all.erase(it)) {
    taken[it->first.substr(start.size())] = it->second;
  }
  return taken;
}

process::Command command_from(process::Environment parts, const process::Environment& ranks) {
  process::Command command{.environment = take_starting(parts, set_part),
                           .directory = parts[directory_part]};
  command.environment.insert(ranks.begin(), ranks.end());
  for (const auto& [name, value] : take_starting(parts, unset_part))
    command.environment.erase(name);
  const process::Environment words = take_starting(parts, word_part);
  for (size_t i = 0; i < words.size(); ++i)
    command.arguments.push_back(words.at(std::to_string(i)));
  // The agent is to hear from the rank's own program alone.
  command.environment.erase(protocol::variables::agent_socket);
  command.environment.erase(protocol::variables::rescue_socket);
  return command;
}

void prepare_mounts(const process::Environment& environment) {
  const auto config = environment.find(container_variable);
  if (config == environment.end()) return;
  for (const host::Mount& mount : decode_container(config->second).mounts) {
    // Another node may just have made it.
    refresh_if_missing(mount.source);
    host::prepare_source(mount);
  }
}

// If its rank fails, the supervisor ends this one too.
void wait_for_mark(const fs::path& mark) {
  for (auto pause = 20ms; !fs::exists(mark); pause = std::min<decltype(pause)>(2 * pause, 1s)) {
    std::this_thread::sleep_for(pause);
    refresh_if_missing(mark);
  }
}

void run_once(const process::Environment& parts, const process::Environment& ranks) {
  const fs::path mark = parts.at(mark_part);
  if (parts.at(lock_part).empty()) return wait_for_mark(mark);
  const Fd lock = host::lock_on_node(parts.at(lock_part));
  if (fs::exists(mark)) return;
  process::Command command = command_from(parts, ranks);
  prepare_mounts(command.environment);
  const Fd nothing = open_file("/dev/null", O_RDONLY);
  // The rank's standard input and output are its program's alone.
  command.descriptors = {{STDIN_FILENO, nothing.get()}, {STDOUT_FILENO, STDERR_FILENO}};
  command.death_signal = SIGKILL;
  if (const process::Exit exit = process::wait_for(process::spawn(command)); !exit.ok()) {
    throw Error("{} in node_setup {}", parts.at(name_part), exit.text());
  }
  make_directories(mark.parent_path());
  open_file(mark, O_WRONLY | O_CREAT);
}

}  // namespace

process::Command command_after_setup(const spec::Submission& submission, const plan::Place& place,
                                     const host::Scratch& scratch,
                                     const process::Environment& inherited) {
  using Each = spec::SetupProgram::Each;
  const spec::JobSpec& job = submission.job;
  process::Command command = rank_command(submission, place, scratch, inherited);
  if (job.setup_programs.empty()) return command;

  const plan::Replica replica = plan::replica_at(job, place.rank);
  const process::Environment ranks = command.environment;
  size_t count = 0;
  for (const spec::SetupProgram& program : job.setup_programs) {
    if (!program.role.empty() && program.role != replica.role->name) continue;
    process::Environment parts =
        parts_of(setup_command(job, program, place, scratch, inherited), ranks);
    const std::string& name = parts[name_part] = program.keys.name;
    const fs::path directory = scratch.tmpdir().parent_path() / "node_setup" / name;
    make_directories(directory);
    const std::string whose = program.each == Each::rank ? replica.name() : "node";
    parts[lock_part] = directory / (whose + ".lock");
    parts[mark_part] = directory / (whose + ".done");
    if (program.each == Each::job) {
      parts[mark_part] = fs::path(job.stage) / "node_setup" / name;
      if ((program.role.empty() ? place.rank : replica.index) != 0) parts[lock_part].clear();
    }
    const std::string prefix = program_prefix(count++);
    for (auto& [part, value] : parts) command.environment[prefix + part] = std::move(value);
  }
  command.environment[ranks_directory_variable] = std::exchange(command.directory, "/");
  command.arguments.insert(command.arguments.begin(), {process::sgang_program(), "setup-programs"});
  return command;
}

void run_setup_programs(process::Command command) {
  const auto directory = command.environment.extract(ranks_directory_variable);
  if (!directory) throw InputError("`sgang setup-programs` is started by a rank's agent");
  command.directory = directory.mapped();
  std::vector<process::Environment> programs;
  while (command.environment.contains(program_prefix(programs.size()) + name_part))
    programs.push_back(take_starting(command.environment, program_prefix(programs.size())));
  for (const process::Environment& parts : programs) run_once(parts, command.environment);
  prepare_mounts(command.environment);
  process::replace_with(command);
}

}  // namespace sgang::rank
