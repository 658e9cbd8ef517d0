#include "launcher/host/memory_kills.h"
#include "launcher/slurm/nodes.h"
#include "support/support.h"

namespace sgang::test {

TEST_CASE("the kernel's kills are counted in the step's cgroup, or else on the node") {
  const auto [membership, counter, own] = GENERATE(table<std::string, std::string, bool>(
      {{"0::/slurm/job_1/step_0\n", "sys/fs/cgroup/slurm/job_1/step_0/memory.events", true},
       {"5:cpu:/\n4:memory:/job_1/step_0\n", "sys/fs/cgroup/memory/job_1/step_0/memory.oom_control",
        true},
       {"0::/system.slice/slurmd.service\n", "proc/vmstat", false}}));
  const TemporaryDirectory root;
  make_directories(root.path() / "proc/self");
  make_directories((root.path() / counter).parent_path());
  write_file(root.path() / "proc/self/cgroup", membership);
  write_file(root.path() / counter, "oom_kill_disable 0\noom_kill 3\n");
  const host::MemoryKills kills(root.path());
  CHECK(!kills.explain(true));
  write_file(root.path() / counter, "oom_kill_disable 0\noom_kill 4\n");
  CHECK(kills.explain(true));
  CHECK(kills.explain(false) == own);
}

TEST_CASE("GPUs are counted in each way that Slurm writes them") {
  const std::map<std::string, int> counts{{"(null)", 0},
                                          {"gpu", 1},
                                          {"gpu:4(S:0,1),mps:400", 4},
                                          {"gpu:a100:2(IDX:0,3),gpu:1g.5gb:7(IDX:4-10)", 9},
                                          {"gpu:(null):0(IDX:N/A)", 0},
                                          {"gpumem:no_consume:80G,gpu:v100:no_consume:2", 2}};
  for (const auto& [text, count] : counts) CHECK(slurm::gpus_in(text).count == count);
  CHECK(slurm::gpus_in("gpu:a100:2,gpu:(null):1").types == std::vector<std::string>{"a100"});
}

TEST_CASE("a time that is written is read back, and a damaged one is refused") {
  Random random(1);
  for (int i = 0; i < 2000; ++i) {
    const auto ms = static_cast<int64_t>(random.below(4'000'000'000'000));
    std::string text = format_utc(ms);
    REQUIRE(parse_utc(text) == ms);
    text[random.below(text.size())] = 'x';
    REQUIRE(!parse_utc(text));
  }
}

}  // namespace sgang::test
