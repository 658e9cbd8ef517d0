#pragma once

#include "base/clock.h"
#include "comm/protocol/channel.h"
#include "launcher/host/gpu_meter.h"
#include "launcher/host/memory_kills.h"
#include "launcher/host/scratch.h"
#include "launcher/plan/task.h"
#include "launcher/process/group_guard.h"
#include "launcher/rank/warning.h"
#include "launcher/store/output.h"

namespace sgang::rank {

// Carries the job's lines to `sgang node-setup`, which runs them and then the rest of its
// arguments.
inline constexpr const char* node_setup_variable = "SGANG_NODE_SETUP";

// What a rank runs: the engine, or the user's program, in the task's environment.
process::Command rank_command(const spec::Submission& submission, const plan::Place& place,
                              const host::Scratch& scratch, std::string_view exports = {});

// One run of a rank's program, as its agent's child. It has a process group of its own, so that
// Slurm's signals come to the agent, which gives each to the processes that it is meant for.
class Program {
 public:
  // Throws Error if it cannot be started.
  Program(const protocol::Start& start, const spec::Submission& submission,
          const host::Scratch& scratch, const std::string& secret);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  pid_t pid() const { return pid_; }
  // To the engine, or a command that takes steps. Closed for any other program.
  protocol::Channel& channel() { return channel_; }
  void heard(Clock::time_point now) {
    if (engine_) heard_ = now;
  }
  // Any other program has a named pipe, to say why a restart would not help.
  // Gives the first reason, once.
  std::optional<std::string> take_failure();
  // From here on it is a program like any other.
  void conclude();
  std::vector<protocol::GpuUse> gpu_use() { return gpu_meter_->take(); }

  // What to poll for before the next check().
  std::vector<pollfd> interests() const;

  // Tells it to save and exit, once. What it started may then outlive it to finish saving.
  void warn(int signal);
  int warning_signal() const { return warning_signal_; }
  // Gives it a signal that came for the task. False if that is to be taken as a request to stop.
  bool pass_on(int signal) const;
  // For stopping and continuing it.
  void signal_group(int signal) const;
  // Ends it soon, politely if it is not the engine.
  void terminate(Clock::time_point now);

  // Reaps, and kills a program that has been frozen for too long. Gives its end once it has one.
  std::optional<protocol::Exited> check(Clock::time_point now);

 private:
  // False when no child is left.
  bool reap(Clock::time_point now);

  comm::MemberId member_;
  bool engine_;
  Duration silence_;
  int warning_signal_;
  store::Output output_;
  protocol::Channel channel_;
  fs::path failure_path_;
  Fd failure_pipe_;
  fs::path secret_path_;
  pid_t pid_ = 0;
  std::optional<process::GroupGuard> group_;
  host::MemoryKills memory_kills_;
  std::optional<host::GpuMeter> gpu_meter_;

  std::optional<process::Exit> exit_;
  Clock::time_point exited_at_;
  std::optional<Clock::time_point> heard_;
  std::optional<Clock::time_point> stopped_;
  std::optional<Clock::time_point> kill_at_;
  std::optional<Warning> warning_;
  bool told_to_stop_ = false;
  bool frozen_ = false;
};

}  // namespace sgang::rank
