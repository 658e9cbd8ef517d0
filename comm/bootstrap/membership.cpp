#include "comm/bootstrap/membership.h"

#include <fcntl.h>
#include <sys/eventfd.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/text.h"
#include "comm/bootstrap/pmix.h"
#include "comm/protocol/channel.h"
#include "comm/protocol/variables.h"

namespace sgang::comm {
namespace {

constexpr Duration beat_interval = 250ms;

std::atomic<bool> stop_signalled = false;

Generation exchange_through_pmix(const Identity& self, const std::string& address) {
  const Generation mine{.members = {{self.id, self.name, address}}};
  Generation all{.number = self.pmix_generation};
  for (const std::string& text : pmix_allgather(protocol::encode(protocol::Issue{mine}))) {
    all.members.push_back(
        std::get<protocol::Issue>(protocol::decode(text)).generation.members.at(0));
  }
  return all;
}

// A thread listens to the agent, so that an Abort reaches a rank that is inside a collective.
class ProcessMembership final : public Membership {
 public:
  ProcessMembership(std::unique_ptr<Backend> backend, Identity identity)
      : backend_(std::move(backend)), self_(std::move(identity)), agent_(Fd(self_.agent)) {
    // At once, before anything that might fail: see pmix_allgather().
    if (self_.pmix_generation != 0 || self_.rendezvous) {
      const std::unique_ptr<Endpoint> endpoint = backend_->open();
      const std::string address = endpoint->address();
      first_ = endpoint->connect(self_.rendezvous
                                     ? meet(*self_.rendezvous, {self_.id, self_.name, address})
                                     : exchange_through_pmix(self_, address),
                                 self_.id);
    }
    if (supervised()) listener_ = std::thread([this] { listen(); });
  }

  ~ProcessMembership() override {
    if (!supervised()) return;
    ::eventfd_write(closing_.get(), 1);
    listener_.join();
    agent_.drain();
  }

  Communicator* join(const std::string& cause) override {
    if (first_) return enter(std::move(first_));
    const std::unique_ptr<Endpoint> endpoint = backend_->open();
    std::optional<Generation> generation = next_generation(endpoint->address(), cause);
    // The old communicator closes only now that every survivor has left it, or they would take its
    // closing for another death.
    return enter(generation ? endpoint->connect(*std::move(generation), self_.id) : nullptr);
  }

  void leave() override { enter(nullptr); }

  bool supervised() const override { return self_.agent >= 0; }
  bool stop_requested() const override { return supervised() ? stop_ : stop_signalled; }
  bool regroup_requested() const override { return regroup_ == generation_; }

  void report(const protocol::Message& message) override {
    const std::scoped_lock lock(mutex_);
    agent_.send(message);
  }

 private:
  Communicator* enter(std::unique_ptr<Communicator> next) {
    const std::scoped_lock lock(mutex_);
    std::swap(communicator_, next);
    if (communicator_) generation_ = communicator_->generation().number;
    deliver_abort();
    return communicator_.get();
  }

  std::optional<Generation> next_generation(const std::string& address, const std::string& cause) {
    if (!supervised()) return Generation{generation_ + 1, {{self_.id, self_.name, address}}};

    std::unique_lock lock(mutex_);
    agent_.send(protocol::Ready{address, cause});
    const auto answered = [this] { return issued_ || dismissed_ || !agent_.open(); };
    // A peer that is still in the last step may be waiting for the end of what this rank sent.
    for (Duration pause = 1ms; !answered_.wait_for(lock, pause, answered);) {
      if (communicator_ && cause.empty()) communicator_->poll();
      pause = std::min<Duration>(2 * pause, 50ms);
    }
    if (!issued_ && !dismissed_) throw Error("lost the rank agent");
    return std::exchange(issued_, std::nullopt);
  }

  void deliver_abort() {
    if (!communicator_ || abort_.generation != generation_) return;
    const auto lost = abort_.lost != 0 ? std::optional(abort_.lost) : std::nullopt;
    communicator_->interrupt(Broken(lost, abort_.reason));
  }

  void handle(const protocol::Message& message) {
    std::visit(protocol::Overloaded{
                   [&](const protocol::Issue& issue) { issued_ = issue.generation; },
                   [&](const protocol::Abort& abort) {
                     abort_ = abort;
                     deliver_abort();
                   },
                   [&](const protocol::Regroup& regroup) { regroup_ = regroup.generation; },
                   [&](const protocol::Stop&) { stop_ = true; },
                   [&](const protocol::Dismiss&) { dismissed_ = true; },
                   [](const auto&) {},
               },
               message);
  }

  void listen() {
    std::unique_lock lock(mutex_);
    for (auto next_beat = Clock::now(); agent_.open();) {
      if (Clock::now() >= next_beat) {
        agent_.send(protocol::Beat{});
        if (stop_signalled.exchange(false)) agent_.send(protocol::Warned{});
        next_beat = Clock::now() + beat_interval;
      }
      std::array<pollfd, 2> fds{{agent_.interest(), {closing_.get(), POLLIN, 0}}};
      lock.unlock();
      ::poll(fds.data(), fds.size(), poll_timeout(next_beat));
      lock.lock();
      if (fds[1].revents != 0) return;
      for (const protocol::Message& message : agent_.pump()) handle(message);
      answered_.notify_all();
    }
    if (communicator_) communicator_->interrupt(Broken(std::nullopt, "lost the rank agent"));
  }

  std::unique_ptr<Backend> backend_;
  Identity self_;
  std::unique_ptr<Communicator> first_;
  std::atomic<uint64_t> generation_ = 0;
  std::atomic<uint64_t> regroup_ = 0;
  std::atomic<bool> stop_ = false;

  std::mutex mutex_;  // guards all below
  std::condition_variable answered_;
  protocol::Channel agent_;
  std::unique_ptr<Communicator> communicator_;
  std::optional<Generation> issued_;
  protocol::Abort abort_;
  bool dismissed_ = false;

  Fd closing_{::eventfd(0, EFD_CLOEXEC)};
  std::thread listener_;
};

template <typename Number>
std::optional<Number> number_in(const char* variable) {
  return to_number<Number>(get_env(variable).value_or(""));
}

}  // namespace

Identity Identity::from_environment() {
  namespace variables = protocol::variables;
  Identity self;
  self.agent = number_in<int>(variables::agent_fd).value_or(-1);
  if (self.agent >= 0) {
    ::fcntl(self.agent, F_SETFD, FD_CLOEXEC);
    self.id = number_in<MemberId>(variables::member).value_or(0);
    self.pmix_generation = number_in<uint64_t>(variables::pmix_generation).value_or(0);
  } else if (const auto rank = pmix_rank()) {
    self = {.id = static_cast<MemberId>(*rank) + 1,
            .name = fmt::format("rank-{}", *rank),
            .pmix_generation = 1};
  }
  if (const auto role = get_env(variables::role)) {
    self.name = *role + "-" + get_env(variables::role_index).value_or("0");
  }
  return self;
}

std::unique_ptr<Membership> make_membership(std::unique_ptr<Backend> backend, Identity identity) {
  return std::make_unique<ProcessMembership>(std::move(backend), std::move(identity));
}

void request_stop() { stop_signalled = true; }

}  // namespace sgang::comm
