#include "launcher/supervisor/snapshot_store.h"

#include <sys/stat.h>
#include <unistd.h>

#include "launcher/process/process.h"
#include "support/support.h"

namespace sgang::test {
namespace {

using supervisor::JobState;
using supervisor::SlotState;
using supervisor::Time;

// Each field is named here, so a new one does not compile until it is drawn, and then fails until
// it is stored.
JobState random_job_state(Random& random) {
  JobState state;
  auto& [stage, recovery, ending, mpi, own_address, pmix_generation, formed, left_loop, finished,
         false_start, wait_for_rank_zero, stores_sent, halting, loop, startup_ms, deadline,
         signal_at, relaunch_at, false_starts, agents_leaving, fenced_until, counted_member,
         counted_generation, doubtful_failures, script_errors, last_script_error, lost_nodes,
         kept_nodes, give_back, terminated, interrupted, grace_began_ms, wrapup, verdict,
         slurm_running] = state;
  const auto word = [&] { return "a\n\"" + std::to_string(random.below(1000)); };
  stage = static_cast<supervisor::Stage>(random.below(5));
  recovery = static_cast<protocol::Recovery>(random.below(3));
  wrapup = static_cast<supervisor::Wrapup>(random.below(4));
  ending = {static_cast<queue::Ending::Kind>(random.below(8)), word(), 7, random.below(2) == 0};
  verdict = {static_cast<store::State>(random.below(7)),
             word(),
             9,
             static_cast<queue::Verdict::Action>(random.below(4)),
             random.below(2) == 0,
             random.below(2) == 0};
  for (std::string* text : {&mpi, &own_address}) *text = word();
  for (auto* nodes : {&lost_nodes, &kept_nodes}) *nodes = {word(), word()};
  for (uint64_t* number : {&pmix_generation, &counted_member, &counted_generation, &loop.emplace()})
    *number = random.below(SIZE_MAX);
  for (bool* flag :
       {&formed, &agents_leaving, &left_loop, &finished, &false_start, &wait_for_rank_zero,
        &give_back, &terminated, &interrupted, &slurm_running, &stores_sent, &halting}) {
    *flag = random.below(2) == 0;
  }
  for (Time* time :
       {&deadline, &signal_at.emplace(), &relaunch_at, &fenced_until, &last_script_error})
    *time = Time(Time::duration(random.below(INT64_MAX)));
  doubtful_failures = random.between(0, 9);
  script_errors = random.between(0, 9);
  false_starts = random.between(0, 9);
  startup_ms = random.between(0, 9);
  grace_began_ms = random.between(0, 9);
  return state;
}

SlotState random_slot(Random& random, int number) {
  SlotState slot;
  auto& [rank, home, failures, errors, last_error, phase, launch, task, endpoint, retiring, member,
         pid, state, transport, declared, joined, has_state, dismissed, store_port, start_at] =
      slot;
  rank = number;
  phase = static_cast<SlotState::Phase>(random.below(6));
  state = static_cast<store::State>(random.below(7));
  declared = static_cast<protocol::Recovery>(random.below(2));
  for (std::string* text : {&home, &endpoint.node, &endpoint.address, &transport.emplace()})
    *text = std::to_string(random.below(1000));
  for (int* small : {&failures, &errors, &endpoint.port, &pid.emplace(), &store_port})
    *small = random.between(0, 999);
  for (uint64_t* large : {&launch, &task, &member}) *large = random.below(SIZE_MAX);
  for (bool* flag : {&retiring, &joined, &has_state, &dismissed}) *flag = random.below(2) == 0;
  for (Time* time : {&start_at, &last_error}) *time = Time(Time::duration(random.below(INT64_MAX)));
  return slot;
}

}  // namespace

TEST_CASE("a supervisor that takes over finds the last snapshot that was stored whole") {
  const std::array<Fd, 2> files{process::memory_file(""), process::memory_file("")};
  const auto open = [&] {
    return supervisor::SnapshotStore({Fd(::dup(files[0].get())), Fd(::dup(files[1].get()))});
  };
  const auto size_of = [](const Fd& file) { return ::lseek(file.get(), 0, SEEK_END); };
  const auto text_of = [](const Fd& file) {
    return read_file(fmt::format("/dev/fd/{}", file.get()));
  };
  CHECK(!open().snapshot());

  Random random(1);
  supervisor::Snapshot expected;
  for (int life = 0; life < 30; ++life) {
    supervisor::SnapshotStore store = open();
    // The longest life fills its file, and goes on in the other.
    for (int turns = life == 20 ? 1500 : random.between(1, 4); turns > 0; --turns) {
      supervisor::SnapshotChanges changes{.state = random_job_state(random)};
      changes.status.emplace().ledger.failures = turns;
      for (int rank = 0; rank < 3; ++rank) {
        if (life == 0 || random.below(2) == 0) changes.slots.push_back(random_slot(random, rank));
      }
      const bool dies = life > 0 && turns == 1 && random.below(2) == 0;
      if (!dies) supervisor::SnapshotChanges(changes).apply_to(expected);
      const std::string before = dies ? text_of(files[0]) : "";
      store.store(std::move(changes), Duration(life));
      if (!dies) continue;
      const Fd& written = files[text_of(files[0]) != before ? 0 : 1];
      REQUIRE(::ftruncate(written.get(), size_of(written) - random.between(1, 200)) == 0);
    }
    const supervisor::Snapshot found = open().snapshot().value();
    REQUIRE(found.state == expected.state);
    REQUIRE(found.slots == expected.slots);
    REQUIRE(found.status.ledger.failures == expected.status.ledger.failures);
    REQUIRE(size_of(files[0]) + size_of(files[1]) < 2'200'000);
  }
}

}  // namespace sgang::test
