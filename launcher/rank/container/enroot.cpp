// What pyxis does for a task, done for a rank's program: enroot starts a container that only waits,
// and the program joins its namespaces. With srun's --container-image the agent would be inside
// too, where it could neither call Slurm nor give each role its own image.

#include <fcntl.h>
#include <sched.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "launcher/command/shell_words.h"
#include "launcher/host/node_lock.h"
#include "launcher/host/tool.h"
#include "launcher/rank/container/container.h"

namespace sgang::rank {
namespace {

// enroot's hook brings libcuda only with the capability `compute`, which is not its default. It
// reads its own environment first, and then the last of what the image and the site have set.
constexpr const char* ask_for_cuda = R"(
  local name=NVIDIA_DRIVER_CAPABILITIES given
  given=${!name:-$(sed -n "s/^$name=//p" "${ENROOT_ENVIRON:-/dev/null}" | tail -n1 | tr -d "\"'")}
  [[ $given =~ all|compute ]] || given=compute,${given:-utility}
  export "$name=$given"
  echo "$name=$given"
)";

std::string fstab_field(const std::string& path) {
  std::string field;
  for (const char c : path) {
    const bool special = c == ' ' || c == '\t' || c == '\n' || c == '\\' || c == '$';
    field += special ? fmt::format("\\{:03o}", int{c}) : std::string(1, c);
  }
  return field;
}

class Enroot final : public Container {
 public:
  // Unpacked once for the node's ranks, and removed with the job's other files there.
  Enroot(const ContainerConfig& config, process::Environment environment)
      : config_(config),
        environment_(std::move(environment)),
        name_(host::digest(config.image)),
        data_(fs::path(config.scratch) / "enroot") {
    environment_["ENROOT_DATA_PATH"] = data_;
    // enroot's hook would take it from a login that is itself in a container.
    if (std::ranges::count(config.forced, "NVIDIA_VISIBLE_DEVICES") == 0)
      environment_.erase("NVIDIA_VISIBLE_DEVICES");
    make_directories(data_);
    const Fd lock = lock_image();
    const fs::path ready = data_ / (name_ + ".ready");
    if (fs::exists(ready)) return;
    host::run_tool({{config.runtime.program, "create", "--force", "--name", name_, config.image},
                    environment_},
                   "unpack " + config.image);
    open_file(ready, O_WRONLY | O_CREAT);
  }

  std::string working_directory() const override {
    for (const std::string& line : split(start_script(), '\n')) {
      if (line.starts_with("cd \"")) return split(line, '"').at(1);
    }
    return "";
  }

  // It is not run as it is, since it would leave the job's workdir.
  std::vector<std::string> entry_point() const override {
    std::vector<std::string> lines = split(start_script(), '\n');
    std::erase_if(lines, [](const std::string& line) { return line.starts_with("cd \""); });
    if (trim(join(lines, "")).empty()) throw InputError("{} has no entry point", config_.image);
    return {"/bin/sh", "-c", join(lines, "\n"), "rc"};
  }

  bool enter(const std::vector<host::Mount>& mounts, const std::vector<std::string>& /*inside*/,
             process::Command& command) const override {
    const fs::path settings = data_ / fmt::format("{}.conf", ::getpid());
    replace_file(settings, configuration(mounts), Durability::cached);
    process::Pipe hold;
    process::Pipe ready;
    process::Command start{{config_.runtime.program, "start", "--rw", "--conf", settings},
                           environment_};
    start.arguments.insert(start.arguments.end(), config_.runtime_args.begin(),
                           config_.runtime_args.end());
    start.arguments.insert(start.arguments.end(),
                           {name_, "sh", "-c", "echo; echo sgang-ready $$; read -r line"});
    start.descriptors = {{STDIN_FILENO, hold.read.get()}, {STDOUT_FILENO, ready.write.get()}};
    // enroot runs its hooks for one rank at a time, and gives up after waiting 30 s for its turn.
    Fd lock = lock_image();
    const pid_t holder = process::spawn(start);
    ready.write.reset();
    const fs::path theirs = fs::path("/proc") / await_holder(ready.read, holder);
    lock.reset();

    const process::Environment image = plan::with_changes({}, read_file(theirs / "environ"));
    const Fd users = open_file(theirs / "ns/user", O_RDONLY);
    const Fd files = open_file(theirs / "ns/mnt", O_RDONLY);
    const bool same_users =
        fs::read_symlink(theirs / "ns/user") == fs::read_symlink("/proc/self/ns/user");
    if ((!same_users && ::setns(users.get(), CLONE_NEWUSER) != 0) ||
        ::setns(files.get(), CLONE_NEWNS) != 0) {
      throw_errno("cannot join enroot's container");
    }
    hold.write.reset();
    process::wait_for(holder);
    command.environment.erase("LD_LIBRARY_PATH");
    command.environment["PATH"] = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    for (const auto& [name, value] : image) command.environment[name] = value;
    return true;
  }

 private:
  Fd lock_image() const { return host::lock_on_node(data_ / (name_ + ".lock")); }

  std::string start_script() const {
    const fs::path path = data_ / name_ / "etc/rc";
    return fs::exists(path) ? read_file(path) : "";
  }

  std::string configuration(const std::vector<host::Mount>& mounts) const {
    std::string table;
    for (const auto& [source, target, read_only] : mounts) {
      table += fmt::format("{} {} none x-create=auto,rbind{}\n", fstab_field(source),
                           fstab_field(target), read_only ? ",ro" : "");
    }
    // For enroot's hook, which brings the driver in.
    const bool nvidia = config_.gpus && fs::exists("/dev/nvidiactl");
    return fmt::format(
        "mounts() {{ printf %s {}; }}\n"
        "environ() {{ echo NVIDIA_VISIBLE_DEVICES={}; {} }}\n"
        "rc() {{ exec \"$@\"; }}\n",
        spec::quote_for_bash(table), nvidia ? "all" : "void", config_.gpus ? ask_for_cuda : "");
  }

  // Its process id, past whatever the image's profile prints.
  std::string await_holder(const Fd& output, pid_t holder) const {
    constexpr std::string_view mark = "sgang-ready ";
    std::string line;
    for (char c = 0; read_fully(output.get(), &c, 1, "enroot's output") == 1;) {
      if (c == '\n' && line.starts_with(mark)) return line.substr(mark.size());
      c == '\n' ? line.clear() : line.push_back(c);
    }
    throw Error("cannot start {}: enroot {}", config_.image, process::wait_for(holder).text());
  }

  const ContainerConfig& config_;
  process::Environment environment_;
  std::string name_;
  fs::path data_;
};

}  // namespace

std::unique_ptr<Container> open_enroot(const ContainerConfig& config,
                                       const process::Environment& environment) {
  return std::make_unique<Enroot>(config, environment);
}

}  // namespace sgang::rank
