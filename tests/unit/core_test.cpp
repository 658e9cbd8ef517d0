// What the simulation leaves out: many ranks, fetched addresses, and the words of real libraries.

#include "launcher/supervisor/core/core.h"

#include <cmath>
#include <csignal>
#include <deque>

#include "comm/protocol/replay.h"
#include "support/support.h"

namespace sgang::test {
namespace {

namespace action = supervisor::action;
namespace event = supervisor::event;

// A core, with agents whose programs do at once what they are told. Agent r + 1 has rank r.
class SupervisedJob {
 public:
  SupervisedJob(int ranks, bool engine, bool connects, bool agents_come = true,
                std::string mpi = "")
      : connects_(connects), agents_(ranks) {
    spec_.roles = {{.min_replicas = ranks, .max_replicas = ranks}};
    if (engine) spec_.train.emplace();
    start_supervisor();
    happen(event::Prepared{.mpi = std::move(mpi)});
    for (int rank = 0; agents_come && rank < ranks; ++rank) connect(rank);
  }

  void start_supervisor() {
    const supervisor::Allocation allocation{.ranks = static_cast<int>(agents_.size())};
    core_.emplace(spec_, allocation, supervisor::Core::Recorded{}, snapshot_, now_);
    happen(event::Tick{});
  }
  void connect(int rank) {
    const protocol::Hello hello{.launch = 1,
                                .task = static_cast<uint64_t>(rank),
                                .endpoint = {.node = "n" + std::to_string(rank / 8)},
                                .member = agents_[rank].member};
    const std::vector<protocol::Message> repeated = agents_[rank].replay.messages();
    happen(event::Connected{rank + 1U, hello});
    for (const protocol::Message& message : repeated) happen(event::Received{rank + 1U, message});
  }
  void say(int rank, protocol::Message message) {
    agents_[rank].replay.sent(message);
    happen(event::Received{rank + 1U, std::move(message)});
  }
  void exit(int rank, int code, std::string last_line) {
    say(rank, protocol::Exited{agents_[rank].member, code, 0, false, {std::move(last_line)}});
  }
  void wait(Duration time) {
    now_.time += time;
    happen(event::Tick{});
  }

  // Every program opens a kept loop, and rank 0 says where it goes on.
  void keep(protocol::LoopBegan began = {.total = 100}) {
    for (int rank = 0; rank < std::ssize(agents_); ++rank) say(rank, protocol::Keeping{100 + rank});
    say(0, began);
  }
  void kill(int rank) { say(rank, protocol::Exited{agents_[rank].member, 0, SIGKILL}); }
  // Time passes, in which the agents send this beat.
  void beat_for(std::chrono::seconds time, const protocol::Beat& beat = {}) {
    for (; time > 0s; time -= 1s) {
      for (int rank = 0; rank < std::ssize(agents_); ++rank) say(rank, beat);
      wait(1s);
    }
  }
  void hang_up() {
    for (size_t rank = 0; rank < agents_.size(); ++rank) happen(event::Disconnected{rank + 1});
    happen(event::SrunEnded{1});
  }
  // The last agent falls silent, and the others leave as they are then told to.
  void lose_last_node() {
    const int last = static_cast<int>(agents_.size()) - 1;
    while (state().stage == supervisor::Stage::running) {
      for (int rank = 0; rank < last; ++rank) say(rank, protocol::Beat{});
      wait(1s);
    }
    for (int rank = 0; rank < last; ++rank) kill(rank);
    hang_up();
  }
  spec::Restart& restart() { return spec_.restart; }
  const store::Status& status() const { return core_->status(); }
  const supervisor::JobState& state() const { return core_->state(); }
  // What the agents have been sent of that kind.
  template <typename Kind>
  std::vector<Kind> sent() const {
    std::vector<Kind> found;
    for (const protocol::Message& message : sent_) {
      if (const auto* const one = std::get_if<Kind>(&message)) found.push_back(*one);
    }
    return found;
  }

  // Each event has a turn of its own, which is the most that the loop could ask of the core.
  void happen(supervisor::Event first) {
    events_.push_back(std::move(first));
    if (events_.size() > 1) return;
    std::vector<supervisor::Action> actions;
    for (; !events_.empty(); events_.pop_front()) {
      core_->handle(events_.front(), now_);
      core_->handle(event::Tick{}, now_);
      supervisor::SnapshotChanges changes = core_->take_changes();
      slots_stored += changes.slots.size();
      std::move(changes).apply_to(snapshot_ ? *snapshot_ : snapshot_.emplace());
      core_->take_actions(actions);
      for (const supervisor::Action& each : actions) {
        if (const auto* send = std::get_if<action::Send>(&each))
          deliver(send->agent, *send->message);
        if (const auto* order = std::get_if<action::StartProgram>(&each))
          deliver(order->agent, *order->start);
        if (const auto* log = std::get_if<action::Log>(&each)) story += log->text + '\n';
        request_cleared |= std::holds_alternative<action::ClearSuspendRequest>(each);
        if (const auto* launch = std::get_if<action::Launch>(&each))
          launched_with.push_back(launch->mpi);
        moves += std::holds_alternative<action::Move>(each) ? 1 : 0;
        exited |= std::holds_alternative<action::Exit>(each);
      }
    }
  }

  size_t bytes_sent = 0;
  size_t slots_stored = 0;
  int aborts = 0;
  int moves = 0;
  std::vector<std::string> launched_with;  // srun's --mpi
  bool request_cleared = false;
  bool exited = false;
  std::vector<protocol::Address> fetched;
  std::string story;

 private:
  struct Agent {
    comm::MemberId member = 0;
    protocol::Replay replay;
  };

  void deliver(supervisor::AgentId agent, const protocol::Message& message) {
    const int rank = static_cast<int>(agent) - 1;
    sent_.push_back(message);
    bytes_sent += protocol::encode(message).size();
    agents_[rank].replay.received(message);
    const protocol::Ready ready{"address " + std::to_string(rank), "", rank / 8 + 1U};
    if (const auto* start = std::get_if<protocol::Start>(&message)) {
      say(rank, protocol::Started{agents_[rank].member = start->member, 1});
      if (connects_) say(rank, ready);
    } else if (const auto* issue = std::get_if<protocol::Issue>(&message)) {
      if (spec_.train) say(rank, protocol::Joined{issue->generation});
    } else if (const auto* answer = std::get_if<protocol::Addresses>(&message)) {
      fetched = answer->addresses;
    } else if (std::holds_alternative<protocol::Abort>(message)) {
      ++aborts;
      say(rank, ready);
    }
  }

  spec::JobSpec spec_;
  bool connects_;
  std::vector<Agent> agents_;
  std::vector<protocol::Message> sent_;
  supervisor::Now now_;
  std::optional<supervisor::Snapshot> snapshot_;
  std::optional<supervisor::Core> core_;
  std::deque<supervisor::Event> events_;
};

}  // namespace

TEST_CASE("what the supervisor sends and stores for each rank does not grow with their number") {
  const auto cost_for_each = [](int ranks) {
    SupervisedJob job(ranks, true, true);
    job.exit(3, 1, "");
    REQUIRE_THAT(job.story, Contains(fmt::format("generation 2: {} ranks", ranks)));
    return std::pair(job.bytes_sent / ranks, job.slots_stored / ranks);
  };
  const auto [few_bytes, few_slots] = cost_for_each(128);
  const auto [many_bytes, many_slots] = cost_for_each(1024);
  CHECK(many_bytes < few_bytes * 11 / 10);
  CHECK(many_slots <= few_slots);
}

TEST_CASE("a program that cannot survive an Abort fetches addresses across a takeover") {
  SupervisedJob job(80, false, true);
  job.start_supervisor();
  job.connect(70);
  job.say(70, protocol::Fetch{1, {9, 33}});
  job.connect(9);
  CHECK(job.fetched.empty());
  job.connect(33);
  REQUIRE(job.fetched.size() == 2);
  CHECK(job.fetched[1].bytes == "address 33");
  CHECK(job.aborts == 0);
}

TEST_CASE("an agent that dies during a takeover costs its node only if no other is heard there") {
  SupervisedJob job(9, true, true);
  const int dead = GENERATE(3, 8);
  job.start_supervisor();
  for (int rank = 0; rank < 9; ++rank) {
    if (rank != dead) job.connect(rank);
  }
  for (int second = 0; second < 21; ++second) {
    for (int rank = 0; rank < 9; ++rank) {
      if (rank != dead) job.say(rank, protocol::Beat{});
    }
    job.wait(1s);
  }
  CHECK_THAT(job.story, Contains("did not report in time"));
  CHECK((job.story.find("replicas left without") != std::string::npos) == (dead == 8));
}

TEST_CASE("the rank that failed first is blamed, though its peers exit before it") {
  const std::string consequence = GENERATE(
      "RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.1]:4242",
      "RuntimeError: Read error [127.0.0.1]:1234: Connection reset by peer",
      "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting",
      "sgang._library.Broken: lost worker-0 (it has gone)");
  SupervisedJob job(3, false, false);
  job.exit(1, 1, consequence);
  job.wait(4s);
  CHECK_THAT(job.story, !Contains("restarting"));
  SECTION("its own error comes in time") {
    job.exit(0, 3, "ValueError: the real bug");
    CHECK_THAT(job.story, Contains("worker-0 on n0 exited with status 3\n  ValueError") &&
                              !Contains("worker-1"));
  }
  SECTION("nothing better comes") {
    job.wait(1s);
    CHECK_THAT(job.story, Contains("worker-1 on n0 exited with status 1"));
  }
}

TEST_CASE("a rank that ends without joining the others fails the job, and does not hang it") {
  SupervisedJob job(2, false, false);
  job.say(0, protocol::Ready{"address"});
  job.exit(1, 0, "");
  job.wait(11s);
  job.happen(event::RequestRead{.asked_for = true});
  job.happen(event::TornDown{});
  CHECK_THAT(job.story,
             Contains("failed: worker-0 waits for all the ranks to join it, and worker-1"));
}

TEST_CASE("a rescue starts every program again on its agent, as soon as all have ended") {
  SupervisedJob job(3, false, false);
  job.keep();
  REQUIRE(job.sent<protocol::Stores>().size() == 3);
  CHECK(job.sent<protocol::Stores>()[0].stores.at(2).port == 102);
  job.say(0, protocol::Stepped{7, 100, std::nan("")});
  CHECK_FALSE((job.status().loss || job.status().samples_per_second));
  job.exit(2, 0, "");
  job.kill(1);
  CHECK(job.sent<protocol::Halt>().size() == 1);
  if (GENERATE(false, true)) {
    job.start_supervisor();
    for (const int rank : {0, 1, 2}) job.connect(rank);
  }
  CHECK(job.sent<protocol::Start>().size() == 3);
  job.kill(0);
  REQUIRE(job.sent<protocol::Start>().size() == 6);
  CHECK(job.sent<protocol::Start>().back().place.restarts == 1);
  CHECK(job.sent<protocol::Release>().empty());
  CHECK(job.status().ledger.failures == 1);

  const auto stored = store::decode<store::Status>(store::encode_status(job.status()));
  CHECK(stored.rescues == 1);
  CHECK(stored.setbacks.at(0).kind == store::Setback::Kind::rescue);
  CHECK(stored.setbacks.at(0).step == 7);
  job.keep({.step = 7});
  CHECK_THAT(job.story, Contains("rescued step 7"));
  for (const int rank : {0, 1, 2}) job.exit(rank, 0, "");
  REQUIRE(job.sent<protocol::Release>().size() == 3);
  CHECK(job.sent<protocol::Release>()[0].succeeded);
}

TEST_CASE("progress excuses a rescued script's deaths, and not its own errors") {
  SupervisedJob job(2, false, false);
  const bool raises = GENERATE(false, true);
  for (int attempt = 0; attempt < 9 && !job.state().ending; ++attempt) {
    job.keep({.step = 2U * attempt});
    job.say(0, protocol::Stepped{2U * attempt + 2});
    raises ? job.exit(attempt % 2, 1, "ValueError") : job.kill(attempt % 2);
    job.kill(1 - attempt % 2);
  }
  CHECK(job.status().rescues == (raises ? 3 : 9));
  CHECK(job.state().ending.has_value() == raises);
}

TEST_CASE("a program that outlasts its Halt, or a lost agent, leads to an ordinary restart") {
  SupervisedJob job(2, false, false);
  job.keep();
  job.kill(0);
  job.beat_for(79s);
  CHECK(job.sent<protocol::Release>().empty());
  GENERATE(false, true) ? job.beat_for(2s) : job.happen(event::Disconnected{1});
  job.hang_up();
  job.wait(5s);
  CHECK(job.status().ledger.launches == 2);
  CHECK(job.status().restarts == 1);
  CHECK(job.status().rescues == 0);
}

TEST_CASE("in a stop the agents are released together, and waited for while they save") {
  SupervisedJob job(2, false, false);
  job.keep();
  job.say(0, protocol::Stepped{7});
  job.happen(event::RequestRead{{.suspend = true}});
  job.kill(0);
  CHECK(job.sent<protocol::Release>().empty());
  job.kill(1);
  CHECK(job.sent<protocol::Release>().size() == 2);
  job.beat_for(300s, {.saving = true});
  CHECK(job.state().stage == supervisor::Stage::draining);
  const bool saves = GENERATE(false, true);
  job.say(1, saves ? protocol::Message(protocol::Saved{7}) : protocol::Notice{"it does not fit"});
  job.hang_up();
  CHECK(job.state().stage == supervisor::Stage::over);
  CHECK_THAT(job.story, !Contains("may not have saved"));
  CHECK(Contains("does not fit").match(job.story) != saves);
  CHECK(Contains("were not saved").match(job.state().ending->reason) != saves);
}

TEST_CASE("a later loop or stage has its own steps and checkpoints") {
  SupervisedJob job(2, false, false);
  job.keep({.step = 40, .from_disk = true});
  CHECK(job.status().resumed_from == 40);
  job.say(0, protocol::LoopEnded{});
  CHECK(job.status().ledger.takes_steps);
  job.say(0, protocol::LoopBegan{.loop = 1});
  job.say(1, protocol::Saved{50, 0});
  CHECK_FALSE(job.status().saved_step);
  CHECK(job.status().ledger.highest_step == 0);
  job.say(1, protocol::Saved{5, 1});
  job.say(0, protocol::Saved{3, 1});
  CHECK(job.status().saved_step == 5);
  job.say(0, protocol::Ready{"address"});
  job.start_supervisor();
  for (const int rank : {0, 1}) job.connect(rank);
  CHECK(job.state().recovery == protocol::Recovery::restart);
  CHECK_FALSE(job.status().saved_step);
}

TEST_CASE("a failure that a preemption may excuse also outwaits the ranks that are cut off") {
  SupervisedJob job(9, false, false);
  job.restart().max = GENERATE(0, 3);
  job.lose_last_node();
  job.wait(1s);
  CHECK(job.state().stage == supervisor::Stage::draining);
  job.wait(job.restart().lease());
  CHECK(job.state().stage == supervisor::Stage::over);
}

TEST_CASE("a request to suspend stays unless Slurm holds the job, which it could yet requeue") {
  SupervisedJob job(9, false, false);
  job.lose_last_node();
  job.wait(60s);
  for (int answer = 0; answer < 2; ++answer)
    job.happen(event::JobQueried{slurm::JobInfo{.state = "RUNNING"}});
  job.happen(event::RequestRead{{.suspend = true}, true});
  job.happen(event::TornDown{});
  job.happen(event::Flushed{});
  REQUIRE(job.exited);
  CHECK(job.status().state == store::State::Suspended);
  CHECK(!job.request_cleared);
}

TEST_CASE("a move that gets no answer is tried for restart.grace, and a refused one is not") {
  const bool answered = GENERATE(false, true);
  SupervisedJob job(9, false, false);
  job.restart().grace = 120s;
  job.lose_last_node();
  job.wait(60s);
  for (int answer = 0; answer < 2; ++answer)
    job.happen(event::JobQueried{slurm::JobInfo{.state = "RUNNING"}});
  job.happen(event::RequestRead{{}, true});
  job.happen(event::TornDown{});
  job.happen(event::Flushed{});
  int seconds = 0;
  for (int failed = 0; job.status().state == store::State::Restarting && seconds < 999; ++seconds) {
    if (std::exchange(failed, job.moves) < job.moves) {
      job.happen(event::Continued{answered ? "Invalid account" : "Socket timed out on send/recv"});
    }
    job.wait(1s);
  }
  CHECK(job.status().state == store::State::Suspended);
  CHECK(seconds >= (answered ? 4 : 120));
  CHECK(seconds <= (answered ? 6 : 135));
}

TEST_CASE("the engine is launched without PMIx once a launch with it has failed") {
  SupervisedJob job(2, true, true, false, "pmix");
  job.happen(event::SrunEnded{1, "exited with status 1"});
  job.wait(1s);
  job.happen(event::NodesProbed{});
  job.wait(60s);
  CHECK(job.launched_with == std::vector<std::string>{"pmix", "none"});
}

TEST_CASE("a node's prolog may take minutes longer than the batch host's") {
  SupervisedJob job(9, false, false, false);
  for (int rank = 0; rank < 8; ++rank) job.connect(rank);
  job.beat_for(9min);
  CHECK_THAT(job.story, Contains("still waiting for 1 rank") && !Contains("did not report"));
  SECTION("and the job then starts") {
    job.connect(8);
    CHECK(job.sent<protocol::Start>().size() == 9);
  }
  SECTION("but not longer than srun waits") {
    job.beat_for(3min);
    CHECK(job.state().stage != supervisor::Stage::running);
  }
}

TEST_CASE("launches that fail while Slurm does not answer back off, though they do not count") {
  SupervisedJob job(2, false, false, false);
  for (uint64_t launch = 1; launch <= 9; ++launch) {
    job.happen(event::SrunEnded{launch, "exited with status 1"});
    job.wait(1s);
    job.happen(event::NodesProbed{});
    // The first may be the answer to an earlier question.
    for (int answer = 0; answer < 2; ++answer) job.happen(event::JobQueried{.answered = false});
    job.wait(60s);
  }
  for (const char* seconds : {"0.5", "1", "2", "4", "32", "60"})
    CHECK_THAT(job.story, Contains(fmt::format("restarting every rank in {} s", seconds)));
}

}  // namespace sgang::test
