#include <fcntl.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "launcher/command/shell_words.h"
#include "launcher/host/mount_namespace.h"
#include "launcher/host/tool.h"
#include "launcher/rank/container.h"
#include "launcher/rank/image_variables.h"
#include "launcher/rank/unwrap.h"

namespace sgang::rank {
namespace {

// Brings the Entry and the rank's environment through Apptainer, which would change the one and
// cannot hide the other.
constexpr int handover_fd = 62;

Entry take_entry(process::Environment& environment) {
  const auto text = environment.extract(entry_variable);
  if (!text) throw InputError("`sgang enter` is started by a rank's agent");
  return decode_entry(text.mapped());
}

// Outer ones first, each with its mount point in the volume that holds it.
void put_in_order(std::vector<host::Mount>& mounts, const Entry& entry) {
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
      if (!outer.read_only || host::lies_in(outer.source, entry.scratch))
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

void add_shared(const Entry& entry, std::vector<host::Mount>& mounts) {
  std::vector<std::string> paths = entry.shared;
  std::ranges::sort(paths);
  for (const std::string& path : paths) {
    std::error_code ignored;
    const auto holds = [&](const host::Mount& mount) { return host::lies_in(path, mount.target); };
    if (path.empty() || is_systems(path) || std::ranges::any_of(mounts, holds) ||
        !fs::exists(path, ignored) ||
        (path == entry.directory && ::access(path.c_str(), W_OK) != 0)) {
      continue;
    }
    mounts.push_back({path, path});
  }
}

// A volume at /tmp would hide $SGANG_TMPDIR.
void keep_scratch(const Entry& entry, std::vector<host::Mount>& mounts) {
  const auto hides = [&](const host::Mount& mount) {
    return mount.source != mount.target && host::lies_in(entry.scratch, mount.target);
  };
  if (std::ranges::any_of(mounts, hides)) mounts.push_back({entry.scratch, entry.scratch});
}

[[noreturn]] void start_program(const Entry& entry, process::Command command) {
  // As Docker does.
  if (std::error_code ignored; !entry.layer.empty())
    fs::create_directories(entry.directory, ignored);
  if (::chdir(entry.directory.c_str()) != 0) {
    throw InputError("cannot enter {}{}: {}", entry.directory,
                     entry.image.empty() ? "" : " in the image", errno_text());
  }
  command.directory = command.environment["PWD"] = entry.directory;
  std::string& program = command.arguments.at(0);
  if (program == "bash" &&
      !process::find_program(program, spec::value_of(command.environment, "PATH"))) {
    program = "sh";
  }
  if (entry.entry_point && !fs::exists(program)) {
    throw InputError("{} has no entry point; give the job a command", entry.image);
  }
  if (entry.engine && !entry.image.empty()) Guest::add_images_libraries(command);
  if (entry.unwraps) unwrap(command);
  process::replace_with(command);
}

// A line for bash calls sgang where it had a launcher.
void call_guest(const Guest& guest, std::vector<std::string>& arguments) {
  const std::string outside = spec::quote_for_bash(process::sgang_program().native()) + " unwrap ";
  const std::string inside = join(guest.sgang(), " ") + " unwrap ";
  for (std::string& word : arguments) {
    for (size_t at = 0; (at = word.find(outside, at)) != std::string::npos; at += inside.size()) {
      word.replace(at, outside.size(), inside);
    }
  }
}

}  // namespace

void enter(process::Command command) {
  Entry entry = take_entry(command.environment);
  process::Environment ranks = command.environment;
  std::unique_ptr<Container> container;
  if (entry.runtime.kind != host::Runtime::Kind::host) {
    for (const auto& [name, value] : entry.host_values) {
      value.empty() ? void(command.environment.erase(name))
                    : void(command.environment[name] = value);
    }
    refresh_if_missing(entry.image);
    // Already here, or enroot's hook for Slurm would set PMIx's variables its own way.
    if (entry.runtime.kind == host::Runtime::Kind::enroot) avoid_peeking(command.environment);
    container = (entry.runtime.kind == host::Runtime::Kind::enroot ? open_enroot : open_apptainer)(
        entry, command.environment);
    if (const std::string own = entry.own_workdir ? container->working_directory() : "";
        !own.empty()) {
      entry.directory = own;
    }
  }
  std::vector<host::Mount> mounts = entry.mounts;
  if (!entry.code.source.empty()) {
    mounts.push_back({entry.code.source, fs::path(entry.directory) / entry.code.target});
  }
  keep_scratch(entry, mounts);
  if (!container) {
    put_in_order(mounts, entry);
    host::enter_mounts(mounts, fs::path(entry.scratch) / "namespace",
                       {"/tmp", entry.directory, spec::value_of(ranks, "HOME")});
    start_program(entry, std::move(command));
  }

  const Guest guest(entry);
  // The package takes from there what its library needs and the image lacks.
  if (!entry.python_package.empty()) ranks["SGANG_HOST_LIBRARIES"] = guest.library_path();
  add_shared(entry, mounts);
  mounts.insert(mounts.end(), guest.mounts().begin(), guest.mounts().end());
  put_in_order(mounts, entry);
  call_guest(guest, command.arguments);
  if (entry.engine) command.arguments = guest.engine();
  if (entry.entry_point) {
    const std::vector<std::string> first = container->entry_point();
    command.arguments.insert(command.arguments.begin(), first.begin(), first.end());
  }
  std::vector<std::string> inside = guest.sgang();
  inside.emplace_back("entered");
  if (container->enter(mounts, inside, command)) {
    force_variables(entry, ranks, command.environment);
    avoid_peeking(command.environment);
    start_program(entry, std::move(command));
  }
  process::Environment handed = ranks;
  handed[entry_variable] = encode_entry(entry);
  const Fd handover = process::memory_file(plan::changes_between({}, handed));
  command.descriptors[handover_fd] = handover.get();
  process::replace_with(command);
}

void entered(process::Command command) {
  process::Environment ranks =
      plan::with_changes({}, read_file(fmt::format("/proc/self/fd/{}", handover_fd)));
  ::close(handover_fd);
  const Entry entry = take_entry(ranks);
  force_variables(entry, ranks, command.environment);
  avoid_peeking(command.environment);
  start_program(entry, std::move(command));
}

}  // namespace sgang::rank
