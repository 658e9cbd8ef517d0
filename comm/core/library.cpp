#include "comm/core/library.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "comm/core/signature.h"
#include "cuda/api/checksum.h"

namespace sgang::comm {
namespace {

// 40 bits, so that a sum over the ranks cannot overflow.
int64_t token_of(uint64_t value) { return static_cast<int64_t>(cuda::stirred(value) >> 24); }

// Before each collective the ranks add these up: a roll call. It also confirms the collective
// before it, since a rank answers only if it has finished that one without aborting. A rank that
// needs such a confirmation and has no collective to start calls the roll all the same, and the
// others then call it again.
struct Answer {
  // Differs from call to call. What an aborted kernel passes on in its place is stale.
  int64_t token = 0;
  int64_t starts = 0;     // 1 if it has a collective to start
  int64_t signature = 0;  // that collective's token
};

class LibraryCommunicator final : public Communicator {
 public:
  LibraryCommunicator(std::unique_ptr<Library> library, Generation generation, int rank)
      : generation_(std::move(generation)), rank_(rank), library_(std::move(library)) {
    if (on_gpu_) mover_ = std::thread([this] { move_along(); });
  }

  ~LibraryCommunicator() override {
    {
      const std::scoped_lock lock(mutex_);
      if (!failure_ && !queue_.empty()) library_->abort();
      closing_ = true;
    }
    wanted_.notify_one();
    if (mover_.joinable()) mover_.join();
  }

  const Generation& generation() const override { return generation_; }
  int rank() const override { return rank_; }
  std::string transport(int /*peer*/) override { return library_->name(); }

  Ticket start(const Operation& operation) override {
    require_valid(operation, size());
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    library_->expect(operation);
    queue_.push_back({operation, Clock::now() + operation.timeout});
    const Ticket ticket{++started_};
    // A send or receive waits for those that follow it.
    if (!operation.pairwise()) release();
    return ticket;
  }

  void wait(Ticket ticket) override {
    require_issued(ticket, started_);
    for (const auto began = Clock::now();;) {
      {
        const std::scoped_lock lock(mutex_);
        if (finished_ < static_cast<uint64_t>(ticket)) release();
        if (finished_ >= static_cast<uint64_t>(ticket)) return;
        if (failure_) std::rethrow_exception(failure_);
      }
      if (Clock::now() - began > 100ms) {
        std::this_thread::sleep_for(50us);
      } else {
        std::this_thread::yield();
      }
    }
  }

  size_t wait_any(std::span<const Ticket> tickets) override {
    const auto first = std::ranges::min_element(tickets);
    wait(*first);
    return first - tickets.begin();
  }

  void poll() override {
    const std::scoped_lock lock(mutex_);
    release();
  }

  // It takes no lock, since the thread that has it may be blocked behind the library's work.
  void interrupt(const Broken& cause) override {
    std::call_once(interrupt_once_, [&] {
      interruption_ = cause;
      interrupted_ = true;
      if (on_gpu_) library_->abort();
    });
  }

 private:
  struct Queued {
    Operation operation;
    Clock::time_point deadline;
  };
  enum class Phase : uint8_t { idle, calling_roll, explaining, working };

  bool has_work() const { return !failure_ && finished_ < released_; }

  void release() {
    released_ = started_;
    progress();
    if (has_work()) wanted_.notify_one();
  }

  void move_along() {
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      wanted_.wait(lock, [this] { return closing_ || has_work(); });
      if (closing_) return;
      progress();
      lock.unlock();
      std::this_thread::sleep_for(20us);
    }
  }

  void progress() {
    if (failure_) return;
    try {
      if (interrupted_) throw Broken(*interruption_);
      while (has_work() && advance()) {
      }
      if (has_work() && Clock::now() > queue_.front().deadline) {
        throw Broken(std::nullopt, fmt::format("timed out after {:g} s in {}",
                                               to_seconds(queue_.front().operation.timeout),
                                               describe(signature_of(queue_.front().operation))));
      }
    } catch (const Disagreement&) {
      failure_ = std::current_exception();
      // After a roll call nothing is under way, and aborting could keep the others from finding
      // out.
      if (phase_ != Phase::explaining) library_->abort();
    } catch (const std::exception&) {
      // The interruption knows the cause, of which the library sees only the effect.
      failure_ = interrupted_ ? std::make_exception_ptr(*interruption_) : std::current_exception();
      library_->abort();
    }
  }

  bool advance() {
    if (phase_ != Phase::idle && !library_->finished()) return false;
    if (phase_ == Phase::idle) {
      begin();
    } else if (phase_ == Phase::calling_roll) {
      count_answers();
    } else if (phase_ == Phase::explaining) {
      explain();
    } else {
      unconfirmed_ = on_gpu_ && !queue_.front().operation.pairwise();
      if (!unconfirmed_) finish(batch_);
      phase_ = Phase::idle;
    }
    return true;
  }

  void finish(size_t count) {
    queue_.erase(queue_.begin(), queue_.begin() + static_cast<std::ptrdiff_t>(count));
    finished_ += count;
  }

  // The operation at that place in the queue, if it may be issued.
  const Operation* released(size_t place) const {
    return finished_ + place < released_ ? &queue_[place].operation : nullptr;
  }

  // Sends and receives go with no roll call, since their two ends may batch them differently.
  void begin() {
    const Operation* const next = released(unconfirmed_ ? 1 : 0);
    if (unconfirmed_ || !next->pairwise()) return call_roll(next);
    std::vector<Operation> operations;
    for (batch_ = 0; released(batch_) != nullptr && released(batch_)->pairwise(); ++batch_)
      operations.push_back(*released(batch_));
    phase_ = Phase::working;
    library_->issue(operations);
  }

  void call_roll(const Operation* next) {
    own_ = {.token = token_of(++roll_calls_)};
    if (next != nullptr && !next->pairwise()) {
      own_.starts = 1;
      own_.signature = token_of(static_cast<uint64_t>(signature_of(*next)));
    }
    sums_ = {own_.token, own_.starts, own_.signature};
    phase_ = Phase::calling_roll;
    library_->issue(std::array{Operation{Verb::allreduce, Buffer::of(std::span(sums_))}});
  }

  void count_answers() {
    const Answer all{sums_[0], sums_[1], sums_[2]};
    if (all.token != own_.token * size()) throw Broken(std::nullopt, "another rank has aborted");
    if (std::exchange(unconfirmed_, false)) finish(1);
    phase_ = Phase::idle;
    if (own_.starts == 0 || all.starts != size()) return;

    const Operation& operation = queue_.front().operation;
    if (all.signature != own_.signature * size()) {
      const auto own = static_cast<int64_t>(signature_of(operation));
      extremes_ = {own, -own};
      phase_ = Phase::explaining;
      library_->issue(
          std::array{Operation{Verb::allreduce, Buffer::of(std::span(extremes_)), Reduction::max}});
    } else if (operation.verb == Verb::barrier || operation.buffer.count == 0) {
      finish(1);
    } else {
      batch_ = 1;
      phase_ = Phase::working;
      library_->issue({&operation, 1});
    }
  }

  [[noreturn]] void explain() const {
    const Signature own = signature_of(queue_.front().operation);
    for (const auto other :
         {static_cast<Signature>(extremes_[0]), static_cast<Signature>(-extremes_[1])}) {
      if (other == own) continue;
      throw Disagreement("the ranks disagree: {} started {}, and another {}",
                         generation_.members[rank_].name, describe(own), describe(other));
    }
    throw Broken(std::nullopt, "another rank has aborted");
  }

  Generation generation_;
  int rank_;
  uint64_t started_ = 0;
  std::once_flag interrupt_once_;
  std::optional<Broken> interruption_;
  std::atomic<bool> interrupted_ = false;

  std::mutex mutex_;  // guards all below
  std::condition_variable wanted_;
  bool closing_ = false;
  std::deque<Queued> queue_;
  uint64_t released_ = 0;
  uint64_t finished_ = 0;
  size_t batch_ = 0;
  Phase phase_ = Phase::idle;
  bool unconfirmed_ = false;  // the first in the queue has ended, and needs a roll call
  uint64_t roll_calls_ = 0;
  Answer own_;
  std::array<int64_t, 3> sums_{};
  std::array<int64_t, 2> extremes_{};  // the greatest signature, and the negative of the least
  std::exception_ptr failure_;
  std::unique_ptr<Library> library_;  // after the buffers that it may be using
  const bool on_gpu_ = library_->on_gpu();
  std::thread mover_;
};

}  // namespace

std::unique_ptr<Communicator> make_communicator(std::unique_ptr<Library> library,
                                                Generation generation, int rank) {
  return std::make_unique<LibraryCommunicator>(std::move(library), std::move(generation), rank);
}

}  // namespace sgang::comm
