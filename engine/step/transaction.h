#pragma once

#include <array>

#include "engine/step/saver.h"
#include "engine/step/state_summary.h"

namespace sgang::engine {

// What a step is, whoever computes it: the engine, or a program through the C API. The ranks enter
// generations, vote beside their gradients, commit without each other, and save between steps.
//
// Any call that needs other ranks may throw comm::Broken, which leaves the last committed state
// whole. The way on is join().
class Transaction {
 public:
  Transaction(const Config& config, comm::Membership& membership)
      : config_(config), membership_(membership), saver_(config, membership) {}
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  virtual ~Transaction() = default;

  // Enters the next generation. False if this rank is no longer needed.
  bool join(const std::string& cause);
  // The two halves of join(). leave_for_next() returns null if this rank is no longer needed.
  comm::Communicator* leave_for_next(const std::string& cause);
  void enter(comm::Communicator& communicator);
  // Whether any join since the last call has gone back to a checkpoint.
  bool take_went_back() { return std::exchange(went_back_, false); }
  comm::Communicator& communicator() const { return *communicator_; }
  const checkpoint::Progress& progress() const { return summary().progress; }

  // What the ranks last agreed on, to be done between steps.
  bool stopping() const { return agreed(Vote::stop); }
  bool regrouping() const { return agreed(Vote::regroup); }
  // Between steps: finishes periodic checkpoints, and starts one that is due if it `may_start`.
  void keep_saving(bool may_start = true);
  // Returns once the present state is in a published checkpoint. No later loss has shown that it is
  // fit to train on from, so at a pause the one before it stays too. After a loss that was not
  // finite, all stay.
  enum class Occasion : uint8_t { pause, end, bad_loss };
  void save(Occasion occasion);

 protected:
  // A step's gradients travel with these sums, so agreeing costs no round of its own.
  enum class Vote : uint8_t { loss, correct, stop, regroup, save, still_writing, unsettled, count };

  virtual StateSummary& summary() = 0;
  virtual const StateSummary& summary() const = 0;
  // Whether any one rank that survives has the whole state.
  virtual bool replicated() const = 0;
  // A collective that brings all ranks' states to one step, and calls share_requests(). True if
  // they went back to a checkpoint, or to the start, for that.
  virtual bool reconcile(comm::Communicator& communicator) = 0;
  virtual Saver::Contents contents() = 0;

  double& vote(Vote which) { return votes_[static_cast<size_t>(which)]; }
  bool agreed(Vote which) const { return votes_[static_cast<size_t>(which)] > 0; }
  // When the interval between checkpoints runs out. Never, if it is counted in steps.
  Clock::time_point next_save_time() const;
  bool time_to_save() const { return Clock::now() >= next_save_time(); }
  bool saves_at(uint64_t step) const;
  // Whether keep_saving() has anything to do. The same on every rank.
  bool saving_due() const;
  comm::Ticket start_voting(double loss, double correct, bool keeps_time, bool settled);
  void finish_voting(comm::Ticket votes);
  // The part of a commit that is the same for all.
  void advance(const checkpoint::Progress& next);

  const Config& config_;
  comm::Membership& membership_;
  Saver saver_;

 private:
  [[noreturn]] void give_up(const std::string& reason);

  comm::Communicator* communicator_ = nullptr;
  bool went_back_ = false;
  Clock::time_point last_save_ = Clock::now();
  std::array<double, static_cast<size_t>(Vote::count)> votes_{};
};

}  // namespace sgang::engine
