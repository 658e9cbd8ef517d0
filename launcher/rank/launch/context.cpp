#include "launcher/rank/launch/context.h"

#include <algorithm>

#include "base/text.h"
#include "comm/protocol/place_json.h"
#include "launcher/command/launchers.h"
#include "launcher/plan/gpus.h"
#include "launcher/plan/inheritance.h"

namespace sgang::rank {

SGANG_JSON_FIELDS(JobNode, first, tasks)
SGANG_JSON_FIELDS(LaunchContext, step, supervised, per_node, once, launchers, alone, place, bundle,
                  cpus, gpus, scratch, defaults, gpu_lists, nodes, neighbours, hook, stand_ins)

namespace {

// The hook does nothing in a container of the user's own, where sgang may not run.
constexpr const char* mounts_variable = "SGANG_MOUNT_NAMESPACE";

std::string slurm_step(const process::Environment& environment) {
  return spec::value_of(environment, "SLURM_JOB_ID") + "." +
         spec::value_of(environment, "SLURM_STEP_ID");
}

void describe_nodes(const plan::Place& place, LaunchContext& context) {
  std::map<std::string, size_t> numbers;
  for (size_t rank = 0; rank < place.peers.size(); ++rank) {
    const protocol::Endpoint& peer = place.peers[rank];
    const auto [number, fresh] = numbers.try_emplace(peer.node, numbers.size());
    if (fresh) context.nodes.push_back({peer});
    ++context.nodes[number->second].tasks;
    if (!fresh && peer.node == place.peers[place.rank].node) context.neighbours.push_back(peer);
  }
}

// Only for programs that are there, so that a script which looks for one finds what it would have.
std::vector<std::string> stand_in_names(const LaunchContext& context,
                                        const process::Environment& environment) {
  std::vector<std::string> names;
  if (context.supervised && process::find_program("srun", environment)) names.emplace_back("srun");
  for (std::string& name : split(spec::launcher_programs, ' ')) {
    if (std::ranges::count(context.launchers, name) > 0 || process::find_program(name, environment))
      names.push_back(std::move(name));
  }
  return names;
}

// Just before the first folder that has one of the programs.
void add_stand_ins(const LaunchContext& context, process::Environment& environment) {
  if (!environment.contains("PATH")) return;
  const std::vector<std::string> names = stand_in_names(context, environment);
  if (names.empty()) return;
  link_stand_ins(context, context.stand_ins, names);
  std::vector<std::string> path = split(environment["PATH"], ':');
  const auto first = std::ranges::find_if(path, [&](const std::string& folder) {
    return std::ranges::any_of(
        names, [&](auto& name) { return process::find_program(name, folder).has_value(); });
  });
  path.insert(first, context.stand_ins);
  environment["PATH"] = join(path, ":");
}

// A script that activates an environment puts its launcher before the stand-in, and may replace
// PYTHONPATH too. bash looks for a function first.
void export_functions(const LaunchContext& context, process::Environment& environment) {
  for (const std::string& launcher : context.launchers) {
    const std::string name = split(launcher, ' ').front();
    const fs::path stand_in = fs::path(context.stand_ins) / name;
    if (::access(stand_in.c_str(), X_OK) != 0) continue;
    environment.try_emplace(
        fmt::format("BASH_FUNC_{}%%", name),
        fmt::format(R"(() {{ if [ -x {0} ]; then {0} "$@"; else command {1} "$@"; fi; }})",
                    spec::quote_for_bash(stand_in.native()), name));
  }
}

}  // namespace

LaunchContext describe_rank(const spec::JobSpec& job, const plan::Place& place, bool supervised,
                            const process::Environment& inherited,
                            const process::Environment& environment) {
  const spec::Role& role = *plan::replica_at(job, place.rank).role;
  LaunchContext context{
      .step = slurm_step(environment),
      .supervised = supervised,
      .per_node = job.per_node,
      .once = job.once,
      .launchers = job.launchers,
      .alone =
          place.size == 1 || (role.tasks() == 1 && !role.command.empty() && job.launchers.empty()),
      .place = place,
      .bundle = role.bundle,
      .cpus = plan::cpus_of(job, role, place, inherited),
      .gpus = role.gpus.count,
      .scratch = fs::path(spec::value_of(environment, "SGANG_TMPDIR")).parent_path(),
      .gpu_lists = plan::gpu_lists(environment)};
  context.place.peers.clear();
  if (job.once) describe_nodes(place, context);
  const spec::Variables env = job.env_of(role);
  const auto is_jobs = [&](const std::string& name) {
    return std::ranges::count(env, name, &spec::Variables::value_type::first) > 0;
  };
  for (const auto& [name, value] : environment) {
    const bool set =
        spec::is_one_of("OMP_NUM_THREADS UCX_NET_DEVICES OMPI_MCA_btl_openib_if_include", name)
            ? !inherited.contains(name)
            : job.per_node && name.starts_with("PET_") && spec::value_of(inherited, name) != value;
    if (set && !is_jobs(name)) context.defaults[name] = value;
  }
  // As for a site that opens only some ports.
  if (is_jobs("MASTER_ADDR"))
    context.place.master.address = spec::value_of(environment, "MASTER_ADDR");
  if (const auto port = to_number<int>(spec::value_of(environment, "MASTER_PORT"));
      port && is_jobs("MASTER_PORT")) {
    context.place.master.port = *port;
  }
  return context;
}

void store_context(const LaunchContext& context, process::Environment& environment) {
  environment[context_variable] = dump_json(context);
}

std::optional<LaunchContext> load_context(const process::Environment& environment) {
  const std::string text = spec::value_of(environment, context_variable);
  if (text.empty()) return std::nullopt;
  auto context = parse_json(text).get<LaunchContext>();
  // A container may have been told to drop Slurm's variables.
  const bool ours =
      context.step == slurm_step(environment) || !environment.contains("SLURM_JOB_ID");
  return ours ? std::optional(std::move(context)) : std::nullopt;
}

void watch_for_launchers(process::Command& command, const std::vector<std::string>& sgang,
                         const fs::path& package) {
  process::Environment& environment = command.environment;
  auto context = load_context(environment);
  if (!context) return;
  context->hook = package / plan::hook_directory_name;
  context->stand_ins = fs::path(context->scratch) / fmt::format("{}{}-{}", plan::stand_ins_prefix,
                                                                context->step, context->place.rank);
  add_hook(*context, environment);
  add_stand_ins(*context, environment);
  export_functions(*context, environment);
  store_context(*context, environment);
  environment[program_variable] = join(sgang, "\n");
  std::error_code ignored;
  environment[mounts_variable] = fs::read_symlink("/proc/self/ns/mnt", ignored);
  if (context->sharers() > 1) environment[torchrun_variable] = "ask";

  std::vector<std::string>& arguments = command.arguments;
  const auto put_first = [&](const char* verb) {
    arguments.insert(arguments.begin(), verb);
    arguments.insert(arguments.begin(), sgang.begin(), sgang.end());
  };
  if (spec::find_launcher(arguments)) put_first("unwrap");
  if (context->once) put_first("once");
}

void stop_watching(process::Environment& environment) {
  environment.erase(context_variable);
  environment.erase(torchrun_variable);
  plan::remove_stand_ins(environment);
}

void add_hook(const LaunchContext& context, process::Environment& environment) {
  plan::remove_from_path("PYTHONPATH", environment,
                         [&](auto& entry) { return entry == context.hook; });
  std::string& path = environment["PYTHONPATH"];
  path = context.hook + (path.empty() ? "" : ":") + path;
}

void link_stand_ins(const LaunchContext& context, const fs::path& directory,
                    const std::vector<std::string>& names) {
  // dash would drop the functions that a script has exported.
  const char* const script = ::access("/bin/bash", X_OK) == 0 ? "stand-in.bash" : "stand-in.sh";
  // Links work where the file system allows no programs. Most commands start no launcher, so a full
  // disk is no reason to fail.
  std::error_code ignored;
  fs::create_directory(directory, ignored);
  fs::create_symlink(fs::path(context.hook) / "stand-in.sh", directory / ".stand-in.sh", ignored);
  for (const std::string& name : names)
    fs::create_symlink(fs::path(context.hook) / script, directory / name, ignored);
}

}  // namespace sgang::rank
