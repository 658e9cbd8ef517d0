#include <set>

#include "launcher/queue/state/commands.h"
#include "launcher/queue/state/fallback.h"
#include "launcher/queue/state/inference.h"
#include "launcher/queue/state/move.h"
#include "support/support.h"

namespace sgang::test {
namespace {

// A record and a Slurm in which nothing happens by itself. The job waits as batch job 1.
struct FakeJob final : queue::JobAccess {
  store::Status stored;
  store::Request asked;
  uint64_t own = 1;
  std::set<uint64_t> claims;
  std::map<uint64_t, slurm::JobInfo> jobs{{1, {.state = "PENDING", .reason = "None"}}};
  std::vector<queue::Avoid> submitted;
  int64_t clock_ms = 1'000'000'000;
  size_t spare_nodes = 100;
  bool disk_full = false;
  bool submit_fails = false;
  std::function<void()> in_submit = [] {};

  void lose_batch_host() {
    stored = {.state = store::State::Running, .slurm_jobs = {1}, .heartbeat_ms = clock_ms};
    stored.boot_id = "n1";
    jobs[1] = {.state = "RUNNING", .batch_host = "n1"};
  }
  store::State state() { return queue::current_status(*this).state; }
  void write() const {
    if (disk_full) throw Error("No space left on device");
  }

  store::Status status() override { return stored; }
  void save(const store::Status& status) override {
    write();
    stored = status;
  }
  store::Request request() override { return asked; }
  void save(const store::Request& request) override { asked = request; }
  void log(uint64_t /*number*/, const std::string& /*line*/) override { write(); }
  bool supervised(const store::Status& status) override {
    return !status.boot_id.empty() && clock_ms - status.heartbeat_ms < 30'000;
  }
  std::optional<slurm::JobId> batch_job() override { return slurm::JobId{own}; }
  void set_batch_job(slurm::JobId job) override {
    write();
    own = job.number;
  }
  bool claim(slurm::JobId job) override { return claims.insert(job.number).second; }
  void unclaim(slurm::JobId job) override { claims.erase(job.number); }
  bool claimed(slurm::JobId job) override { return claims.contains(job.number); }
  std::optional<slurm::JobInfo> query(slurm::JobId job) override {
    return jobs.contains(job.number) ? std::optional(jobs[job.number]) : std::nullopt;
  }
  void cancel(slurm::JobId job) override { jobs.at(job.number).state = "CANCELLED"; }
  void hold(slurm::JobId job) override { jobs.at(job.number).reason = "JobHeldUser"; }
  void release(slurm::JobId job) override { jobs.at(job.number).reason = "None"; }
  std::optional<slurm::JobId> submit(const queue::Avoid& avoid) override {
    in_submit();
    if (submit_fails) throw Error("Unable to contact slurm controller");
    if (avoid.nodes.size() > spare_nodes) return std::nullopt;
    submitted.push_back(avoid);
    jobs[submitted.size() + 1] = {.state = "PENDING", .reason = "None"};
    return slurm::JobId{submitted.size() + 1};
  }
  int64_t now_ms() override { return clock_ms; }
  void pause(std::chrono::milliseconds time) override { clock_ms += time.count(); }

  spec::JobSpec spec{.name = "job"};
  queue::Fallback agent{*this, spec, queue::Fallback::Allocation{{1}}};
  void suspend() { queue::suspend(*this, spec, queue::current_status(*this)); }
  void resume() {
    queue::resume(*this, spec, queue::current_status(*this), false, [](bool) { return ""; });
  }
};

}  // namespace

TEST_CASE("on a full disk a job's state stays true") {
  using store::State;
  FakeJob job;

  SECTION("cancel ends a waiting or suspended job, also once Slurm has forgotten it") {
    if (GENERATE(false, true)) job.suspend();
    job.disk_full = true;
    CHECK(queue::cancel(job, job.spec, false).unsaved);
    CHECK(job.jobs[1].state == "CANCELLED");
    CHECK(job.state() == State::Cancelled);
    job.jobs.clear();
    CHECK(job.state() == State::Cancelled);
  }
  SECTION("suspend works, and resume changes nothing until there is room") {
    job.disk_full = true;
    job.suspend();
    CHECK(job.state() == State::Suspended);
    CHECK_THROWS_WITH(job.resume(), Contains("No space"));
    CHECK(job.jobs[1].held());
    CHECK(job.state() == State::Suspended);
    job.disk_full = false;
    job.resume();
    CHECK(!job.jobs[1].held());
    CHECK(job.state() == State::Restarting);
  }
  SECTION("a job that its supervisor had Slurm hold is suspended") {
    job.stored.state = State::Running;
    job.jobs[1].reason = "job requeued in held state";
    CHECK(job.state() == State::Suspended);
  }
  SECTION("a batch job that cannot be recorded does not stay in the queue") {
    job.disk_full = true;
    CHECK_THROWS(queue::move_job(job, {1}, {}));
    CHECK(job.jobs[2].state == "CANCELLED");
    CHECK(job.claims.empty());
  }
}

TEST_CASE("a job that has lost its batch host") {
  using store::State;
  using namespace std::chrono_literals;
  FakeJob job;
  job.lose_batch_host();

  SECTION("is suspended by the command or by an agent, and resumes on other nodes") {
    if (GENERATE(false, true)) {
      job.suspend();
    } else {
      job.asked.suspend = true;
      job.pause(21s);
    }
    CHECK(job.agent.attempt());
    CHECK(job.stored.state == State::Suspended);
    CHECK(job.jobs[1].state == "CANCELLED");
    CHECK(job.submitted.empty());
    CHECK(job.stored.ledger.failures == 0);

    job.in_submit = [&] { CHECK(job.state() == State::Restarting); };
    job.resume();
    CHECK(job.submitted.at(0).nodes == std::vector<std::string>{"n1"});
    CHECK(job.asked == store::Request{});
    CHECK(job.state() == State::Restarting);
  }
  SECTION("has not failed if Slurm ends it while an agent is moving it") {
    job.pause(31s);
    job.jobs[1] = {.state = GENERATE("FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL"),
                   .end_ms = job.clock_ms};
    CHECK(job.state() == State::Failed);
    job.claim({1});
    CHECK(job.state() == State::Restarting);
  }
  SECTION("gives up its place first where the site allows only one submitted job") {
    job.pause(21s);
    job.in_submit = [&] {
      if (job.jobs[1].running())
        throw Error("Job violates accounting/QOS policy (job submit limit)");
    };
    if (GENERATE(false, true)) {
      CHECK(job.agent.attempt());
    } else {
      CHECK(queue::move_job(job, {1}, {}) == slurm::JobId{2});
    }
    CHECK(job.own == 2);
    CHECK(job.jobs[2].state == "PENDING");
  }
  SECTION("keeps its place if a new one is refused for another reason") {
    job.submit_fails = true;
    CHECK_THROWS(queue::move_job(job, {1}, {}));
    CHECK(job.jobs[1].running());
  }
  SECTION("stays suspended if resume cannot submit it") {
    job.suspend();
    job.submit_fails = true;
    CHECK_THROWS(job.resume());
    CHECK(job.state() == State::Suspended);
  }
  SECTION("ends if it is cancelled before or during its move") {
    job.pause(21s);
    job.asked.cancel = GENERATE(false, true);
    job.in_submit = [&] { job.asked.cancel = true; };
    CHECK(job.agent.attempt());
    for (const auto& [id, info] : job.jobs) CHECK(info.state == "CANCELLED");
    CHECK(job.state() == State::Cancelled);
  }
  SECTION("moves once its heartbeat is old, and counts one failure however often sbatch fails") {
    CHECK(!job.agent.attempt());
    job.pause(21s);
    queue::Fallback joining(job, job.spec, std::nullopt);
    queue::Fallback& agent = GENERATE(false, true) ? job.agent : joining;
    job.submit_fails = true;
    for (int i = 0; i < 5; ++i) CHECK_THROWS(agent.attempt());
    job.submit_fails = false;
    CHECK(agent.attempt());
    CHECK(job.agent.attempt());
    CHECK(job.submitted.size() == 1);
    CHECK(job.stored.ledger.failures == 1);
    CHECK(job.jobs[1].state == "CANCELLED");
  }
  SECTION("moves only when the other agents have had time to end a command") {
    const int64_t died_ms = job.clock_ms;
    job.pause(21s);
    job.in_submit = [&] {
      const Duration needed = job.spec.restart.lease() + spec::Restart::time_to_terminate;
      CHECK(job.clock_ms - died_ms > needed.count());
    };
    CHECK(job.agent.attempt());
    CHECK(job.submitted.size() == 1);
  }
  SECTION("fails when it is out of restarts") {
    job.stored.ledger.failures = job.spec.restart.max;
    job.pause(21s);
    CHECK(job.agent.attempt());
    CHECK(job.state() == State::Failed);
    CHECK(job.jobs[1].state == "CANCELLED");
  }
  SECTION("is left alone by an agent of an allocation that Slurm has requeued since") {
    job.jobs[1].restarts = 1;
    job.pause(21s);
    CHECK(job.agent.attempt());
    CHECK(job.jobs[1].running());
  }
  SECTION(
      "gives up the oldest of its lost nodes first, and waits if it cannot avoid the dead one") {
    job.stored.ledger.lost_nodes = {
        {"n0", job.clock_ms - 700'000}, {"n2", job.clock_ms - 9000}, {"n3", job.clock_ms - 1000}};
    job.spare_nodes = GENERATE(0, 1, 2, 3);
    job.pause(21s);
    CHECK(job.agent.attempt());
    std::vector<std::string> avoided{"n1", "n3", "n2"};
    avoided.resize(job.spare_nodes);
    CHECK(job.submitted.at(0).nodes == avoided);
    CHECK(job.submitted.at(0).death_ms ==
          (avoided.empty() ? std::optional(job.clock_ms) : std::nullopt));
  }
}

TEST_CASE("a request that is read while it is being written is the old one, the new one, or none") {
  Random random(7);
  const auto draw = [&] {
    return store::Request{
        .cancel = random.below(2) == 0,
        .suspend = random.below(2) == 0,
        .replicas = random.between(0, 120),
        .partition = std::string(random.below(4), random.below(2) == 0 ? 'a' : 'b')};
  };
  for (int round = 0; round < 40; ++round) {
    const store::Request before = draw();
    const store::Request after = draw();
    const std::string old_text = fmt::format("{:160}", store::encode_request(before));
    const std::string new_text = fmt::format("{:160}", store::encode_request(after));
    CHECK(store::decode_request(new_text) == after);
    for (size_t cut = 0; cut < old_text.size(); ++cut) {
      store::Request read;
      try {
        read = store::decode_request(new_text.substr(0, cut) + old_text.substr(cut));
      } catch (const Error&) {
        continue;
      }
      CHECK((read == before || read == after));
    }
  }
}

}  // namespace sgang::test
