// The settings of production sites, as far as pure code meets them.

#include "comm/protocol/sockets.h"
#include "launcher/jobfile/job_file.h"
#include "launcher/jobfile/site.h"
#include "launcher/plan/gpus.h"
#include "launcher/plan/inheritance.h"
#include "launcher/plan/plan.h"
#include "launcher/plan/task.h"
#include "launcher/process/user_namespaces.h"
#include "support/support.h"

namespace sgang::test {
namespace {

spec::JobSpec site_job(const std::string& keys) {
  return spec::parse_job("{name: j, command: x, " + keys + "}", "job.yaml", "/jobs", {{}, "/c"})
      .job;
}

std::string words_of(const plan::Options& options) {
  return join(plan::as_arguments(options), " ");
}

}  // namespace

TEST_CASE("a job's components all ask for memory in one way") {
  const auto request = [](const std::string& first) {
    return words_of(plan::sbatch_options(
        site_job("roles: {a: {" + first +
                 "}, b: {nodes: 1, per_node: 2, cpus: 2, memory: 1Gi}, c: {memory: all}}")));
  };
  CHECK_THAT(
      request("replicas: 3, memory: 300Mi"),
      Catch::Matches(".*--mem-per-cpu=300M .* : .*--mem-per-cpu=512M .* : .*--mem-per-cpu=0 .*"));
  CHECK_THAT(request("nodes: 3, memory: 300Mi"),
             Catch::Matches(".*--mem=300M .* : .*--mem=2048M .* : .*--mem=0 .*"));
}

TEST_CASE("a range of nodes asks for its GPUs by node") {
  const auto job = site_job(
      "framework: pytorch, gpu_request: gpus-per-task,"
      "roles: {worker: {replicas: {min: 2, max: 8}, per_node: 2, gpus: 1}}");
  CHECK_THAT(words_of(plan::sbatch_options(job)),
             Contains("--nodes=1-4 ") && Contains("--gres=gpu:2 ") && !Contains("gpus-per-task"));
  CHECK_THAT(words_of(plan::srun_options(job, {.tasks = 4})), Contains("--gpus-per-task=1 "));
}

TEST_CASE("a step takes no option from its allocation that would undo its own") {
  const plan::Environment allocation{{"SLURM_TRES_BIND", "gres/gpu:per_task:1"},
                                     {"SLURM_TRES_PER_TASK", "gres/gpu=1"},
                                     {"SLURM_GPUS_PER_TASK", "1"},
                                     {"SLURM_GPUS_PER_TASK_HET_GROUP_1", "1"},
                                     {"SLURM_MEM_PER_NODE", "100"},
                                     {"SLURM_OOM_KILL_STEP", "1"}};
  CHECK(plan::for_own_step(site_job(""), allocation) ==
        plan::Environment{{"SLURM_MEM_PER_NODE", "100"}, {"SLURM_OOM_KILL_STEP", "0"}});

  SECTION("but keeps those that the job has asked for") {
    auto step = plan::for_own_step(site_job("slurm: {gpu-bind: 'single:1', --oom-kill-step: 1}"),
                                   allocation);
    CHECK(step.contains("SLURM_TRES_BIND"));
    CHECK(step["SLURM_OOM_KILL_STEP"] == "1");
    CHECK_FALSE(plan::without_gpu_binding(step).contains("SLURM_TRES_BIND"));
  }
  SECTION("nor two kinds of memory, nor another component's") {
    plan::Environment both = allocation;
    both["SLURM_MEM_PER_GPU"] = "50";
    CHECK(plan::for_own_step(site_job(""), both).size() == 1);
    CHECK(plan::for_own_step(site_job("roles: {a: {}, b: {cpus: 2}}"), allocation).size() == 1);
  }
}

TEST_CASE("a replacement is not bound to the GPU of its node's first rank") {
  const auto job =
      site_job("roles: {w: {nodes: 1, per_node: 2, gpus: 1}}, srun: {gpu-bind: 'single:1'}");
  CHECK_THAT(words_of(plan::srun_options(job, plan::replacement(job, 1, "n1", {0, 1}))),
             Contains("SGANG_GPU_SLOT=1") && !Contains("gpu-bind"));
  CHECK_THAT(words_of(plan::srun_options(job, plan::replacement(job, 0, "n1", {0, 1}))),
             Contains("--gpu-bind=single:1"));
}

TEST_CASE("where Slurm would deny a rank its neighbours' GPUs, sgang binds the ranks itself") {
  auto job = site_job("framework: pytorch, roles: {w: {replicas: 4, gpus: 1}}");
  const auto step = [&] { return words_of(plan::srun_options(job, {.tasks = 4})); };
  CHECK_THAT(step(), !Contains("gpu-bind"));
  job.confines_gpus = true;
  CHECK_THAT(step(), Contains("--gpus-per-task=1 --gpu-bind=none "));

  // As from 23.11 on. Earlier releases set no list.
  const plan::Environment slurms{
      {"SLURM_STEP_ID", "0"}, {"CUDA_VISIBLE_DEVICES", "0,1,2"}, {"SLURM_STEP_GPUS", "1,2,3"}};
  auto rank = plan::task_environment(
      job, {.rank = 1, .size = 4, .local_rank = 1, .local_size = 3, .master = {.port = 1}}, slurms);
  CHECK(rank["CUDA_VISIBLE_DEVICES"] == "1");
  CHECK(rank["LOCAL_RANK"] == "0");
  CHECK(plan::gpu_on_the_node(slurms, rank) == 2);

  job.srun = {{"gpu-bind", "closest"}};
  CHECK_THAT(step(), Contains("--gpu-bind=closest") && !Contains("none"));
}

TEST_CASE("a joining job's rank finds its GPU in the list of its batch step") {
  plan::Environment slurms{{"CUDA_VISIBLE_DEVICES", "0"}, {"SLURM_JOB_GPUS", "5"}};
  const plan::Environment rank{{"CUDA_VISIBLE_DEVICES", "0"}, {"SGANG_GPUS", "0"}};
  CHECK(plan::gpu_on_the_node(slurms, rank) == 5);
  slurms["SLURM_STEP_ID"] = "-5";
  CHECK(plan::gpu_on_the_node(slurms, rank) == 5);
  slurms["SLURM_STEP_ID"] = "0";
  slurms["SLURM_STEP_GPUS"] = "3";
  CHECK(plan::gpu_on_the_node(slurms, rank) == 3);
}

TEST_CASE("a listener takes each free port of its range, and no other") {
  // Below the ports that the kernel hands out, where other tests' sockets are.
  constexpr int first = 19'310;
  std::vector<Fd> held;
  std::set<int> ports;
  for (int i = 0; i < 3; ++i)
    ports.insert(
        protocol::port_of(held.emplace_back(protocol::listen_anywhere(first, first + 2)).get()));
  CHECK(ports == std::set{first, first + 1, first + 2});
  CHECK_THROWS_WITH(protocol::listen_anywhere(first, first + 2),
                    Contains("every port of 19310-19312 is taken"));
}

TEST_CASE("the site file gives a range of ports, any port, or Slurm's range") {
  spec::Site site;
  site.add("ports: 60001-63000", "/site.yaml");
  CHECK(site.ports == spec::PortRange{60001, 63000});
  site.add("ports: any", "/user.yaml");
  CHECK(site.ports == spec::PortRange{});
  site.add("ports:", "/user.yaml");
  CHECK_FALSE(site.ports);
  for (const char* bad : {"5000", "6000-5000", "80-90", "0-0", "60000-70000", "[1, 2]"})
    CHECK_THROWS_AS(site.add(fmt::format("ports: {}", bad), "/site.yaml"), InputError);
}

TEST_CASE("the setting that forbids user namespaces is named") {
  const TemporaryDirectory sysctls;
  const auto set = [&](const char* name, const char* value) {
    make_directories((sysctls / name).parent_path());
    replace_file(sysctls / name, value, Durability::cached);
    return process::advice_on_user_namespaces(sysctls.path());
  };
  CHECK_THAT(set("user/max_user_namespaces", "63000\n"), Contains("seccomp"));
  CHECK_THAT(set("kernel/apparmor_restrict_unprivileged_userns", "1\n"), Contains("AppArmor"));
  CHECK_THAT(set("user/max_user_namespaces", "0\n"), Contains("max_user_namespaces is 0"));
}

}  // namespace sgang::test
