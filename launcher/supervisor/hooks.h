#pragma once

#include <functional>
#include <list>

#include "launcher/host/hook.h"
#include "launcher/host/scratch.h"
#include "launcher/store/output.h"
#include "launcher/supervisor/journal.h"

namespace sgang::supervisor {

// Runs the job's `setup`, staging and `teardown` on the supervisor's host, with their output in its
// log. What they leave running in the background ends with this.
class Hooks {
 public:
  struct Failure {
    std::string reason;
    int exit_code = 0;
  };

  Hooks(const spec::JobSpec& job, Journal& journal, bool echo);
  Hooks(const Hooks&) = delete;
  Hooks& operator=(const Hooks&) = delete;
  ~Hooks();

  // Runs it unless an earlier supervisor of this allocation has. `go_on` is called while it runs,
  // and waits for a moment.
  std::optional<Failure> set_up(const std::function<bool()>& go_on);
  std::optional<Failure> tear_down(store::State state, int exit_code,
                                   const std::function<bool()>& go_on);

  // Fetches images and buckets; and when the job has ended, copies its changes back.
  std::optional<Failure> stage_in(const std::function<bool()>& go_on);
  std::optional<Failure> stage_out(const std::function<bool()>& go_on);

  // This process's, with what `setup` exported.
  process::Environment environment() const;

 private:
  process::Environment hook_environment();
  std::optional<Failure> stage(const std::string& step, const std::function<bool()>& go_on);
  std::optional<Failure> run(const std::string& name, process::Command command,
                             const std::function<bool()>& go_on);

  const spec::JobSpec& job_;
  Journal& journal_;
  bool echo_;
  std::string exports_;
  std::optional<host::Scratch> scratch_;
  std::vector<pid_t> groups_;
  std::list<store::Output> outputs_;
};

}  // namespace sgang::supervisor
