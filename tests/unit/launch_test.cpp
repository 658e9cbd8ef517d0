#include "launcher/command/launch_choice.h"
#include "launcher/command/shell_words.h"
#include "launcher/command/srun_arguments.h"
#include "launcher/job/array.h"
#include "launcher/jobfile/job_file.h"
#include "launcher/plan/limits.h"
#include "launcher/plan/task.h"
#include "launcher/process/process.h"
#include "support/support.h"

namespace sgang::test {
namespace {

using Strings = std::vector<std::string>;

spec::JobSpec command_job(const std::string& keys, const std::string& site = "") {
  spec::ReadOptions options{.checkpoint_root = "/c"};
  options.site.add(site, "/site.yaml");
  return spec::parse_job("{name: j, " + keys + "}", "job.yaml", "/jobs", options).job;
}

std::string request_for(const std::string& keys, const std::string& site = "") {
  return join(plan::as_arguments(plan::sbatch_options(command_job(keys, site))), " ");
}

}  // namespace

TEST_CASE("a launcher's counts become the allocation") {
  const auto request = [](const std::string& line) {
    return request_for("command: '" + line + "'");
  };
  CHECK_THAT(request("horovodrun -np 4 -H a:2,b:2 python t.py"),
             Contains("--nodes=2 --ntasks=4 --ntasks-per-node=2"));
  CHECK_THAT(request("horovodrun -np 2 -H a:2,b:2 python t.py"), Contains("--nodes=1 --ntasks=2"));
  CHECK_THAT(request("mpirun -np 3 -H a:2,b:1 -mca plm_rsh_args \"-p 1\" ./x"),
             Contains("--ntasks=3") && Contains("--nodes=2"));
  CHECK_THAT(request("mpiexec --host a,a,b,b ./x"), Contains("--nodes=2 --ntasks=4"));
  CHECK_THAT(request("cd src && A=1 torchrun --nnodes=2 --nproc_per_node 8 t.py >>log 2>&1"),
             Contains("--nodes=2 --ntasks=16"));
  CHECK_THAT(request("torchrun --nnodes=$(nproc; true) --standalone t.py --nnodes 5"),
             Contains("--ntasks=1 "));
  CHECK_THAT(request_for(R"(command: "cat <<-'E' <<<x\nmpirun -np 9 x\n\tE\nmpirun -np 2 x")"),
             Contains("--ntasks=2 "));
  CHECK_THAT(request("case $A in x) :;; mpirun | deepspeed) (mpirun -np 2 x);; esac"),
             Contains("--ntasks=2 "));
  CHECK_THAT(request("echo torchrun --nnodes=2 t.py # ; mpirun -np 2 x"), Contains("--ntasks=1 "));
}

TEST_CASE("what a launcher and the job cannot mean together is refused") {
  const std::string torchrun = "command: torchrun --nproc-per-node=4 t.py";
  CHECK_THROWS_WITH(command_job(torchrun + ", roles: {w: {per_node: 2}}"),
                    Contains("job.yaml:1:11: torchrun asks for per_node: 4"));
  CHECK_THROWS_WITH(command_job("command: deepspeed t.py, roles: {w: {per_node: 2, gpus: 4}}"),
                    Contains("per_node: 8, gpus: 1"));
  CHECK_THROWS_WITH(command_job("command: x, framework: tensorflow, roles: {workers: {}}"),
                    Contains("did you mean \"worker\""));
  CHECK(command_job("command: x, framework: tensorflow, roles: {worker: {replicas: 2}, ps: {}}")
            .success == "worker");
  CHECK_THROWS_WITH(command_job("command: x, success: worker-1"), Contains("success cannot be"));
  CHECK_THROWS_WITH(command_job("command: x, srun: {cpubind: cores}"), Contains("\"cpu-bind\""));
  CHECK_THROWS_WITH(command_job("command: x, srun: {ntasks: 2}"), Contains("the roles decide"));
}

TEST_CASE("a job with every key for a command is stored and read back the same") {
  const spec::JobSpec job = command_job(
      "roles: {a: {nodes: 2, per_node: 2, gpus: 'x:1', restart: always, slurm: {qos: q}}, b: {}},"
      "command: [x, ''], framework: jax, launch: per-node, modules: {use: d, load: [m, n o]},"
      "setup: [a, b], node_setup: c, teardown: d, srun: {label: true, --x: y, cpu_bind: cores},"
      "fabric: tcp, success: b, deadline: 2h",
      "policy: {joining_jobs: 3, poll: 2m}");
  const std::string stored = spec::encode_submission({spec::array_task(job, 7)});
  CHECK(spec::encode_submission(spec::decode_submission(stored)) == stored);
  CHECK_THAT(stored, Contains("\"/c/j/7\"") && Contains("\"poll\":120") && Contains("\"n\",\"o\""));
  CHECK_THAT(plan::batch_script({job}, "sgang"), Contains("\n#SBATCH hetjob\n"));
}

TEST_CASE("bash and our reader of its words agree") {
  Random random(5);
  std::string script;
  Strings words{"printf", "%s\\0"};
  for (int i = 0; i < 300; ++i) {
    std::string word = random.mutate("a $(b) 'c' \"d\" \\e;f");
    std::erase(word, '\0');
    words.push_back(word);
  }
  for (const std::string& word : words) script += spec::quote_for_bash(word) + " \\\n";
  REQUIRE(spec::simple_commands(script).size() == 1);
  CHECK(spec::simple_commands(script)[0].words == words);
  Strings printed = split(process::capture({{"bash", "-c", script}}).out, '\0');
  printed.pop_back();
  CHECK(printed == Strings(words.begin() + 2, words.end()));
}

TEST_CASE("no command line, array or site file gets past a clear error") {
  Random random(6);
  const Strings lines{"mpirun -np 3 -H a:2,b:1 -x A=1 --mca a b --map-by ppr:2:node ./x",
                      "A=`x` python -m torch.distributed.run --nnodes=${N} -m a.b 2>&1 | tee \"l\"",
                      "deepspeed -H h --exclude a:0@b:1 --num_n 2 t.py; sh s.sh 2 \"$@\"",
                      "L=(accelerate launch --config_file c); cd a && ${L[@]} --num_processes 4 t",
                      "horovodrun -np 4 --hostfile h --slots 2 t; mpiexec -f h -n 1 a : -n 2 b",
                      "-lN2 --ntasks-per-n 4 -K -c3 --mem=1G --exclusive x",
                      "0-15:4,20%2",
                      "{slurm: {time: 5}, policy: {requeues: 2, poll: 1m}, home: /h}"};
  const Strings files{"a slots=2\nb:3 # c\n", "num_machines: 2\ndistributed_type: FSDP\n", "A=$B\n",
                      "#!/bin/sh\nN=${1:-2}; if [ $N ]; then sh s.sh; torchrun --nproc $N t; fi"};
  int accepted = 0;
  for (int i = 0; i < 4000; ++i) {
    const std::string line = random.mutate(random.pick(lines));
    for (const auto& [offset, launcher] : spec::find_launchers(line)) REQUIRE(offset < line.size());
    const auto read = [&](const std::string&) { return random.mutate(random.pick(files)); };
    const spec::Launches launches = spec::find_launches({.script = line}, {{}, true, read});
    if (!launches.all.empty()) spec::difference_in_every_rank(launches, 4, 2, {});
    for (const spec::FoundLaunch& one : launches.all) {
      const spec::Launcher& launcher = one.launcher;
      REQUIRE(std::min({launcher.ranks, launcher.nodes, launcher.per_node}) >= 0);
      int placed = 0;
      for (const spec::LauncherHost& host : launcher.hosts) placed += host.ranks;
      REQUIRE((launcher.hosts.empty() || placed == launcher.ranks));
    }
    const auto indexes = spec::array_indexes(line);
    REQUIRE((std::ranges::is_sorted(indexes) && indexes.size() <= spec::most_array_tasks));
    try {
      size_t at = 0;
      spec::read_srun_arguments(split(line, ' '), at);
      spec::Site().add(line, "/site.yaml");
      ++accepted;
    } catch (const InputError&) {
      continue;
    }
  }
  CHECK(accepted > 20);
  CHECK(spec::array_indexes("0-15:4,20%2") == std::vector<uint32_t>{0, 4, 8, 12, 20});
  for (const char* bad : {"", "3-1", "1:2", "0-10000", "1-2:0", "1,", "1%"}) {
    CHECK(spec::array_indexes(bad).empty());
  }
}

TEST_CASE("tasks are placed by node, however Slurm spread them") {
  const plan::Placement placement(
      {{"a", "127.0.0.1", 1}, {"b", "fd00::2", 2}, {"a", "127.0.0.1", 3}}, "10.0.0.1");
  const plan::Place last = placement.place(2, true);
  CHECK(std::tuple(last.node_rank, last.local_rank, last.local_size, last.cross_size, last.even) ==
        std::tuple(0, 1, 2, 1, false));
  REQUIRE(last.peers.size() == 3);
  CHECK((last.peers[0].address == "10.0.0.1" && last.peers[1].address == "fd00::2"));
  CHECK(placement.place(1, false).cross_rank == 1);
}

TEST_CASE("Slurm's variables fill in only what the supervisor has left open") {
  const spec::Environment slurm{
      {"SLURM_PROCID", "0"}, {"SLURM_LOCALID", "1"}, {"SLURM_GTIDS", "0,1,2"}};
  const bool known = GENERATE(true, false);
  const plan::Place place = plan::complete_place(
      {.rank = 5, .size = 8, .on_node_known = known, .master = {"a", "10.0.0.1", 1}}, slurm);
  CHECK(std::tuple(place.rank, place.size, place.master.port) == std::tuple(5, 8, 1));
  CHECK(std::pair(place.local_rank, place.local_size) ==
        (known ? std::pair(0, 1) : std::pair(1, 3)));
}

TEST_CASE("a site's defaults yield to the job") {
  const std::string site =
      "{slurm: {account: a, mail_type: ALL, mem-per-cpu: 1G}, gpu_request: gres}";
  CHECK_THAT(request_for("command: x", site),
             Catch::EndsWith("--account=a --mail-type=ALL --mem-per-cpu=1024M"));
  CHECK_THAT(request_for("command: x, slurm: {account: null, mail-type: END},"
                         "roles: {w: {replicas: 2, gpus: 1, memory: 2G}}",
                         site),
             Contains("--ntasks-per-node=1 --cpus-per-task=1 --mem=2048M --gres=gpu:1") &&
                 Catch::EndsWith("append --mail-type=END"));
  CHECK_THROWS_WITH(command_job("command: x", "slurm:\n  partitoin: a"),
                    Contains("/site.yaml:2:3: unknown key"));
  CHECK_THROWS_WITH(command_job("command: x", "policy: {requeue: 1}"), Contains("\"requeues\""));
}

TEST_CASE("each component is held against its own partition") {
  const std::string partitions =
      "PartitionName=cpu Default=YES MaxTime=UNLIMITED MaxNodes=UNLIMITED TotalCPUs=64 "
      "TotalNodes=3\n"
      "PartitionName=gpu Default=NO MaxTime=1-00:00:00 MaxNodes=2 MaxMemPerNode=1000\n";
  const auto cause = [&](const std::string& keys) {
    return plan::find_excess(command_job("command: x, " + keys), partitions, "")
        .value_or(plan::Excess{})
        .cause;
  };
  CHECK(cause("slurm: {time: 3d}").empty());
  CHECK(cause("slurm: {time: 3d, time-min: 1d, partition: gpu}").empty());
  CHECK_THAT(cause("slurm: {time: 3d}, roles: {a: {}, b: {slurm: {partition: gpu}}}"),
             Contains("gpu allows 1d"));
  CHECK_THAT(cause("roles: {a: {replicas: 40}, b: {replicas: 25}}"), Contains("65 CPUs"));
  CHECK_THAT(cause("roles: {a: {nodes: 2}, b: {}, c: {}, d: {cpus: 2}}"),
             Contains("4 nodes, as roles"));
}

}  // namespace sgang::test
