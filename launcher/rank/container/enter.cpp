#include <fcntl.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "launcher/command/shell_words.h"
#include "launcher/host/mount_namespace.h"
#include "launcher/host/tool.h"
#include "launcher/rank/container/container.h"
#include "launcher/rank/container/image_variables.h"
#include "launcher/rank/launch/context.h"

namespace sgang::rank {
namespace {

// Brings the ContainerConfig and the rank's environment through Apptainer, which would change the
// one and cannot hide the other.
constexpr int handover_fd = 62;

ContainerConfig take_config(process::Environment& environment) {
  const auto text = environment.extract(container_variable);
  if (!text) throw InputError("`sgang enter` is started by a rank's agent");
  return decode_container(text.mapped());
}

// Outer ones first, each with its mount point in the volume that holds it.
void put_in_order(std::vector<host::Mount>& mounts, const ContainerConfig& config) {
  std::multimap<size_t, host::Mount> by_length;
  for (const host::Mount& mount : mounts) by_length.emplace(mount.target.size(), mount);
  mounts.clear();
  for (const auto& [length, mount] : by_length) mounts.push_back(mount);
  std::set<fs::path> targets;
  std::map<fs::path, const host::Mount*> at;
  for (const host::Mount& inner : mounts) {
    const fs::path target = host::normal_form(inner.target);
    if (const auto above = host::deepest_holder(target, targets)) {
      const host::Mount& outer = *at.at(*above);
      if (!outer.read_only || host::lies_in(outer.source, config.scratch))
        host::make_mount_point(inner.source, host::rebased(target, outer.target, outer.source));
    }
    targets.insert(target);
    at[target] = &inner;
  }
}

// The host's would hide the image's programs.
bool is_systems(const fs::path& path) {
  const auto whole = {"/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr/bin", "/usr/lib"};
  const auto tops = {"/", "/home", "/opt", "/root", "/usr", "/usr/local", "/var"};
  return std::ranges::count(tops, path) > 0 ||
         std::ranges::any_of(whole, [&](const char* top) { return host::lies_in(path, top); });
}

void add_shared(const ContainerConfig& config, std::vector<host::Mount>& mounts) {
  std::vector<std::string> paths = config.shared;
  std::ranges::sort(paths);
  for (const std::string& path : paths) {
    std::error_code ignored;
    const auto holds = [&](const host::Mount& mount) { return host::lies_in(path, mount.target); };
    if (path.empty() || is_systems(path) || std::ranges::any_of(mounts, holds) ||
        !fs::exists(path, ignored) ||
        (path == config.directory && ::access(path.c_str(), W_OK) != 0)) {
      continue;
    }
    mounts.push_back({path, path});
  }
}

// A volume at /tmp would hide $SGANG_TMPDIR.
void keep_scratch(const ContainerConfig& config, std::vector<host::Mount>& mounts) {
  const auto hides = [&](const host::Mount& mount) {
    return mount.source != mount.target && host::lies_in(config.scratch, mount.target);
  };
  if (std::ranges::any_of(mounts, hides)) mounts.push_back({config.scratch, config.scratch});
}

[[noreturn]] void start_program(const ContainerConfig& config, process::Command command) {
  // As Docker does.
  if (std::error_code ignored; !config.layer.empty())
    fs::create_directories(config.directory, ignored);
  // The engine's paths are absolute.
  const bool anywhere = config.engine && ::access(config.directory.c_str(), X_OK) != 0;
  const std::string directory = anywhere ? "/" : config.directory;
  if (::chdir(directory.c_str()) != 0) {
    throw InputError("cannot enter {}{}: {}", config.directory,
                     config.image.empty() ? "" : " in the image", errno_text());
  }
  command.directory = command.environment["PWD"] = directory;
  std::string& program = command.arguments.at(0);
  if (program == "bash" && !process::find_program(program, command.environment)) {
    program = "sh";
  }
  if (config.entry_point && !fs::exists(program)) {
    throw InputError("{} has no entry point; give the job a command", config.image);
  }
  if (config.engine && !config.image.empty()) MountedInstall::add_images_libraries(command);
  const bool mounted = config.runtime.kind != host::Runtime::Kind::host;
  watch_for_launchers(
      command, config.sgang,
      mounted ? fs::path(mounted_python) : process::prefix() / "share/sgang/python");
  process::replace_with(command);
}

// A line for bash calls sgang where it had a launcher.
void call_mounted_sgang(const MountedInstall& install, std::vector<std::string>& arguments) {
  const std::string outside = spec::quote_for_bash(process::sgang_program().native());
  const std::string inside = join(install.sgang(), " ");
  for (std::string& word : arguments) {
    for (const char* verb : {" unwrap ", " intercept "}) {
      for (size_t at = 0; (at = word.find(outside + verb, at)) != word.npos; at += inside.size())
        word.replace(at, outside.size(), inside);
    }
  }
}

}  // namespace

void enter(process::Command command) {
  ContainerConfig config = take_config(command.environment);
  process::Environment ranks = command.environment;
  std::unique_ptr<Container> container;
  if (config.runtime.kind != host::Runtime::Kind::host) {
    for (const auto& [name, value] : config.host_values) {
      value.empty() ? void(command.environment.erase(name))
                    : void(command.environment[name] = value);
    }
    refresh_if_missing(config.image);
    // Already here, or enroot's hook for Slurm would set PMIx's variables its own way.
    if (config.runtime.kind == host::Runtime::Kind::enroot) avoid_peeking(command.environment);
    container = (config.runtime.kind == host::Runtime::Kind::enroot ? open_enroot : open_apptainer)(
        config, command.environment);
    if (const std::string own = config.own_workdir ? container->working_directory() : "";
        !own.empty()) {
      config.directory = own;
    }
  }
  std::vector<host::Mount> mounts = config.mounts;
  if (!config.code.source.empty()) {
    mounts.push_back({config.code.source, fs::path(config.directory) / config.code.target});
  }
  keep_scratch(config, mounts);
  if (!container) {
    put_in_order(mounts, config);
    host::enter_mounts(mounts, fs::path(config.scratch) / "namespace",
                       {"/tmp", config.directory, spec::value_of(ranks, "HOME")});
    start_program(config, std::move(command));
  }

  const MountedInstall install(config);
  config.sgang = install.sgang();
  // The package takes from there what its library needs and the image lacks.
  if (!config.python_package.empty()) ranks["SGANG_HOST_LIBRARIES"] = install.library_path();
  add_shared(config, mounts);
  mounts.insert(mounts.end(), install.mounts().begin(), install.mounts().end());
  put_in_order(mounts, config);
  call_mounted_sgang(install, command.arguments);
  if (config.engine) command.arguments = install.engine();
  if (config.entry_point) {
    const std::vector<std::string> first = container->entry_point();
    command.arguments.insert(command.arguments.begin(), first.begin(), first.end());
  }
  std::vector<std::string> inside = install.sgang();
  inside.emplace_back("entered");
  if (container->enter(mounts, inside, command)) {
    force_variables(config, ranks, command.environment);
    avoid_peeking(command.environment);
    start_program(config, std::move(command));
  }
  process::Environment handed = ranks;
  handed[container_variable] = encode_container(config);
  const Fd handover = process::memory_file(plan::changes_between({}, handed));
  command.descriptors[handover_fd] = handover.get();
  process::replace_with(command);
}

void entered(process::Command command) {
  process::Environment ranks =
      plan::with_changes({}, read_file(fmt::format("/proc/self/fd/{}", handover_fd)));
  ::close(handover_fd);
  const ContainerConfig config = take_config(ranks);
  force_variables(config, ranks, command.environment);
  avoid_peeking(command.environment);
  start_program(config, std::move(command));
}

}  // namespace sgang::rank
