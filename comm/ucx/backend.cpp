#include "comm/ucx/backend.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "comm/core/address_book.h"
#include "comm/ucx/executor.h"

namespace sgang::comm {
namespace {

// A wait spins, then offers its core to other ranks, then sleeps.
constexpr auto spin_time = 20us;
constexpr auto yield_time = 1ms;
// Bounds how late a deadline or UCX's keepalive is looked at.
constexpr Duration longest_sleep = 20ms;

// Decides which thread drives the executor: the caller while it is in a call, and otherwise the
// background thread, if there is one.
class UcxCommunicator final : public Communicator {
 public:
  UcxCommunicator(std::unique_ptr<ucx::Links> links, Generation generation, MemberId self,
                  const UcxOptions& options)
      : generation_(std::move(generation)),
        rank_(rank_of(generation_, self)),
        links_(std::move(links)),
        executor_(*links_, generation_, rank_, options) {
    links_->connect(generation_, rank_);
    if (options.background_progress && size() > 1) background_ = std::thread([this] { drive(); });
  }

  ~UcxCommunicator() override {
    if (!background_.joinable()) return;
    {
      const Turn turn(*this);
      closing_ = true;
    }
    background_.join();
  }

  const Generation& generation() const override { return generation_; }
  int rank() const override { return rank_; }

  Ticket start(const Operation& operation) override {
    const Turn turn(*this);
    throw_if_failed();
    return executor_.start(operation);
  }

  void wait(Ticket ticket) override { wait_any({&ticket, 1}); }

  size_t wait_any(std::span<const Ticket> tickets) override {
    const Turn turn(*this);
    // The clock is read only now and then, since that takes as long as a message in shared memory.
    constexpr int spins_per_look = 64;
    Clock::time_point quiet_since;  // the epoch while things happen
    for (int spins = 0;;) {
      for (size_t i = 0; i < tickets.size(); ++i) {
        if (executor_.finished(tickets[i])) return i;
      }
      throw_if_failed();
      if (executor_.advance()) {
        spins = 0;
        quiet_since = {};
        continue;
      }
      if (++spins < spins_per_look) continue;
      const auto now = Clock::now();
      if (quiet_since == Clock::time_point{}) quiet_since = now;
      const auto quiet = now - quiet_since;
      if (quiet < spin_time) {
        spins = 0;
      } else if (quiet < yield_time) {
        ::sched_yield();
      } else if (!executor_.watch()) {
        links_->sleep(longest_sleep);
      }
    }
  }

  void poll() override {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || (background_.joinable() && !executor_.idle())) return;
    while (executor_.advance()) {
    }
  }

  void interrupt(const Broken& cause) override {
    std::call_once(interrupt_once_, [&] {
      interruption_ = cause;
      interrupted_ = true;
      links_->worker().wake();
      if (generation_.address_book) generation_.address_book->interrupt(cause);
    });
  }

  std::string transport(int peer) override {
    const Turn turn(*this);
    executor_.look_up({peer});
    return links_->transport(peer);
  }

 private:
  // Takes the executor from the background thread for the length of a call.
  class Turn {
   public:
    explicit Turn(UcxCommunicator& owner) : owner_(owner) {
      if (!owner_.background_.joinable()) return;
      owner_.wanted_ = true;
      if (!owner_.mutex_.try_lock()) {
        owner_.links_->worker().wake();
        owner_.mutex_.lock();
      }
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      if (!owner_.background_.joinable()) return;
      owner_.wanted_ = false;
      const bool needed = owner_.background_has_work();
      owner_.mutex_.unlock();
      if (needed) owner_.work_.notify_one();
    }

   private:
    UcxCommunicator& owner_;
  };

  bool background_has_work() const {
    return closing_ || (!wanted_ && !executor_.idle() && !executor_.failure() && !error_);
  }

  void drive() {
    std::unique_lock lock(mutex_);
    for (;;) {
      work_.wait(lock, [this] { return background_has_work(); });
      if (closing_) return;
      try {
        if (!executor_.advance() && !executor_.watch()) links_->sleep(longest_sleep);
      } catch (const std::exception&) {
        error_ = std::current_exception();
      }
    }
  }

  void throw_if_failed() {
    if (error_) std::rethrow_exception(error_);
    if (interrupted_ && !executor_.failure()) executor_.fail(*interruption_);
    if (executor_.failure()) std::rethrow_exception(executor_.failure());
  }

  Generation generation_;
  int rank_;
  std::unique_ptr<ucx::Links> links_;
  ucx::Executor executor_;

  std::once_flag interrupt_once_;
  std::optional<Broken> interruption_;
  std::atomic<bool> interrupted_ = false;

  std::mutex mutex_;
  std::condition_variable work_;
  std::atomic<bool> wanted_ = false;
  bool closing_ = false;
  std::exception_ptr error_;
  std::thread background_;
};

class UcxEndpoint final : public Endpoint {
 public:
  UcxEndpoint(const ucx::Context& context, const UcxOptions& options)
      : links_(std::make_unique<ucx::Links>(context, options.host)), options_(options) {}

  std::string address() const override { return links_->address(); }
  uint64_t host() const override { return links_->memory().address().host; }
  std::unique_ptr<Communicator> connect(Generation generation, MemberId self) override {
    return std::make_unique<UcxCommunicator>(std::move(links_), std::move(generation), self,
                                             options_);
  }

 private:
  std::unique_ptr<ucx::Links> links_;
  UcxOptions options_;
};

class UcxBackend final : public Backend {
 public:
  explicit UcxBackend(UcxOptions options) : options_(std::move(options)) {}
  std::unique_ptr<Endpoint> open() override {
    return std::make_unique<UcxEndpoint>(context_, options_);
  }

 private:
  ucx::Context context_ = ucx::make_context();
  UcxOptions options_;
};

}  // namespace

std::unique_ptr<Backend> make_ucx_backend(const UcxOptions& options) {
  return std::make_unique<UcxBackend>(options);
}

}  // namespace sgang::comm
