#pragma once

#include <exception>
#include <list>

#include "comm/ucx/backend.h"
#include "comm/ucx/stall.h"
#include "comm/ucx/transfers.h"

namespace sgang::comm::ucx {

// Runs operations on the links, and turns the first thing that goes wrong into the generation's
// failure. Collectives run one after another, and sends and receives beside them. Not thread-safe.
class Executor {
 public:
  Executor(Links& links, const Generation& generation, int rank, const UcxOptions& options);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  Ticket start(const Operation& given);
  // Moves data. True if anything happened.
  bool advance();
  // When nothing has for a while: looks for lost peers, notes, stalls and deadlines. True likewise.
  bool watch();
  bool finished(Ticket ticket) const;
  bool idle() const { return collectives_.empty() && pairwise_.empty(); }

  // As Links::look_up(), and an interrupted wait also becomes the generation's failure.
  void look_up(std::vector<int> peers);

  // Keeps only the first failure, and tells the neighbours of it.
  void fail(const Broken& cause);
  const std::exception_ptr& failure() const { return failure_; }

 private:
  struct Running {
    explicit Running(Links& links) : transfers(links) {}

    Transfers transfers;
    Ticket ticket{};
    // From when it was first seen waiting, which spares a quick one the reading of the clock.
    std::optional<Clock::time_point> since;
  };
  using Queue = std::list<Running>;

  struct Plan {
    Verb verb;
    DataType type;
    size_t count;
    int peer;
    std::shared_ptr<const std::vector<Round>> rounds;
  };

  std::shared_ptr<const std::vector<Round>> plan_for(const Operation& operation);
  bool watch_waiting();
  bool advance(Queue& queue, Queue::iterator running);
  bool is_held_up(Queue::iterator pairwise) const;
  void hear(const Note& note);
  void check_time(Running& running, Clock::time_point now);
  void lose(int peer, const std::string& how);
  void disagree(const Note& note);
  void end(std::exception_ptr failure, const Note& note);
  const std::string& name(int rank) const { return generation_.members.at(rank).name; }

  Links& links_;
  const Generation& generation_;
  int rank_;
  Algorithm algorithm_;
  StallWatch stalls_;
  uint64_t tickets_ = 0;
  uint64_t started_ = 0;  // collectives
  Queue collectives_;
  Queue pairwise_;
  Queue spare_;
  std::vector<Plan> plans_;  // a training step repeats the same few
  std::exception_ptr failure_;
};

}  // namespace sgang::comm::ucx
