#pragma once

#include "base/clock.h"
#include "comm/protocol/channel.h"
#include "launcher/host/gpu_meter.h"
#include "launcher/host/memory_kills.h"
#include "launcher/host/scratch.h"
#include "launcher/plan/task.h"
#include "launcher/process/group_guard.h"
#include "launcher/rank/launch/lookout.h"
#include "launcher/rank/program_socket.h"
#include "launcher/rank/rescue/service.h"
#include "launcher/rank/warning.h"
#include "launcher/store/output.h"

namespace sgang::rank {

// One run of a rank's program, as its agent's child. It has a process group of its own, so that
// Slurm's signals come to the agent, which gives each to the processes that it is meant for.
class Program {
 public:
  // Throws Error if it cannot be started. `rescue` is null where the job has none.
  Program(const protocol::Start& start, const spec::Submission& submission,
          const host::Scratch& scratch, const std::string& secret, rescue::Service* rescue,
          Clock::time_point now);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  pid_t pid() const { return pid_; }
  // To the process that speaks for the rank. Closed while there is none.
  protocol::Channel& channel() { return socket_.line(); }
  void heard(Clock::time_point now) {
    if (in_place_) heard_ = now;
  }
  void watch_lifeline() { socket_.watch_lifeline(); }
  // True once, when that process has died. It may be long before check() gives an end.
  bool take_death() { return socket_.take_death(); }
  // Answers the processes that have called the agent. One without channel() may have said why a
  // restart would not help: this returns the first such reason, once. It also ends a program
  // that has started a launcher where none may run, and returns why.
  std::optional<std::string> take_failure(Clock::time_point now);
  // A program that recovers in place saves when the supervisor says so, must keep beating, and is
  // killed at once when it is not wanted. The engine begins so, and a command does not.
  void declare(protocol::Recovery recovery);
  void conclude() { declare(protocol::Recovery::restart); }
  std::vector<protocol::GpuUse> gpu_use() { return gpu_meter_->take(); }

  // What to poll for before the next check().
  std::vector<pollfd> interests() const;

  // Tells it to save and exit, once. What it started may then outlive it to finish saving. A kept
  // loop first hands over its state.
  void warn(int signal);
  // The same, on the supervisor's order for the whole job.
  void stop(int signal);
  int warning_signal() const { return warning_signal_; }
  // Gives it a signal that came for the task. False if that is to be taken as a request to stop.
  bool pass_on(int signal) const;
  // For stopping and continuing it.
  void signal_group(int signal) const;
  // Ends it soon, by SIGTERM first unless it recovers in place. A kept loop first hands over its
  // state.
  void terminate(Clock::time_point now);
  void log(const std::string& line) const;

  // Reaps, and kills a program that has been frozen for too long. Gives its end once it has one.
  std::optional<protocol::Exited> check(Clock::time_point now);

 private:
  // False when no child is left.
  bool reap(Clock::time_point now);
  // Does what has been waiting for a kept loop.
  void follow_hand_over(Clock::time_point now);

  comm::MemberId member_;
  bool in_place_;
  Duration silence_;
  Duration grace_;
  int warning_signal_;
  rescue::Service* rescue_;
  fs::path log_;
  store::Output output_;
  ProgramSocket socket_;
  fs::path secret_path_;
  pid_t pid_ = 0;
  std::optional<process::GroupGuard> group_;
  host::MemoryKills memory_kills_;
  std::optional<host::GpuMeter> gpu_meter_;
  std::optional<Lookout> lookout_;

  std::optional<process::Exit> exit_;
  Clock::time_point exited_at_;
  std::optional<Clock::time_point> heard_;
  std::optional<Clock::time_point> stopped_;
  std::optional<Clock::time_point> kill_at_;
  std::optional<Warning> warning_;
  // What waits for a kept loop to hand over its state, and until when.
  std::optional<int> held_warning_;
  bool held_end_ = false;
  std::optional<Clock::time_point> held_until_;
  bool told_to_stop_ = false;
  bool frozen_ = false;
};

}  // namespace sgang::rank
