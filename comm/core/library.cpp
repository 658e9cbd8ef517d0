#include "comm/core/library.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <thread>

#include "comm/core/signature.h"

namespace sgang::comm {
namespace {

class LibraryCommunicator final : public Communicator {
 public:
  LibraryCommunicator(std::unique_ptr<Library> library, Generation generation, int rank)
      : generation_(std::move(generation)), rank_(rank), library_(std::move(library)) {}

  ~LibraryCommunicator() override {
    if (!failure_ && !queue_.empty()) library_->abort();
  }

  const Generation& generation() const override { return generation_; }
  int rank() const override { return rank_; }
  std::string transport(int /*peer*/) override { return library_->name(); }

  Ticket start(const Operation& operation) override {
    require_valid(operation, size());
    if (failure_) std::rethrow_exception(failure_);
    {
      const std::scoped_lock lock(calling_);
      library_->expect(operation);
    }
    queue_.push_back({operation, Clock::now() + operation.timeout});
    const Ticket ticket{finished_ + queue_.size()};
    // A send or receive waits for those that follow it.
    if (!operation.pairwise()) poll();
    return ticket;
  }

  void wait(Ticket ticket) override {
    require_issued(ticket, finished_ + queue_.size());
    for (const auto began = Clock::now(); finished_ < static_cast<uint64_t>(ticket);) {
      if (failure_) std::rethrow_exception(failure_);
      poll();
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
    if (failure_) return;
    const std::scoped_lock lock(calling_);
    try {
      if (interrupted_) throw Broken(*interruption_);
      while (!queue_.empty() && advance()) {
      }
      if (!queue_.empty() && Clock::now() > queue_.front().deadline) {
        throw Broken(std::nullopt, fmt::format("timed out after {:g} s in {}",
                                               to_seconds(queue_.front().operation.timeout),
                                               describe(signature_of(queue_.front().operation))));
      }
    } catch (const Disagreement&) {
      failure_ = std::current_exception();
      // After a comparison nothing is under way, and aborting could keep the others from finding
      // out.
      if (phase_ != Phase::comparing) library_->abort();
    } catch (const std::exception&) {
      failure_ = std::current_exception();
      library_->abort();
    }
  }

  void interrupt(const Broken& cause) override {
    std::call_once(interrupt_once_, [&] {
      interruption_ = cause;
      interrupted_ = true;
      const std::scoped_lock lock(calling_);
      library_->unblock();
    });
  }

 private:
  struct Queued {
    Operation operation;
    Clock::time_point deadline;
    // The greatest signature among the ranks, and the negative of the least.
    std::array<int64_t, 2> extremes{};
  };
  enum class Phase : uint8_t { idle, comparing, working };

  bool advance() {
    if (phase_ != Phase::idle && !library_->finished()) return false;
    if (phase_ == Phase::idle) {
      begin();
    } else if (phase_ == Phase::comparing) {
      work();
    } else {
      queue_.erase(queue_.begin(), queue_.begin() + static_cast<std::ptrdiff_t>(batch_));
      finished_ += batch_;
      phase_ = Phase::idle;
    }
    return true;
  }

  // Sends and receives go with no comparison, since their two ends may batch them differently.
  void begin() {
    auto& [first, deadline, extremes] = queue_.front();
    std::vector<Operation> operations;
    for (batch_ = 0; batch_ < queue_.size() && queue_[batch_].operation.pairwise(); ++batch_) {
      operations.push_back(queue_[batch_].operation);
    }
    phase_ = first.pairwise() ? Phase::working : Phase::comparing;
    if (!first.pairwise()) {
      const auto own = static_cast<int64_t>(signature_of(first));
      extremes = {own, -own};
      operations = {{Verb::allreduce, Buffer::of(std::span(extremes)), Reduction::max}};
      batch_ = 1;
    }
    library_->issue(operations);
  }

  void work() {
    const auto& [operation, deadline, extremes] = queue_.front();
    const Signature own = signature_of(operation);
    for (const auto other :
         {static_cast<Signature>(extremes[0]), static_cast<Signature>(-extremes[1])}) {
      if (other == own) continue;
      throw Disagreement("the ranks disagree: {} started {}, and another {}",
                         generation_.members[rank_].name, describe(own), describe(other));
    }
    phase_ = Phase::working;
    if (operation.verb != Verb::barrier && operation.buffer.count > 0)
      library_->issue({&operation, 1});
  }

  Generation generation_;
  int rank_;
  std::deque<Queued> queue_;
  std::unique_ptr<Library> library_;
  uint64_t finished_ = 0;
  size_t batch_ = 0;
  Phase phase_ = Phase::idle;
  std::exception_ptr failure_;

  std::mutex calling_;  // the library
  std::once_flag interrupt_once_;
  std::optional<Broken> interruption_;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace

std::unique_ptr<Communicator> make_communicator(std::unique_ptr<Library> library,
                                                Generation generation, int rank) {
  return std::make_unique<LibraryCommunicator>(std::move(library), std::move(generation), rank);
}

}  // namespace sgang::comm
