#pragma once

#include <array>

#include "engine/train/saver.h"
#include "engine/train/state.h"

namespace sgang::engine {

// A place in the data.
struct Position {
  uint64_t epoch = 0;
  uint64_t offset = 0;
};

// One rank's part in a run, as transactions: begin, reduce, decide, commit. It keeps the state the
// same on every rank across generations, and saves it.
//
// Every call but commit() may throw comm::Broken, which leaves the last committed state whole. The
// way on is join().
class Session {
 public:
  // What commit() will do.
  struct Decision {
    Update update;
    checkpoint::Progress progress;
  };

  Session(const Config& config, Strategy& strategy, comm::Membership& membership);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { membership_.leave(); }

  // Enters the next generation. False if this rank is no longer needed.
  bool join(const std::string& cause);
  // Whether any join since the last call has gone back to a checkpoint.
  bool take_went_back() { return std::exchange(went_back_, false); }
  comm::Communicator& communicator() const { return *communicator_; }
  const checkpoint::Progress& progress() const { return state_.own.progress; }

  // The parts of the next `samples` that this rank computes: see Strategy::begin().
  std::vector<Share> begin(size_t samples) { return strategy_.begin(samples); }
  // Takes this rank's score, and returns the sum of all.
  Score reduce(const Score& score);
  // Looks at the reduced gradient, which is `loss_scale` times too large. All who hold state call
  // it. `next` is the position after the step.
  Decision decide(Position next, double lr, double loss_scale);
  void commit(const Decision& decision);

  // In place of reduce(), for ranks that have not stepped together: they take `leader`'s progress,
  // and vote. Returns whether all said that they were `settled`.
  bool agree(int leader, bool settled);
  // Whether this rank has a reason to ask for that.
  bool wants_agreement(Clock::time_point last_one) const;

  // What the ranks last agreed on, to be done between steps.
  bool stopping() const { return agreed(Vote::stop); }
  bool regrouping() const { return agreed(Vote::regroup); }
  // Between steps: starts and finishes periodic checkpoints.
  void keep_saving();
  // Returns once the present state is in a published checkpoint.
  void save();

 private:
  // A step's gradients travel with these sums, so agreeing costs no round of its own.
  enum class Vote : uint8_t { loss, correct, stop, regroup, save, still_writing, unsettled, count };

  double& vote(Vote which) { return votes_[static_cast<size_t>(which)]; }
  bool agreed(Vote which) const { return votes_[static_cast<size_t>(which)] > 0; }
  bool time_to_save() const;
  comm::Ticket start_voting(const Score& score, bool keeps_time, bool settled);

  const Config& config_;
  Strategy& strategy_;
  comm::Membership& membership_;
  comm::Communicator* communicator_ = nullptr;
  State state_;
  Saver saver_;

  bool went_back_ = false;
  Clock::time_point last_save_ = Clock::now();
  checkpoint::Progress heard_;
  std::array<double, static_cast<size_t>(Vote::count)> votes_{};
};

// Throws InputError if it is not.
void require_finite(double loss, const char* what, uint64_t step);

}  // namespace sgang::engine
