#include "base/text.h"
#include "launcher/command/dialects/dialects.h"
#include "launcher/command/dialects/hosts.h"

namespace sgang::spec {
namespace {

constexpr OptionSyntax horovodrun_syntax{
    .flags =
        "help|h|version|v|check-build|cb disable-cache verbose gloo mpi jsrun tcp autotune "
        "no-autotune hierarchical-allreduce no-hierarchical-allreduce hierarchical-allgather "
        "no-hierarchical-allgather torus-allreduce no-torus-allreduce timeline-mark-cycles "
        "no-timeline-mark-cycles stall-check no-stall-check mpi-threads-disable "
        "no-mpi-threads-disable log-with-timestamp|no-log-hide-timestamp "
        "log-without-timestamp|log-hide-timestamp prefix-output-with-timestamp|prefix-timestamp",
    .values =
        "num-proc|np hosts|H hostfile start-timeout network-interfaces|network-interface "
        "output-filename config-file ssh-port|p ssh-identity-file|i fusion-threshold-mb "
        "cycle-time-ms cache-capacity autotune-log-file autotune-warmup-samples "
        "autotune-steps-per-sample autotune-bayes-opt-max-samples autotune-gaussian-process-noise "
        "min-np|min-num-proc max-np|max-num-proc slots-per-host elastic-timeout reset-limit "
        "host-discovery-script timeline-filename stall-check-warning-time-seconds "
        "stall-check-shutdown-time-seconds mpi-args binding-args num-nccl-streams thread-affinity "
        "gloo-timeout-seconds log-level",
    .pairs = "blacklist-cooldown-range"};

constexpr std::string_view horovod_variables =
    "cache-capacity=HOROVOD_CACHE_CAPACITY timeline-filename=HOROVOD_TIMELINE "
    "log-level=HOROVOD_LOG_LEVEL num-nccl-streams=HOROVOD_NUM_NCCL_STREAMS "
    "thread-affinity=HOROVOD_THREAD_AFFINITY gloo-timeout-seconds=HOROVOD_GLOO_TIMEOUT_SECONDS "
    "stall-check-warning-time-seconds=HOROVOD_STALL_CHECK_TIME_SECONDS "
    "stall-check-shutdown-time-seconds=HOROVOD_STALL_SHUTDOWN_TIME_SECONDS "
    "cycle-time-ms=HOROVOD_CYCLE_TIME tcp=NCCL_IB_DISABLE=1 "
    "hierarchical-allreduce=HOROVOD_HIERARCHICAL_ALLREDUCE=1 "
    "no-hierarchical-allreduce=HOROVOD_HIERARCHICAL_ALLREDUCE=0 "
    "hierarchical-allgather=HOROVOD_HIERARCHICAL_ALLGATHER=1 "
    "no-hierarchical-allgather=HOROVOD_HIERARCHICAL_ALLGATHER=0 "
    "torus-allreduce=HOROVOD_TORUS_ALLREDUCE=1 no-torus-allreduce=HOROVOD_TORUS_ALLREDUCE=0 "
    "no-stall-check=HOROVOD_STALL_CHECK_DISABLE=1 stall-check=HOROVOD_STALL_CHECK_DISABLE=0 "
    "mpi-threads-disable=HOROVOD_MPI_THREADS_DISABLE=1 "
    "no-mpi-threads-disable=HOROVOD_MPI_THREADS_DISABLE=0 "
    "log-with-timestamp=HOROVOD_LOG_HIDE_TIME=0 log-without-timestamp=HOROVOD_LOG_HIDE_TIME=1";

void read_horovod_variables(LauncherReader& reader) {
  reader.set_variables(horovod_variables);
  if (reader.has("timeline-filename")) {
    reader.set_variables(
        "timeline-mark-cycles=HOROVOD_TIMELINE_MARK_CYCLES=1 "
        "no-timeline-mark-cycles=HOROVOD_TIMELINE_MARK_CYCLES=0");
  }
  if (reader.has("autotune")) {
    reader.set_variables(
        "autotune=HOROVOD_AUTOTUNE=1 autotune-log-file=HOROVOD_AUTOTUNE_LOG "
        "autotune-warmup-samples=HOROVOD_AUTOTUNE_WARMUP_SAMPLES "
        "autotune-steps-per-sample=HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE "
        "autotune-bayes-opt-max-samples=HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES "
        "autotune-gaussian-process-noise=HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE");
  }
  if (const auto megabytes = reader.number("fusion-threshold-mb", 0))
    reader.launcher.environment["HOROVOD_FUSION_THRESHOLD"] =
        std::to_string(int64_t{*megabytes} << 20);
}

}  // namespace

void read_horovodrun(LauncherReader& reader) {
  Launcher& launcher = reader.launcher;
  launcher.starts = Launcher::Starts::program;
  reader.read_options(horovodrun_syntax);
  read_horovod_variables(reader);
  launcher.ranks = reader.number("num-proc").value_or(0);
  // Slurm finds the hosts, so an elastic job runs on -np ranks, which is within its range.
  const int slots = reader.number("slots-per-host").value_or(0);
  if (slots != 0 && launcher.ranks % slots == 0) launcher.per_node = slots;
  const std::vector<LauncherHost> hosts =
      reader.has("hosts") ? hosts_in_list(reader, "hosts") : hosts_in_file(reader, "hostfile");
  if (!launcher.counts_by_variable) fill_hosts(launcher, hosts);
  reader.leave_to_launcher("config-file jsrun mpi-args output-filename");
}

}  // namespace sgang::spec
