#include "launcher/rank/recipients.h"

#include <algorithm>
#include <csignal>
#include <set>
#include <thread>

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "launcher/job/word_list.h"

namespace sgang::rank {
namespace {

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

fs::path link_of(const ProcessInfo& process, const char* name) {
  std::error_code gone;
  return fs::read_symlink(fmt::format("/proc/{}/{}", process.pid, name), gone);
}

// Apptainer's own. Two would pass a signal on to a shell that does not, and the others serve the
// image's files, and would stop.
bool serves_container(const ProcessInfo& process) {
  return is_among(process.name, {"starter", "starter-suid", "appinit", "sinit", "squashfuse",
                                 "squashfuse_ll", "fuse-overlayfs", "fuse2fs", "gocryptfs"});
}

// Wrappers that would signal a whole process group, and filters that would only tidy up and die.
bool handles_in_vain(const ProcessInfo& process) {
  return is_among(process.name, {"timeout", "tini", "dumb-init", "uv", "pixi", "sort", "split",
                                 "pv", "gzip", "pigz", "bzip2", "xz", "zstd", "less", "more"});
}

// These signal each worker's whole process group, and kill it within 30 s.
bool is_launcher(const ProcessInfo& process) {
  if (spec::is_one_of("mpirun* mpiexec* orterun orted prterun prte prted hydra_pmi_proxy",
                      process.name))
    return true;
  const std::vector<std::string> words = split(text_of(process, "cmdline"), '\0');
  if (words.empty() || !fs::path(words[0]).filename().native().starts_with("python")) return false;
  const auto target = std::find_if(words.begin() + 1, words.end(),
                                   [](const std::string& word) { return !word.starts_with('-'); });
  return target != words.end() &&
         is_among(fs::path(*target).filename().native(),
                  {"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate",
                   "accelerate-launch", "accelerate.commands.launch", "deepspeed",
                   "deepspeed.launcher.launch", "horovodrun"});
}

// A script's process has the script's name.
bool is_shell(const ProcessInfo& process) {
  return is_among(link_of(process, "exe").filename().native(),
                  {"sh", "bash", "dash", "zsh", "ksh", "ash", "busybox"});
}

// The signals that a script's `trap ACTION SIGNAL...` commands name, as written but for "SIG".
std::set<std::string> trapped_in(std::string_view script) {
  std::set<std::string> names;
  for (size_t at = 0; (at = script.find("trap ", at)) != std::string::npos;) {
    at += std::string_view("trap ").size();
    std::vector<std::string> words(1);
    for (char open = 0; at < script.size(); ++at) {
      const char c = script[at];
      if (open != 0) {
        if (c == open) open = 0;
      } else if (c == '\'' || c == '"') {
        open = c;
      } else if (c == ' ' || c == '\t') {
        words.emplace_back();
      } else if (c == '\0' || std::string_view(";&|)#\n").find(c) != std::string::npos) {
        break;
      } else {
        words.back() += c;
      }
    }
    for (const std::string& word : words)
      names.insert(lower(word).substr(lower(word).starts_with("sig") ? 3 : 0));
  }
  return names;
}

// A shell catches SIGINT in any case, and bash catches every fatal signal for a trap on EXIT. Only
// the script then tells whether the signal has a trap of its own.
bool has_trap(const ProcessInfo& shell, int signal) {
  if (!shell.catches(signal)) return false;
  if (signal != SIGINT && !shell.catches(SIGVTALRM)) return true;
  const std::map<int, std::string> names{{SIGHUP, "hup"},   {SIGINT, "int"},   {SIGQUIT, "quit"},
                                         {SIGUSR1, "usr1"}, {SIGUSR2, "usr2"}, {SIGALRM, "alrm"},
                                         {SIGTERM, "term"}, {SIGXCPU, "xcpu"}};
  if (!names.contains(signal)) return true;
  // bash keeps its script open as descriptor 255, and dash as 10.
  const std::set<std::string> trapped =
      trapped_in(text_of(shell, "cmdline") + text_of(shell, "fd/255") + text_of(shell, "fd/10"));
  return trapped.contains(names.at(signal)) || trapped.contains(std::to_string(signal));
}

// A shell starts such a command with SIGINT and SIGQUIT ignored. bash itself always ignores
// SIGQUIT.
bool runs_in_background(const ProcessInfo& command) {
  return command.ignores(SIGQUIT) && (command.ignores(SIGINT) || !is_shell(command));
}

// PyTorch gives each handlers for SIGFPE and SIGTERM, which only report its death. Others that
// catch SIGFPE, such as Python's faulthandler and UCX, catch SIGILL too.
bool is_loader_worker(const ProcessInfo& process, const ProcessInfo& parent) {
  return process.name == "pt_data_worker" ||
         (parent.catches(SIGCHLD) && process.catches(SIGFPE) && !process.catches(SIGILL) &&
          link_of(process, "exe") == link_of(parent, "exe"));
}

// It ends by itself when the writer does.
bool is_filter(const ProcessInfo& process, const ProcessInfo& parent) {
  const fs::path input = link_of(process, "fd/0");
  return input.native().starts_with("pipe:") && input != link_of(parent, "fd/0");
}

class Search {
 public:
  Search(const ProcessTree& tree, int signal) : tree_(tree), signal_(signal) {}

  // True if it has found a handler.
  bool below(const ProcessInfo& parent, Recipients& found) const {
    bool any = false;
    for (const ProcessInfo& child : tree_.children_of(parent.pid)) {
      const bool handled = !is_loader_worker(child, parent) && from(child, found);
      if (!handled && !is_filter(child, parent)) add_with_descendants(child, found.bystanders);
      any |= handled;
    }
    return any;
  }

 private:
  bool from(const ProcessInfo& process, Recipients& found) const {
    if (is_shell(process)) {
      if (!has_trap(process, signal_)) return pass_over(process, found);
      found.handlers.push_back(process);
      below_trap(process, found);
      return true;
    }
    if (is_launcher(process)) {
      const size_t first = found.handlers.size();
      const bool any = pass_over(process, found);
      for (size_t i = first; i < found.handlers.size(); ++i) {
        if (found.handlers[i].parent == process.pid)
          found.workers.emplace(process.pid, found.handlers[i].pid);
      }
      return any;
    }
    if (!handles(process) || serves_container(process) || handles_in_vain(process))
      return pass_over(process, found);
    found.handlers.push_back(process);
    return true;
  }

  // It looks again, since the process may have been a shell's fork when the tree was read.
  bool handles(const ProcessInfo& process) const {
    if (!process.catches(signal_) && !process.blocks(signal_)) return false;
    for (;; std::this_thread::sleep_for(1ms)) {
      const auto now = look_up(process.pid);
      if (!now) return false;
      if (now->catches(signal_)) return true;
      if (!now->blocks(signal_)) return false;
      // One that keeps the signal blocked reads it with sigwait or a signalfd. But libc and Python
      // block every signal for a moment while they start a process.
      const bool blocks_all = now->blocks(SIGSEGV);
      if (!blocks_all || Clock::now() > masks_settle_at_) return true;
    }
  }

  bool pass_over(const ProcessInfo& process, Recipients& found) const {
    const size_t bystanders = found.bystanders.size();
    if (below(process, found)) return true;
    found.bystanders.resize(bystanders);  // The caller decides for all of them.
    return false;
  }

  // A trap runs only once the command in the foreground has ended, so it cannot pass a signal to
  // it.
  void below_trap(const ProcessInfo& shell, Recipients& found) const {
    bool foreground_handles = false;
    std::vector<pid_t> blockers;
    for (const ProcessInfo& child : tree_.children_of(shell.pid)) {
      const bool in_background = runs_in_background(child);
      Recipients later;
      if (from(child, in_background ? later : found)) {
        foreground_handles |= !in_background;
        for (const ProcessInfo& handler : later.handlers)
          found.background.emplace(shell.pid, handler);
      } else if (!is_filter(child, shell)) {
        add_with_descendants(child, in_background ? found.bystanders : blockers);
      }
    }
    if (!foreground_handles)
      found.blockers.insert(found.blockers.end(), blockers.begin(), blockers.end());
  }

  void add_with_descendants(const ProcessInfo& top, std::vector<pid_t>& list) const {
    if (!serves_container(top)) list.push_back(top.pid);
    for (const ProcessInfo& process : tree_.below(top.pid)) {
      if (!serves_container(process)) list.push_back(process.pid);
    }
  }

  const ProcessTree& tree_;
  int signal_;
  Clock::time_point masks_settle_at_ = Clock::now() + 500ms;
};

}  // namespace

Recipients find_recipients(const ProcessTree& tree, pid_t root, int signal) {
  Recipients found;
  Search(tree, signal).below({.pid = root}, found);
  return found;
}

bool signal_handlers(int signal) {
  const Recipients found = find_recipients(ProcessTree(), ::getpid(), signal);
  for (const ProcessInfo& handler : found.handlers) ::kill(handler.pid, signal);
  return !found.handlers.empty();
}

void signal_everyone(int signal) {
  std::set<pid_t> told;
  // Twice, since what a shell started during the first scan would outlive it.
  for (int scans = 0; scans < 2; ++scans) {
    for (const ProcessInfo& process : ProcessTree().below(::getpid())) {
      if (!serves_container(process) && told.insert(process.pid).second)
        ::kill(process.pid, signal);
    }
  }
}

}  // namespace sgang::rank
