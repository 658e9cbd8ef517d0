#include "launcher/sandbox/namespaces.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/magic.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/statfs.h>
#include <sys/syscall.h>

#include <array>

#include "base/error.h"
#include "base/text.h"
#include "launcher/process/process.h"
#include "launcher/process/user_namespaces.h"

namespace sgang::sandbox {
namespace {

constexpr unsigned nobody = 65534;

[[noreturn]] void refuse_without_namespaces(const char* action) {
  const std::string cause = errno_text();
  throw Error(
      "the sandbox needs user namespaces, and this system has them turned off or restricted "
      "(cannot {}: {}):\n{}",
      action, cause, process::advice_on_user_namespaces());
}

void write_proc(const char* path, const std::string& text) {
  const Fd file(::open(path, O_WRONLY | O_CLOEXEC));
  if (!file || !write_fully(file.get(), text)) refuse_without_namespaces("map the user");
}

void mount_new(const char* type, const fs::path& target) {
  if (::mount(type, target.c_str(), type, MS_NOSUID | MS_NODEV, nullptr) != 0) {
    refuse_without_namespaces(fmt::format("mount {}", target.native()).c_str());
  }
}

// slurmd moves processes between the cgroups that it can see, and removes them.
void hide_cgroups() {
  for (const std::string& line : split(read_file("/proc/self/mounts"), '\n')) {
    const std::vector<std::string> fields = split(line, ' ');
    if (fields.size() < 3 || !fields[2].starts_with("cgroup")) continue;
    struct statfs seen{};
    if (::statfs(fields[1].c_str(), &seen) == 0 &&
        (seen.f_type == CGROUP_SUPER_MAGIC || seen.f_type == CGROUP2_SUPER_MAGIC)) {
      mount_new("tmpfs", fields[1]);
    }
  }
}

// A program loses our capabilities when it is executed, unless they are made ambient for it.
void lend_network_capability(bool lend) {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> sets{};
  ::syscall(SYS_capget, &header, sets.data());
  sets[0].inheritable = lend ? 1U << CAP_NET_ADMIN : 0;
  ::syscall(SYS_capset, &header, sets.data());
  if (lend) ::prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_NET_ADMIN, 0, 0);
}

bool lies_in(const fs::path& path, const fs::path& directory) {
  return (path.native() + "/").starts_with(directory.native() + "/");
}

}  // namespace

void enter_user_namespace() {
  const unsigned user = ::geteuid();
  const unsigned group = ::getegid();
  if (::unshare(CLONE_NEWUSER | CLONE_NEWPID) != 0) refuse_without_namespaces("create one");
  write_proc("/proc/self/setgroups", "deny");
  write_proc("/proc/self/uid_map", fmt::format("{} {} 1", user == 0 ? nobody : user, user));
  write_proc("/proc/self/gid_map", fmt::format("{} {} 1", group == 0 ? nobody : group, group));
}

void become_host(const std::string& name) {
  if (::unshare(CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWIPC) != 0 ||
      ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
      ::sethostname(name.data(), name.size()) != 0) {
    refuse_without_namespaces("create the namespaces of a host");
  }
  mount_new("sysfs", "/sys");
  hide_cgroups();
}

void mount_proc() { mount_new("proc", "/proc"); }

void cover(const fs::path& directory, const std::vector<fs::path>& kept) {
  std::vector<std::pair<fs::path, Fd>> inside;
  for (const fs::path& path : kept) {
    if (path == directory) return;
    if (lies_in(path, directory)) inside.emplace_back(path, open_file(path, O_PATH));
  }
  mount_new("tmpfs", directory);
  for (const auto& [path, handle] : inside) {
    make_directories(path);
    bind(fmt::format("/proc/self/fd/{}", handle.get()), path);
  }
}

void bind(const fs::path& source, const fs::path& target) {
  if (::mount(source.c_str(), target.c_str(), nullptr, MS_BIND | MS_REC, nullptr) != 0) {
    throw_errno("cannot mount on {}", target.native());
  }
}

void run_ip(const std::string& lines, const std::string& program) {
  static const Fd first_network = open_file("/proc/self/ns/net", O_RDONLY);
  const Fd input = process::memory_file(lines + "\n");
  const process::Command command{.arguments = {require_program(program, "iproute2"), "-batch", "-"},
                                 .descriptors = {{0, input.get()}, {3, first_network.get()}}};
  lend_network_capability(true);
  const process::Captured result = process::capture(command);
  lend_network_capability(false);
  if (!result.exit.ok()) throw Error("cannot set up the sandbox's network: {}", trim(result.err));
}

std::string require_program(const std::string& name, const std::string& package) {
  const std::string path =
      get_env("PATH").value_or("/usr/bin") + ":/usr/local/sbin:/usr/sbin:/sbin";
  if (const auto found = process::find_program(name, path)) return *found;
  throw Error("the sandbox needs {}, from Debian's package {}; `./dev build` installs it", name,
              package);
}

}  // namespace sgang::sandbox
