#pragma once

#include <list>
#include <optional>

#include "base/memory.h"
#include "comm/core/schedule.h"
#include "comm/ucx/worker.h"

namespace sgang::comm::ucx {

// Runs operations' schedules on a worker, and turns the first thing that goes wrong into the
// generation's failure. Not thread-safe.
class Executor {
 public:
  Executor(Worker& worker, const Generation& generation, int rank);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  Ticket start(const Operation& operation);
  // True if anything happened.
  bool advance();
  bool finished(Ticket ticket) const;
  bool idle() const { return running_.empty(); }

  // Keeps only the first failure, and tells the neighbours of it.
  void fail(const Broken& cause);
  const std::optional<Broken>& failure() const { return failure_; }

 private:
  struct Running {
    Ticket ticket{};
    Operation operation;
    uint64_t sequence = 0;
    Clock::time_point deadline;
    std::vector<Round> rounds;
    size_t round = 0;
    Floats scratch;
    Request send;
    Request receive;
    uint8_t token = 0;  // what a barrier passes round
  };

  void post(Running& running);
  bool advance(Running& running, bool quiet);
  bool transferred(const Request& request, int peer, bool quiet);
  void lose(int peer, const std::string& how);
  void linger(const Request& request, Clock::time_point deadline);

  Worker& worker_;
  const Generation& generation_;
  int rank_;
  uint64_t tickets_ = 0;
  uint64_t collectives_ = 0;
  std::list<Running> running_;
  std::vector<Floats> spare_scratch_;
  std::optional<Broken> failure_;
  // A notice is the rank that was lost, or -1, and the rank that says so.
  std::array<int32_t, 2> notice_in_{};
  std::array<int32_t, 2> notice_out_{};
  Request notice_;
};

}  // namespace sgang::comm::ucx
