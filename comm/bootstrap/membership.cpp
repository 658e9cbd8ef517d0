#include "comm/bootstrap/membership.h"

#include <sys/eventfd.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/text.h"
#include "comm/bootstrap/pmix.h"
#include "comm/core/address_book.h"
#include "comm/protocol/agent_socket.h"
#include "comm/protocol/channel.h"
#include "comm/protocol/member_list.h"
#include "comm/protocol/variables.h"

namespace sgang::comm {
namespace {

constexpr Duration beat_interval = 250ms;

std::atomic<bool> stop_signalled = false;

Generation exchange_through_pmix(uint64_t number, const Member& self) {
  const Generation mine{.members = {self}};
  Generation all{.number = number};
  for (const std::string& text : pmix_allgather(protocol::encode(protocol::Peers{mine}))) {
    all.members.push_back(
        std::get<protocol::Peers>(protocol::decode(text)).generation.members.at(0));
  }
  return all;
}

// A thread listens to the agent, so that an Abort reaches a rank that is inside a collective.
class ProcessMembership final : public Membership {
 public:
  ProcessMembership(std::unique_ptr<Backend> backend, Identity identity)
      : backend_(std::move(backend)), self_(std::move(identity)), agent_(Fd(self_.agent)) {
    if (self_.first_generation) {
      first_ = backend_->open()->connect(*self_.first_generation, self_.id);
    } else if (self_.pmix_generation != 0 || self_.rendezvous) {
      // At once, before anything that might fail: see pmix_allgather().
      const std::unique_ptr<Endpoint> endpoint = backend_->open();
      const Member self = member_at(*endpoint);
      first_ =
          endpoint->connect(self_.rendezvous ? meet(*self_.rendezvous, self)
                                             : exchange_through_pmix(self_.pmix_generation, self),
                            self_.id);
    }
    if (has_agent()) listener_ = std::thread([this] { listen(); });
  }

  ~ProcessMembership() override {
    if (!has_agent()) return;
    ::eventfd_write(closing_.get(), 1);
    listener_.join();
    const std::scoped_lock lock(mutex_);
    interrupt_fetches(self_.name + " is leaving");
    agent_.drain();
  }

  Communicator* join(const std::string& cause) override {
    if (first_) return enter(std::move(first_));
    const std::unique_ptr<Endpoint> endpoint = backend_->open();
    std::optional<Generation> generation = next_generation(member_at(*endpoint), cause);
    // The old communicator closes only now that every survivor has left it, or they would take its
    // closing for another death.
    return enter(generation ? endpoint->connect(*std::move(generation), self_.id) : nullptr);
  }

  void leave() override { enter(nullptr); }

  bool supervised() const override { return has_agent() && in_place_; }
  bool stop_requested() const override { return stop_ || (!supervised() && stop_signalled); }
  bool regroup_requested() const override { return regroup_ == generation_; }
  uint64_t saved_step() const override { return saved_step_; }

  void report(const protocol::Message& message) override {
    const std::scoped_lock lock(mutex_);
    if (const auto* declared = std::get_if<protocol::Declare>(&message))
      in_place_ = declared->recovery == protocol::Recovery::in_place;
    if (std::holds_alternative<protocol::Concluded>(message)) in_place_ = false;
    agent_.send(message);
  }

 private:
  bool has_agent() const { return self_.agent >= 0; }

  Communicator* enter(std::unique_ptr<Communicator> next) {
    const std::scoped_lock lock(mutex_);
    std::swap(communicator_, next);
    if (communicator_) generation_ = communicator_->generation().number;
    deliver_abort();
    return communicator_.get();
  }

  Member member_at(const Endpoint& endpoint) const {
    return {self_.id, self_.name, endpoint.address(), endpoint.host()};
  }

  std::optional<Generation> next_generation(const Member& self, const std::string& cause) {
    if (!has_agent()) return Generation{generation_ + 1, {self}};

    std::unique_lock lock(mutex_);
    agent_.send(protocol::Ready{self.address, cause, self.host});
    const auto answered = [this] { return issued_ || dismissed_ || !agent_.open(); };
    // A peer that is still in the last step may be waiting for the end of what this rank sent.
    for (Duration pause = 1ms; !answered_.wait_for(lock, pause, answered);) {
      if (communicator_ && cause.empty()) communicator_->poll();
      pause = std::min<Duration>(2 * pause, 50ms);
    }
    if (!issued_ && !dismissed_) throw Error("{}", disconnection_);
    return std::exchange(issued_, std::nullopt);
  }

  void accept(const protocol::Issue& issue) {
    list_.apply(issue);
    interrupt_fetches("the generation has ended");
    address_book_ =
        std::make_shared<AddressBook>([this, number = issue.generation](std::vector<int> ranks) {
          report(protocol::Fetch{number, std::move(ranks)});
        });
    Generation generation{.number = issue.generation, .address_book = address_book_};
    generation.members.reserve(list_.members().size());
    for (const auto& [slot, id, host] : list_.members())
      generation.members.push_back({id, list_.name_of(slot), "", static_cast<uint64_t>(host)});
    for (const auto& [rank, bytes] : issue.addresses) generation.members.at(rank).address = bytes;
    issued_ = std::move(generation);
  }

  void accept(const protocol::Addresses& answer) {
    if (!address_book_ || answer.generation != list_.generation()) return;
    for (const auto& [rank, bytes] : answer.addresses) address_book_->answer(rank, bytes);
  }

  void interrupt_fetches(const std::string& reason) {
    if (address_book_) address_book_->interrupt(Broken(std::nullopt, reason));
  }

  void deliver_abort() {
    const auto lost = abort_.lost != 0 ? std::optional(abort_.lost) : std::nullopt;
    const Broken cause(lost, abort_.reason);
    if (communicator_ && abort_.generation == generation_) communicator_->interrupt(cause);
    if (address_book_ && abort_.generation == list_.generation()) address_book_->interrupt(cause);
  }

  void handle(const protocol::Message& message) {
    std::visit(protocol::Overloaded{
                   [&](const protocol::Issue& issue) { accept(issue); },
                   [&](const protocol::Addresses& answer) { accept(answer); },
                   [&](const protocol::Abort& abort) {
                     abort_ = abort;
                     deliver_abort();
                   },
                   [&](const protocol::Regroup& regroup) { regroup_ = regroup.generation; },
                   [&](const protocol::Saved& saved) { saved_step_ = saved.step; },
                   [&](const protocol::Stop&) { stop_ = true; },
                   [&](const protocol::Dismiss&) { dismissed_ = true; },
                   [](const auto&) {},
               },
               message);
  }

  void listen() {
    // Ahead of the first beat, at which the agent begins to watch it.
    const std::scoped_lock alive(self_.lifeline);
    std::unique_lock lock(mutex_);
    for (auto next_beat = Clock::now(); agent_.open();) {
      if (Clock::now() >= next_beat) {
        agent_.send(protocol::Beat{.step = step()});
        if (in_place_ && stop_signalled.exchange(false)) agent_.send(protocol::Warned{});
        next_beat = Clock::now() + beat_interval;
      }
      std::array<pollfd, 2> fds{{agent_.interest(), {closing_.get(), POLLIN, 0}}};
      lock.unlock();
      ::poll(fds.data(), fds.size(), poll_timeout(next_beat));
      lock.lock();
      if (fds[1].revents != 0) return;
      try {
        for (const protocol::Message& message : agent_.pump()) handle(message);
      } catch (const std::exception& error) {
        disconnection_ = error.what();
        agent_.close();
      }
      answered_.notify_all();
    }
    if (communicator_) communicator_->interrupt(Broken(std::nullopt, disconnection_));
    interrupt_fetches(disconnection_);
  }

  std::unique_ptr<Backend> backend_;
  Identity self_;
  std::unique_ptr<Communicator> first_;
  std::atomic<uint64_t> generation_ = 0;
  std::atomic<uint64_t> regroup_ = 0;
  std::atomic<bool> stop_ = false;
  std::atomic<uint64_t> saved_step_ = self_.saved_step;
  std::atomic<bool> in_place_ = self_.recovery == protocol::Recovery::in_place;

  std::mutex mutex_;  // guards all below
  std::condition_variable answered_;
  protocol::Channel agent_;
  std::string disconnection_ = "lost the rank agent";  // the error once `agent_` has closed
  protocol::MemberList list_;
  std::shared_ptr<AddressBook> address_book_;  // of the list's generation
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

Identity named_by_role(Identity self) {
  if (const auto role = get_env(protocol::variables::role))
    self.name = *role + "-" + get_env(protocol::variables::role_index).value_or("0");
  return self;
}

}  // namespace

Identity Identity::from_environment() {
  const auto rank = pmix_rank();
  if (!rank) return named_by_role({});
  return named_by_role({.id = static_cast<MemberId>(*rank) + 1,
                        .name = fmt::format("rank-{}", *rank),
                        .pmix_generation = 1});
}

std::optional<Identity> Identity::from_agent() {
  namespace variables = protocol::variables;
  const auto path = get_env(variables::agent_socket);
  if (!path) return std::nullopt;
  Fd socket = protocol::connect_to_path(*path);
  if (!socket) throw_errno("cannot reach the rank's agent at {}", *path);
  if (!protocol::ask_for_line(socket.get())) return std::nullopt;
  Identity self;
  self.agent = socket.release();
  self.lifeline = protocol::Lifeline::open(*path);
  self.id = number_in<MemberId>(variables::member).value_or(0);
  self.pmix_generation = number_in<uint64_t>(variables::pmix_generation).value_or(0);
  self.saved_step = number_in<uint64_t>(variables::saved_step).value_or(0);
  return named_by_role(std::move(self));
}

std::unique_ptr<Membership> make_membership(std::unique_ptr<Backend> backend, Identity identity) {
  return std::make_unique<ProcessMembership>(std::move(backend), std::move(identity));
}

void request_stop() { stop_signalled = true; }

}  // namespace sgang::comm
