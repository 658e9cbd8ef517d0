#include "launcher/doctor/site.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/text.h"

namespace sgang::doctor {
namespace {

using Level = Finding::Level;

// A program or file, and what cannot be used without it.
struct Need {
  const char* name;
  const char* needed_for;
};

constexpr std::array essential_commands{"sbatch", "srun", "squeue", "scontrol", "scancel"};
constexpr std::array runtimes{"apptainer", "singularity", "enroot"};
constexpr std::array tools{Need{"salloc", "`sgang run FILE`"},
                           Need{"sinfo", "`sgang top node`"},
                           Need{"sacct", "the ends of jobs that Slurm has forgotten"},
                           Need{"git", "`code` from a repository"},
                           Need{"rsync", "`code` from another host"},
                           Need{"rclone", "buckets"}};
constexpr std::array build_parts{
    Need{"libexec/sgang/sgang-engine", "jobs with `train`"},
    Need{"lib/libsgang.so.1", "sgang.Run and the C API"},
    Need{"lib/sgang/libsgang_cuda.so", "the engine and sgang.Run on GPUs"},
    Need{"libexec/sgang/sgang-dashboard", "`sgang dashboard`"},
    Need{"libexec/sgang/sgang-probe", "`sgang doctor` on the nodes"}};

bool holds(const std::vector<std::string>& names, std::string_view name) {
  return std::ranges::count(names, name) > 0;
}

class SiteExamination {
 public:
  explicit SiteExamination(const Site& site) : site_(site) {}

  std::vector<Finding> run() {
    if (slurm()) {
      pmix();
      plugin();
      tracking();
      requeue();
      preemption();
      shrinking();
      ports();
    }
    directory();
    namespaces();
    containers();
    lacks("tools", tools, site_.missing_programs, "all are on PATH",
          "install them, or load their modules");
    verbs();
    memlock();
    lacks("build", build_parts, site_.missing_parts, "it has every part",
          "build sgang where their libraries are installed");
    return findings_;
  }

 private:
  void ok(const char* check, std::string text) {
    findings_.push_back({check, Level::ok, std::move(text)});
  }
  void note(const char* check, std::string text, std::string fix) {
    findings_.push_back({check, Level::note, std::move(text), std::move(fix)});
  }
  void problem(const char* check, std::string text, std::string fix) {
    findings_.push_back({check, Level::problem, std::move(text), std::move(fix)});
  }

  void lacks(const char* check, const auto& needs, const std::vector<std::string>& missing,
             const char* if_none, const char* fix) {
    std::vector<std::string> losses;
    for (const auto& [name, needed_for] : needs) {
      // That Slurm is missing has been said.
      if (!site_.has_slurm && holds({"salloc", "sinfo", "sacct"}, name)) continue;
      if (holds(missing, name))
        losses.push_back(fmt::format("{}, for {}", split(name, '/').back(), needed_for));
    }
    if (losses.empty()) return ok(check, if_none);
    note(check, "it lacks " + join(losses, "; "), fix);
  }

  // False if its settings are not known.
  bool slurm() {
    std::vector<std::string> missing;
    for (const char* name : essential_commands) {
      if (holds(site_.missing_programs, name)) missing.emplace_back(name);
    }
    const std::string release = site_.settings.get("SLURM_VERSION");
    if (!site_.has_slurm) {
      note("slurm",
           "its commands are not on PATH; `sgang validate`, `render`, `engine` and `checkpoint` "
           "work without",
           "load its module, or run this on a login node");
    } else if (!missing.empty()) {
      problem("slurm", "not on PATH: " + join(missing, ", "),
              "load its module, or install all of its commands");
    } else if (!site_.slurm_error.empty()) {
      problem("slurm", split(site_.slurm_error, '\n').back(),
              "see that `scontrol show config` works; `sgang sandbox` needs no cluster");
    } else if (!release.empty() && release < "20.11") {
      problem("slurm", release + " has no srun --overlap, which sgang's steps need",
              "upgrade to 20.11 or later");
    } else {
      ok("slurm", fmt::format("{} on the cluster {}", release, site_.settings.get("ClusterName")));
    }
    return missing.empty() && site_.slurm_error.empty();
  }

  void pmix() {
    const std::string without = "; only Open MPI programs and the test of the links need it";
    if (!site_.lists_pmix)
      return note("pmix", "srun does not offer it" + without, "have Slurm built with --with-pmix");
    if (site_.pmix_error.empty()) return ok("pmix", "srun loads it");
    note("pmix", fmt::format("srun lists it and cannot load it ({}){}", site_.pmix_error, without),
         "install the libpmix that Slurm was built with, on login and compute nodes");
  }

  void plugin() {
    if (site_.plugin) return ok("plugin", "srun has its options");
    note("plugin", "not loaded; only the --sgang-* options of srun, sbatch and salloc need it",
         "use `sgang run` and `sgang submit`, or have an admin run "
         "share/sgang/spank-plugin/build.sh");
  }

  void tracking() {
    const std::string kind = site_.settings.get("ProctrackType");
    if (kind == "proctrack/linuxproc" || site_.settings.get("SignalChildrenProcesses") == "yes") {
      note("proctrack",
           kind +
               " sends SIGTERM to every process of a job; the engine and sgang.Run "
               "still save, and other programs lose their loaders' workers as they do",
           "set ProctrackType=proctrack/cgroup, without SignalChildrenProcesses");
    } else if (kind != "proctrack/cgroup" || !site_.settings.has("TaskPlugin", "cgroup")) {
      note("proctrack",
           fmt::format("{} and {}: jobs run, but no cgroup holds each to its own memory and GPUs",
                       kind,
                       site_.settings.get("TaskPlugin").empty() ? "task/none"
                                                                : site_.settings.get("TaskPlugin")),
           "set ProctrackType=proctrack/cgroup and TaskPlugin=task/cgroup,task/affinity");
    } else {
      ok("proctrack", "cgroups track and confine each job");
    }
  }

  void requeue() {
    // JobRequeue is only the default for jobs that do not say, as sgang's do.
    const std::string wait = site_.settings.get("KillWait");
    if (to_number<int>(split(wait, ' ').front()).value_or(30) >= 10)
      return ok(
          "requeue",
          fmt::format("jobs ask for it themselves; KillWait gives {} to save after scancel", wait));
    note("requeue",
         fmt::format(
             "KillWait gives only {} to save after scancel; `sgang suspend` and the time limit "
             "give restart.grace",
             wait),
         "save often with checkpoint.every, or have KillWait raised");
  }

  void preemption() {
    const std::string mode = site_.settings.get("PreemptMode");
    if (mode.empty() || mode == "OFF") return ok("preemption", "off");
    if (!site_.settings.has("PreemptMode", "cancel"))
      return ok("preemption", mode + ": a preempted job goes on later");
    note("preemption",
         "CANCEL: a preempted job must save and requeue itself within GraceTime and KillWait",
         "if that is too short, save often with checkpoint.every, and submit the job again");
  }

  void shrinking() {
    if (!site_.settings.has("SchedulerParameters", "disable_job_shrink"))
      return ok("shrinking", "a job can give nodes back");
    note("shrinking", "forbidden: `sgang scale` stops replicas, but the job keeps their nodes",
         "suspend and resume it to free them, or have disable_job_shrink removed");
  }

  void ports() {
    // A node with many ranks takes a few for each.
    constexpr int few = 200;
    if (site_.ports.empty()) {
      ok("tcp", "no SrunPortRange, so jobs listen at any port");
    } else if (site_.port_count < few) {
      note("tcp",
           fmt::format("jobs listen in {}, which a node with many ranks may use up", site_.ports),
           "give a wider range as `ports` in the site file, or `ports: any`");
    } else {
      ok("tcp",
         fmt::format("jobs listen in {}; NCCL and gloo choose their own ports", site_.ports));
    }
    if (site_.settings.has("SwitchType", "slingshot")) {
      note("slingshot",
           "NCCL cannot reach another job, so elastic jobs with GPUs keep their first size",
           "set NCCL_NET=Socket in such a job's env to let it grow, over TCP");
    }
  }

  void directory() {
    const std::string fix =
        "set SGANG_HOME, or `home` in the site file, to a file system that every node mounts";
    if (!site_.directory_error.empty()) return problem("directory", site_.directory_error, fix);
    const std::string text = fmt::format("{} is on {}", site_.directory, site_.file_system);
    if (holds({"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay"},
              site_.file_system)) {
      note("directory", text + ", which other nodes see only if this host exports it",
           "check with `sgang doctor -N2`; otherwise " + fix);
    } else {
      ok("directory", text);
    }
    if (site_.locks) return ok("locks", "the directory has them");
    note("locks",
         "the directory has none; jobs run, but two commands on one job do not wait for each other",
         "run one command on a job at a time, or have Lustre mounted with flock, or NFS without "
         "nolock");
  }

  void namespaces() {
    if (site_.namespace_advice.empty()) return ok("namespaces", "users can have their own");
    note("namespaces",
         "refused on this host; only `sgang sandbox` and volumes without an image need them",
         site_.namespace_advice);
  }

  void containers() {
    std::vector<std::string> found;
    for (const char* name : runtimes) {
      if (!holds(site_.missing_programs, name)) found.emplace_back(name);
    }
    if (site_.pyxis && !holds(found, "enroot"))
      found.emplace_back("enroot on the nodes, as srun has pyxis");
    if (!found.empty()) return ok("containers", join(found, ", "));
    note("containers",
         "no apptainer, singularity or enroot on PATH; only a job with an `image` needs one",
         "load one by the job's `modules`, or run on the host by `image: {fallback: host}`");
  }

  void verbs() {
    if (site_.rdma_ports.empty()) {
      note("verbs",
           "this host has no active InfiniBand or RoCE port; without them traffic takes TCP",
           "the nodes may have some: check with `sgang doctor -N2`");
    } else if (!site_.verbs) {
      note(
          "verbs",
          join(site_.rdma_ports, ", ") + " active, and no libibverbs; without it traffic takes TCP",
          "install rdma-core on the nodes");
    } else {
      ok("verbs", join(site_.rdma_ports, ", "));
    }
  }

  void memlock() {
    const bool passed_on = (site_.settings.has("PropagateResourceLimits", "all") ||
                            site_.settings.has("PropagateResourceLimits", "memlock") ||
                            !site_.settings.get("PropagateResourceLimitsExcept").empty()) &&
                           !site_.settings.has("PropagateResourceLimitsExcept", "memlock");
    if (!passed_on || !site_.memlock_kib || *site_.memlock_kib >= uint64_t{1} << 20)
      return ok("memlock", "no low limit is passed from this host to jobs");
    note("memlock",
         fmt::format(
             "Slurm passes on this host's {} KiB, too little for RDMA; sgang's ranks raise it to "
             "the node's hard limit, and tasks of plain srun do not",
             *site_.memlock_kib),
         "set PropagateResourceLimitsExcept=MEMLOCK; `sgang doctor -N2` checks the hard limit");
  }

  const Site& site_;
  std::vector<Finding> findings_;
};

}  // namespace

std::vector<std::string> programs() {
  std::vector<std::string> names(essential_commands.begin(), essential_commands.end());
  names.insert(names.end(), runtimes.begin(), runtimes.end());
  for (const Need& tool : tools) names.emplace_back(tool.name);
  return names;
}

std::vector<std::string> parts() {
  std::vector<std::string> paths;
  paths.reserve(build_parts.size());
  for (const Need& part : build_parts) paths.emplace_back(part.name);
  return paths;
}

std::vector<Finding> examine(const Site& site) { return SiteExamination(site).run(); }

}  // namespace sgang::doctor
