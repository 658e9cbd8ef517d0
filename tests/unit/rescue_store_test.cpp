#include <random>

#include "launcher/host/spare_memory.h"
#include "launcher/rank/rescue/memory.h"
#include "support/support.h"

using namespace sgang;
using namespace sgang::rank::rescue;

namespace {

std::string text_of(const Bytes& bytes) {
  return read_file(fmt::format("/proc/self/fd/{}", bytes.file.get()));
}

// Each rank has an agent, and hands everything to the next agent too.
struct Agents {
  std::vector<Memory> memories;
  int ranks;

  explicit Agents(int count) : memories(count), ranks(count) {}

  Label label(int rank, int attempt, uint64_t mark, uint64_t updates) const {
    return {.attempt = attempt, .rank = rank, .ranks = ranks, .mark = mark, .updates = updates};
  }
  void commit(int rank, int attempt, uint64_t mark, bool pinned) {
    for (const int agent : {rank, (rank + 1) % ranks}) {
      memories[agent].add_note(label(rank, attempt, mark, mark), NoteKind::commit, pinned,
                               agent == rank, fmt::format("<{} {} {}>", attempt, rank, mark));
    }
  }
  void copy(int agent, const Label& copied) {
    memories[agent].make_room_for(copied);
    memories[agent].add_copy(copied, memory_of_size(1));
  }
  std::optional<Choice> choose_without(int lost) const {
    std::vector<Holdings> held(ranks);
    for (int agent = 0; agent < ranks; ++agent) {
      if (agent != lost) held[agent] = memories[agent].holdings();
    }
    return choose(held, 0);
  }
  void require_whole(const Choice& choice) const {
    for (int rank = 0; rank < ranks; ++rank) {
      const std::string note = fmt::format("<{} {} {}>", choice.copy.attempt, rank, choice.mark);
      REQUIRE(text_of(*memories[choice.notes[rank]].notes(choice, rank)).substr(32, note.size()) ==
              note);
      REQUIRE(memories[choice.copies[rank % choice.copies.size()]].copy(choice, rank));
    }
  }
};

}  // namespace

TEST_CASE(
    "the survivor with the most updates wins, from the last commit that all ranks have made") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Agents agents(static_cast<int>(2 + random() % 5));
    const auto victim = static_cast<int>(random() % agents.ranks);
    const uint64_t step = 1 + random() % 30;
    uint64_t least_mark = UINT64_MAX;
    uint64_t most_updates = 0;
    for (int rank = 0; rank < agents.ranks; ++rank) {
      // An earlier attempt got further, and left no copy.
      for (uint64_t mark = 0; mark < 40; ++mark) agents.commit(rank, 0, mark, false);
      const uint64_t updates = step + random() % 2;
      const uint64_t last = updates == step ? step : step + random() % 2;
      for (uint64_t mark = 0; mark <= last; ++mark) agents.commit(rank, 1, mark, false);
      least_mark = std::min(least_mark, last);
      if (rank == victim) continue;
      Label copied = agents.label(rank, 1, last, updates);
      copied.replicated = true;
      agents.copy(rank, copied);
      most_updates = std::max(most_updates, updates);
    }
    const auto choice = agents.choose_without(random() % 2 == 0 ? victim : -1);
    REQUIRE(choice);
    REQUIRE(choice->copy.attempt == 1);
    REQUIRE(choice->copy.updates == most_updates);
    REQUIRE(choice->mark == least_mark);
    agents.require_whole(*choice);
  }
}

TEST_CASE("of sharded copies the newest that is whole wins, and two are kept") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Agents agents(static_cast<int>(2 + random() % 5));
    const auto lost = static_cast<int>(random() % agents.ranks);
    const uint64_t last = 10 * (2 + random() % 4);
    bool is_whole = true;
    for (int rank = 0; rank < agents.ranks; ++rank) {
      // How many of its two agents the last copy has reached.
      const auto reached = random() % 6;
      is_whole &= reached >= (rank == lost ? 2U : 1U);
      for (uint64_t mark = 0; mark <= last; ++mark) {
        agents.commit(rank, 0, mark, mark % 10 == 0);
        for (unsigned n = 0; n < 2 && mark % 10 == 0 && (mark < last || n < reached); ++n)
          agents.copy((rank + static_cast<int>(n)) % agents.ranks,
                      agents.label(rank, 0, mark, mark));
      }
    }
    const auto choice = agents.choose_without(lost);
    REQUIRE(choice);
    REQUIRE(choice->mark == (is_whole ? last : last - 10));
    agents.require_whole(*choice);
    for (const Memory& memory : agents.memories) REQUIRE(memory.size() == 4);
  }
}

TEST_CASE("spare memory is that under the tightest limit, with the caches") {
  const test::TemporaryDirectory root;
  const auto write = [&](const char* name, const char* text) {
    make_directories((root.path() / name).parent_path());
    replace_file(root.path() / name, text, Durability::cached);
  };
  const auto spare = [&](uint64_t own_limit) {
    return host::spare_memory(own_limit, [] { return 30; }, root.path()).available;
  };
  write("proc/meminfo", "MemTotal:   100 kB\nMemFree:  1 kB\nMemAvailable:   50 kB\n");
  CHECK(spare(0) == 51200);
  CHECK(spare(100) == 70);
  write("proc/self/cgroup", "0::/slurm/job_7/step_0\n");
  write("sys/fs/cgroup/slurm/job_7/step_0/memory.max", "max\n");
  write("sys/fs/cgroup/slurm/job_7/memory.max", "1000\n");
  write("sys/fs/cgroup/slurm/job_7/memory.current", "900\n");
  write("sys/fs/cgroup/slurm/job_7/memory.stat", "inactive_file 200\nactive_file 50\n");
  CHECK(spare(100) == 350);
  write("proc/self/cgroup", "4:memory:/job_7\n");
  write("sys/fs/cgroup/memory/job_7/memory.limit_in_bytes", "500\n");
  write("sys/fs/cgroup/memory/job_7/memory.usage_in_bytes", "450\n");
  write("sys/fs/cgroup/memory/job_7/memory.stat", "inactive_file 1\ntotal_inactive_file 100\n");
  CHECK(spare(100) == 150);
}
