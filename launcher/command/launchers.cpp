#include "launcher/command/launchers.h"

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

namespace sgang::spec {
namespace {

// Options are named without their leading dashes, and with "-" for "_".
struct Dialect {
  std::string_view name;
  Framework framework = Framework::none;
  std::string_view ranks;
  std::string_view nodes;
  std::string_view per_node;
  std::string_view host_file;
  // About placement, rendezvous and logging, all of which sgang sees to.
  std::string_view ignored_values;
  std::string_view ignored_flags;
  // OPTION=VARIABLE, and OPTION=VARIABLE=VALUE for a flag.
  std::string_view variables;
};

constexpr Dialect torchrun{
    .name = "torchrun",
    .framework = Framework::pytorch,
    .nodes = "nnodes",
    .per_node = "nproc-per-node nproc",
    .ignored_values =
        "rdzv-backend rdzv-endpoint rdzv-id rdzv-conf monitor-interval start-method "
        "role log-dir redirects r tee t local-ranks-filter node-rank master-addr master-port "
        "local-addr",
    .ignored_flags = "standalone run-path"};

constexpr Dialect accelerate{
    .name = "accelerate launch",
    .framework = Framework::pytorch,
    .ranks = "num-processes",
    .nodes = "num-machines",
    .ignored_values =
        "machine-rank main-process-ip main-process-port rdzv-backend rdzv-conf "
        "monitor-interval role tee t log-dir",
    .ignored_flags = "multi-gpu same-network quiet q",
    .variables =
        "mixed-precision=ACCELERATE_MIXED_PRECISION dynamo-backend=ACCELERATE_DYNAMO_BACKEND "
        "dynamo-mode=ACCELERATE_DYNAMO_MODE num-cpu-threads-per-process=OMP_NUM_THREADS "
        "cpu=ACCELERATE_USE_CPU=true debug=ACCELERATE_DEBUG_MODE=true"};

constexpr Dialect deepspeed{
    .name = "deepspeed",
    .framework = Framework::deepspeed,
    .nodes = "num-nodes",
    .per_node = "num-gpus num-accelerators",
    .host_file = "hostfile H",
    .ignored_values = "master-addr master-port node-rank launcher launcher-args ssh-port",
    .ignored_flags = "no-ssh no-ssh-check force-multi"};

constexpr Dialect horovodrun{
    .name = "horovodrun",
    .framework = Framework::horovod,
    .ranks = "np num-proc",
    .host_file = "hostfile",
    .ignored_values =
        "ssh-port p ssh-identity-file i start-timeout network-interface "
        "network-interfaces binding-args",
    .ignored_flags = "verbose mpi gloo disable-cache",
    .variables =
        "timeline-filename=HOROVOD_TIMELINE cycle-time-ms=HOROVOD_CYCLE_TIME "
        "cache-capacity=HOROVOD_CACHE_CAPACITY log-level=HOROVOD_LOG_LEVEL "
        "autotune=HOROVOD_AUTOTUNE=1 timeline-mark-cycles=HOROVOD_TIMELINE_MARK_CYCLES=1 "
        "no-stall-check=HOROVOD_STALL_CHECK_DISABLE=1"};

constexpr Dialect mpirun{
    .name = "mpirun",
    .framework = Framework::mpi,
    .ranks = "np n c",
    .per_node = "N npernode ppn",
    .host_file = "hostfile machinefile f",
    .ignored_values = "bind-to rank-by",
    .ignored_flags =
        "allow-run-as-root oversubscribe tag-output use-hwthread-cpus report-bindings display-map "
        "display-allocation q quiet v verbose"};

int count_in(const std::string& text) {
  return std::clamp(to_number<int>(text).value_or(0), 0, 1'000'000);
}

class OptionReader {
 public:
  OptionReader(const std::vector<std::string>& command, const Dialect& dialect, Launcher launcher)
      : command_(command), dialect_(dialect), launcher_(std::move(launcher)), at_(launcher_.words) {
    if (launcher_.name.empty()) launcher_.name = dialect.name;
    launcher_.framework = dialect.framework;
  }

  Launcher read() {
    while (at_ < command_.size() && command_[at_].starts_with('-')) {
      const std::string& word = command_[at_++];
      if (word == "--") break;
      const size_t equals = word.find('=');
      std::string name = word.substr(0, equals);
      name.erase(0, name.find_first_not_of('-'));
      std::ranges::replace(name, '_', '-');
      option_ = word.substr(0, equals);
      if (equals != std::string::npos) attached_ = word.substr(equals + 1);
      if (!take_common(name) && !take_variable(name) && !take_special(name)) {
        launcher_.unsupported = option_;
        return launcher_;
      }
      attached_.reset();
    }
    launcher_.target.assign(command_.begin() + static_cast<std::ptrdiff_t>(at_), command_.end());
    if (is(mpirun) && std::ranges::count(launcher_.target, ":") > 0) launcher_.unsupported = ":";
    fill_hosts();
    if (hosts_.empty() && launcher_.per_node == 0 && launcher_.nodes != 0 &&
        launcher_.ranks % launcher_.nodes == 0) {
      launcher_.per_node = launcher_.ranks / launcher_.nodes;
    }
    return launcher_;
  }

 private:
  bool is(const Dialect& dialect) const { return dialect_.name == dialect.name; }

  std::string value() {
    if (attached_) return *std::exchange(attached_, std::nullopt);
    return at_ < command_.size() ? command_[at_++] : "";
  }

  std::string count_value() {
    std::string text = value();
    launcher_.counts_by_variable |= text.find_first_of("$`") != std::string::npos;
    return text;
  }

  bool take_common(const std::string& name) {
    if (is_one_of(dialect_.ranks, name)) {
      launcher_.ranks = count_in(count_value());
      launcher_.per_gpu = false;
    } else if (is_one_of(dialect_.nodes, name)) {
      const std::vector<std::string> range = split(count_value(), ':');
      const int least = count_in(range.front());
      const int most = count_in(range.back());
      if (least == most) launcher_.nodes = least;
      if (least != 0 && least < most)
        std::tie(launcher_.least_nodes, launcher_.most_nodes) = std::pair(least, most);
    } else if (is_one_of(dialect_.per_node, name)) {
      const std::string count = count_value();
      launcher_.per_node = count_in(count);
      launcher_.per_gpu = count == "gpu" || count == "auto" || count == "-1";
    } else if (is_one_of(dialect_.host_file, name)) {
      launcher_.host_file = value();
    } else if (name == "max-restarts" && launcher_.runs_per_node()) {
      launcher_.restarts = count_in(value());
    } else if (is_one_of(dialect_.ignored_values, name)) {
      value();
    } else {
      return is_one_of(dialect_.ignored_flags, name);
    }
    return true;
  }

  bool take_variable(const std::string& name) {
    for (const std::string& entry : split(dialect_.variables, ' ')) {
      const std::vector<std::string> parts = split(entry, '=');
      if (parts.size() < 2 || parts[0] != name) continue;
      launcher_.environment[parts[1]] = parts.size() > 2 ? parts[2] : value();
      return true;
    }
    return false;
  }

  bool take_special(const std::string& name) {
    if (is(mpirun) || is(horovodrun)) return take_mpi_style(name);
    if (name == "m" || name == "module") {
      launcher_.starts = Launcher::Starts::module;
    } else if (name == "no-python") {
      launcher_.starts = Launcher::Starts::program;
    } else if (name == "use-env" || name == "no-local-rank") {
      launcher_.local_rank_option.clear();
    } else {
      return false;
    }
    return true;
  }

  bool take_mpi_style(const std::string& name) {
    if (is_one_of("H host hosts", name)) {
      hosts_ = value();
    } else if (is(horovodrun) && is_one_of("min-np max-np min-num-proc max-num-proc reset-limit "
                                           "host-discovery-script elastic-timeout slots-per-host",
                                           name)) {
      if (launcher_.elastic_option.empty()) launcher_.elastic_option = option_;
      value();
    } else if (name == "fusion-threshold-mb") {
      launcher_.environment["HOROVOD_FUSION_THRESHOLD"] =
          std::to_string(int64_t{count_in(value())} << 20);
    } else if (name == "map-by") {
      const std::vector<std::string> parts = split(value(), ':');
      if (parts.size() > 2 && parts[0] == "ppr" && parts[2] == "node") {
        launcher_.per_node = count_in(parts[1]);
      }
    } else if (name == "x") {
      // Without a value it only forwards a variable, as Slurm has.
      const std::string entry = value();
      if (const size_t equals = entry.find('='); equals != std::string::npos) {
        launcher_.environment[entry.substr(0, equals)] = entry.substr(equals + 1);
      }
    } else if (is_one_of("mca gmca env genv", name)) {
      const std::string variable = (name.ends_with("mca") ? "OMPI_MCA_" : "") + value();
      launcher_.environment[variable] = value();
    } else {
      return false;
    }
    return true;
  }

  // The hosts are filled in turn. Their names belong to another cluster, and only the shape is
  // kept.
  void fill_hosts() {
    if (hosts_.empty()) return;
    std::vector<std::pair<std::string, int>> slots;
    for (const std::string& entry : split(hosts_, ',')) {
      const std::vector<std::string> parts = split(entry, ':');
      const int count = parts.size() > 1 ? count_in(parts.back()) : 1;
      if (count == 0 || entry.find('$') != std::string::npos) return;
      if (slots.empty() || slots.back().first != parts[0]) slots.emplace_back(parts[0], 0);
      slots.back().second = std::min(slots.back().second + count, 1'000'000);
    }
    std::vector<int> used;
    int total = 0;
    for (auto [host, count] : slots) {
      if (launcher_.per_node != 0) count = launcher_.per_node;
      count = std::min(count, (launcher_.ranks != 0 ? launcher_.ranks : 1'000'000) - total);
      if (count > 0) total += used.emplace_back(count);
    }
    if (launcher_.ranks == 0) launcher_.ranks = total;
    launcher_.nodes = static_cast<int>(used.size());
    if (total == launcher_.ranks && std::ranges::count(used, used[0]) == launcher_.nodes) {
      launcher_.per_node = used[0];
    }
  }

  const std::vector<std::string>& command_;
  const Dialect& dialect_;
  Launcher launcher_;
  size_t at_;
  std::optional<std::string> attached_;
  std::string option_;  // as it was typed
  std::string hosts_;
};

}  // namespace

std::string Launcher::obstacle() const {
  if (unsupported.empty()) return target.empty() ? name + " is given no program to run" : "";
  return fmt::format(
      "sgang starts the ranks in place of {}, and cannot honour its option {}; {}", name,
      quote(unsupported),
      runs_per_node() ? "start it once on each node, with launch: per-node" : "leave that out");
}

std::optional<Launcher> find_launcher(const std::vector<std::string>& command) {
  const auto word = [&](size_t i) { return i < command.size() ? command[i] : ""; };
  const auto read = [&](const Dialect& dialect, Launcher start) {
    return OptionReader(command, dialect, std::move(start)).read();
  };
  const std::string program = fs::path(word(0)).filename();
  if (program == "torchrun") return read(torchrun, {});
  if (program == "accelerate" && word(1) == "launch")
    return read(accelerate, {.words = 2, .per_gpu = true});
  if (program == "deepspeed") {
    return read(deepspeed, {.per_gpu = true, .local_rank_option = "--local_rank"});
  }
  if (program == "horovodrun") return read(horovodrun, {.starts = Launcher::Starts::program});
  if (is_one_of("mpirun mpiexec orterun", program.substr(0, program.find('.')))) {
    return read(mpirun, {.name = program, .starts = Launcher::Starts::program});
  }
  if (!program.starts_with("python")) return std::nullopt;
  const size_t option = word(1) == "-u" ? 2 : 1;
  const std::string module = word(option) == "-m" ? word(option + 1) : "";
  if (module != "torch.distributed.run" && module != "torch.distributed.launch") {
    return std::nullopt;
  }
  return read(torchrun, {.name = module,
                         .words = option + 2,
                         .local_rank_option = module.ends_with("launch") ? "--local-rank" : ""});
}

std::vector<ScriptLauncher> find_launchers(std::string_view script) {
  std::vector<ScriptLauncher> found;
  for (const auto& [offset, words] : simple_commands(script)) {
    if (auto launcher = find_launcher(words)) found.push_back({offset, *std::move(launcher)});
  }
  return found;
}

}  // namespace sgang::spec
