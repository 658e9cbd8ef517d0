#pragma once

#include "engine/step/transaction.h"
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
class Session final : public Transaction {
 public:
  // What commit() will do.
  struct Decision {
    Update update;
    checkpoint::Progress progress;
  };

  Session(const Config& config, Strategy& strategy, comm::Membership& membership);
  ~Session() override { membership_.leave(); }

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

 private:
  StateSummary& summary() override { return state_.own; }
  const StateSummary& summary() const override { return state_.own; }
  bool replicated() const override { return strategy_.replicated(); }
  bool reconcile(comm::Communicator& communicator) override {
    return state_.reconcile(communicator);
  }
  Saver::Contents contents() override;

  Strategy& strategy_;
  State state_;
  checkpoint::Progress heard_;
};

// Throws InputError if it is not.
void require_finite(double loss, const char* what, uint64_t step);

}  // namespace sgang::engine
