#include "launcher/plan/plan.h"

#include "launcher/jobfile/job_file.h"
#include "launcher/plan/gpus.h"
#include "launcher/plan/inheritance.h"
#include "launcher/plan/request.h"
#include "launcher/plan/task.h"
#include "support/support.h"

namespace sgang::test {
namespace {

spec::JobSpec job_with(const std::string& keys, const std::string& train = "") {
  return spec::parse_job("{name: j, train: {data: d, " + train + "}, " + keys + "}", "job.yaml",
                         "/jobs", {{}, "/c"})
      .job;
}

std::string allocation_for(const std::string& role, const std::string& slurm = "") {
  const auto job = job_with("roles: {worker: {" + role + "}}, slurm: {" + slurm + "}");
  return join(plan::as_arguments(plan::sbatch_options(job)), " ");
}

std::string step_for(const spec::JobSpec& job, const plan::Step& step) {
  return join(plan::as_arguments(plan::srun_options(job, step)), " ");
}

}  // namespace

TEST_CASE("the roles size the allocation") {
  CHECK(allocation_for("") ==
        "--job-name=j --ntasks=1 --cpus-per-task=1 --no-kill --requeue --open-mode=append");
  CHECK_THAT(allocation_for("nodes: 2, per_node: 4, cpus: 3, gpus: 'a100:1', memory: 1Gi",
                            "gres: 'nic:1'"),
             Contains("--nodes=2 --ntasks=8 --ntasks-per-node=4 --cpus-per-task=3 --mem=4096M "
                      "--gres=gpu:a100:4,nic:1 "));
  CHECK_THAT(allocation_for("replicas: 4, cpus: 3, gpus: 1, memory: 1Gi"),
             Contains("--ntasks=4 --cpus-per-task=3 --mem-per-cpu=342M --gpus-per-task=1 "));
  CHECK_THAT(allocation_for("replicas: {min: 2, max: 8}, per_node: 2, memory: all"),
             Contains("--nodes=1-4 --mincpus=2 --cpus-per-task=1 --mem=0 "));
  CHECK_THAT(allocation_for("", "requeue: false, exclusive: true, nice: 5, hold: no"),
             Catch::EndsWith("--no-kill --open-mode=append --no-requeue --exclusive --nice=5"));
}

TEST_CASE("elastic workers and servers of one shape share a component") {
  const auto job =
      job_with("roles: {ps: {replicas: 2}, worker: {replicas: {min: 1, max: 4}}}", "strategy: ps");
  CHECK_THAT(join(plan::as_arguments(plan::sbatch_options(job)), " "),
             Contains("--ntasks=3 ") && !Contains(" : "));
  CHECK(plan::ranks_in(job, 1, 3) == 3);
  CHECK(plan::ranks_in(job, 1, 50) == 6);
}

TEST_CASE("servers of another shape are whole, however many workers Slurm gave") {
  const auto job =
      job_with("roles: {ps: {cpus: 3}, worker: {replicas: {min: 2, max: 6}, per_node: 2, gpus: 1}}",
               "strategy: ps");
  CHECK_THAT(join(plan::as_arguments(plan::sbatch_options(job)), " "),
             Catch::Matches(
                 ".*--nodes=1 --ntasks=2 .*--gres=gpu:2 .* : .*--ntasks=1 --cpus-per-task=3 .*"));
  CHECK(plan::ranks_in(job, 2, 0) == 5);
  CHECK_THAT(step_for(job, {.tasks = 5}),
             Catch::Matches("--ntasks=4 --nodes=2 .* : --ntasks=1 --cpus-per-task=3 .*"));
  CHECK_THAT(step_for(job, plan::replacement(job, 3, "n2", {2, 3})),
             Catch::Matches("--ntasks=1 .*=n2 .*--gres=gpu:2 .*,SGANG_GPU_SLOT=1 .*--het-group=0"));
  CHECK_THAT(step_for(job, plan::replacement(job, 6, "n3", {6})),
             Catch::Matches("--ntasks=1 .*--cpus-per-task=3 .*--het-group=1") && !Contains("gpu"));
}

TEST_CASE("the engine is told of its own role's CPUs and GPU, and of expanded paths") {
  const auto job = job_with("roles: {worker: {nodes: 2, per_node: 2, gpus: 1}, ps: {cpus: 3}}",
                            "strategy: ps, model: '${M}/m.so', test_data: t");
  const plan::Environment node{{"M", "zoo"}, {"CUDA_VISIBLE_DEVICES", "4,5"}};
  const auto config = [&](int rank) {
    return plan::engine_config({job}, plan::task_environment(job, {.rank = rank}, node));
  };
  CHECK(std::tuple(config(3).gpu, config(3).threads) == std::tuple(true, 1));
  CHECK(std::tuple(config(4).gpu, config(4).threads) == std::tuple(false, 3));
  CHECK(config(0).train.model.library == "/jobs/zoo/m.so");
  CHECK(config(0).train.test_data == "/jobs/t");
  CHECK(!plan::engine_config({job}, node).gpu);
  plan::Environment replacing = node;
  replacing[plan::gpu_slot_variable] = "1";
  CHECK(plan::task_environment(job, {.rank = 3}, replacing)["SGANG_GPUS"] == "1");
}

TEST_CASE("a task's environment names its role and place") {
  const auto job = spec::parse_job(
                       "{name: j, command: x, roles: {chief: {}, worker: {replicas: 4}},"
                       " env: {OUT: '${SGANG_CHECKPOINT_DIR}/${SGANG_RANK}', GONE: null}}",
                       "job.yaml", "/jobs", {{}, "/c"})
                       .job;
  const plan::Environment slurm{{"SLURM_PROCID", "4"},
                                {"SLURM_STEP_NUM_TASKS", "5"},
                                {"SLURM_NODEID", "2"},
                                {"SLURM_STEP_TASKS_PER_NODE", "2(x2),1"},
                                {"GONE", "1"}};
  auto task = plan::task_environment(job, plan::place_from_slurm(slurm), slurm);
  CHECK(task["SGANG_ROLE"] == "worker");
  CHECK(task["SGANG_ROLE_INDEX"] == "3");
  CHECK(task["SGANG_WORLD_SIZE"] == "5");
  CHECK(task["SGANG_LOCAL_SIZE"] == "1");
  // As in a heterogeneous step whose last component has the first node.
  CHECK(
      plan::place_from_slurm(
          {{"SLURM_NODEID", "2"}, {"SLURM_STEP_TASKS_PER_NODE", "2,1(x2)"}, {"SLURM_GTIDS", "2,3"}})
          .local_size == 2);
  CHECK(task["OUT"] == "/c/j/4");
  CHECK(!task.contains("GONE"));
}

TEST_CASE("a job submitted from inside another inherits none of its settings") {
  const plan::Environment kept{{"SLURM_CONF", "c"}, {"SGANG_HOME", "h"}, {"PATH", "p"}};
  plan::Environment inside = kept;
  inside.insert(
      {{"SLURM_JOB_ID", "1"}, {"SLURM_CPU_BIND", "x"}, {"PMIX_RANK", "0"}, {"SGANG_RANK", "0"}});
  CHECK(plan::outside_any_job(inside) == kept);
}

TEST_CASE("the tasks asked for are read from a command line and its script, or not guessed") {
  const auto tasks = [](const std::string& line, const std::string& script = "") {
    const auto read_script = [&](const std::string& path) {
      return path == "s.sh" ? std::optional(script) : std::nullopt;
    };
    return plan::requested_shape(plan::read_request(split(line, ' '), read_script)).tasks;
  };
  CHECK(tasks("sbatch -n 3 s.sh -n 9") == 3);
  CHECK(tasks("/usr/bin/sbatch --time 5 -N2 --ntasks-per-node=4 s.sh") == 8);
  CHECK(tasks("sbatch s.sh", "#!/bin/sh\n#SBATCH -J \"a b\" -n5 # -n6\nx\n#SBATCH -n7") == 5);
  CHECK(tasks("sbatch --ntasks=2 s.sh", "#SBATCH -n5") == 2);
  CHECK(tasks("sbatch -N2 --wrap x") == 2);
  CHECK(tasks("sbatch s.sh") == 1);
  CHECK(tasks("sbatch --exclusive s.sh") == std::nullopt);
  CHECK(tasks("sbatch -N2-4 s.sh") == std::nullopt);
  CHECK(tasks("sbatch") == std::nullopt);
  CHECK(tasks("srun -N2 x") == std::nullopt);
  CHECK(tasks("srun -ln3 x") == 3);
  CHECK(tasks("salloc -N2") == 2);
  CHECK(tasks("salloc -n2 : -n3") == std::nullopt);
}

TEST_CASE("an allocation may be larger than the job, and a step may not") {
  const auto job = job_with("roles: {worker: {nodes: 2, per_node: 2}}");
  CHECK_NOTHROW(plan::require_room(job, {.tasks = 8, .nodes = 4}));
  CHECK_NOTHROW(plan::require_fit(job, {.tasks = 4, .nodes = 2}));
  CHECK_THROWS_WITH(plan::require_room(job, {.tasks = 3}),
                    Contains("3 tasks where the job needs 4"));
  CHECK_THROWS_WITH(plan::require_fit(job, {.tasks = 4, .nodes = 4}),
                    Contains("ask for --nodes=2 --ntasks-per-node=2"));
}

}  // namespace sgang::test
