#pragma once

#include <array>

#include "engine/train/saver.h"

namespace sgang::engine {

// One rank's part in a run, as transactions: begin, reduce, commit. It keeps the state the same on
// every rank across generations, and saves it.
//
// Every call but commit() may throw comm::Broken, which leaves the last committed state whole. The
// way on is join().
class Session {
 public:
  Session(const Config& config, Strategy& strategy, comm::Membership& membership);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { membership_.leave(); }

  // Enters the next generation with the most advanced state that any member has, or else the
  // newest checkpoint's, or else the initial one. False if this rank is no longer needed.
  bool join(const std::string& cause);
  comm::Communicator& communicator() const { return *communicator_; }
  const checkpoint::Progress& progress() const { return progress_; }

  // The parts of the next `samples` that this rank computes, with one pass of the model each.
  std::vector<Share> begin(size_t samples);
  // Takes this rank's score, and returns the sum of all.
  Score reduce(const Score& score);
  // `epoch` and `offset` are the data position after the step.
  void commit(uint64_t epoch, uint64_t offset);

  // What the ranks agreed on in the last join() or reduce(), to be done between steps.
  bool stopping() const { return agreed(Vote::stop); }
  bool regrouping() const { return agreed(Vote::regroup); }
  // Between steps: starts and finishes periodic checkpoints.
  void keep_saving();
  // Returns once the present state is in a published checkpoint.
  void save();

 private:
  // A step's gradients travel with these sums, so agreeing costs no round of its own.
  enum class Vote : uint8_t { loss, correct, stop, regroup, save, still_writing, count };

  // What a member tells the others on joining.
  struct Report {
    checkpoint::Progress progress;
    uint64_t incarnation = 0;  // 0: it has no state
    uint64_t saved_step = 0;
    bool owes_checkpoint = false;
    bool stop = false;
  };

  double& vote(Vote which) { return votes_[static_cast<size_t>(which)]; }
  bool agreed(Vote which) const { return votes_[static_cast<size_t>(which)] > 0; }
  void exchange_reports();
  void load();
  void catch_up();

  const Config& config_;
  Strategy& strategy_;
  comm::Membership& membership_;
  comm::Communicator* communicator_ = nullptr;
  Saver saver_;

  checkpoint::Progress progress_;
  uint64_t incarnation_ = 0;
  uint64_t saved_step_ = 0;  // a step that is known to need no saving
  bool owes_checkpoint_ = false;
  Clock::time_point last_save_ = Clock::now();
  std::vector<Report> reports_;
  std::array<double, static_cast<size_t>(Vote::count)> votes_{};
};

// Throws InputError if a run with this configuration could not continue from its newest checkpoint.
void require_resumable(const Config& config, const Strategy& strategy);

}  // namespace sgang::engine
