#include "launcher/import/arena/arena.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/import/kubernetes/workload.h"
#include "launcher/job/expand.h"

namespace sgang::import {
namespace {

// The value is not shown, since it may be a password.
std::pair<std::string, std::string> read_pair(const Field& flag) {
  const std::string text = flag.text();
  const size_t equals = text.find('=');
  if (equals == 0 || equals == std::string::npos) place_of(flag).refuse("it must be NAME=VALUE");
  return {text.substr(0, equals), text.substr(equals + 1)};
}

// Arena's templates fold a command's lines into one, and its manual relies on that for a launcher's
// options. Other line breaks are left to mean what they do to a shell.
std::string folded_command(const std::string& command) {
  std::string line = command;
  std::ranges::replace(line, '\n', ' ');
  const std::vector<spec::ScriptLauncher> found = spec::find_launchers(command);
  const bool cut_short = std::ranges::any_of(found, [](const spec::ScriptLauncher& one) {
    return one.launcher.target.empty() && one.launcher.unsupported.empty();
  });
  const Words lines = split(command, '\n');
  const bool dangling =
      command.find("\\\n") == std::string::npos && command.find("<<") == std::string::npos &&
      std::ranges::any_of(lines, [](auto& one) { return trim(one).starts_with('-'); });
  return cut_short || dangling ? line : command;
}

class LineTranslator {
 public:
  LineTranslator(ArenaLine& line, fs::path directory, Warnings& warnings)
      : line_(line),
        directory_(std::move(directory)),
        warnings_(warnings),
        where_{std::make_shared<const std::string>(line.kind())},
        job_(map_at(where_)) {}

  Node translate() {
    const auto name = line_.take("name");
    if (!name) where_.refuse("it needs --name");
    put(job_, "name", name->node());
    read_common();
    const std::string& kind = line_.kind();
    if (kind == "tfjob") {
      tensorflow();
    } else if (kind == "pytorchjob" || kind == "standalonejob") {
      pytorch();
    } else {
      launched();
    }
    if (restarts_ > 0) put(job_, "restart.max", where_, restarts_);
    add_synced_code(job_, line_, std::move(sync_), warnings_);
    tensorboard();
    if (const auto timeout = line_.take("running-timeout");
        timeout && !is_one_of("0 0s", timeout->text())) {
      put(job_, "deadline", place_of(*timeout), spec::format_duration(timeout->duration()));
    }
    line_.finish(warnings_);
    return std::move(job_);
  }

 private:
  void read_common() {
    common_.role = "worker";
    common_.where = where_;
    common_.count = line_.count("workers", line_.kind() == "tfjob" ? 0 : 1, most_pods, 1);
    common_.resources.gpus.count = line_.count("gpus", 0, 64, 0);
    for (const Field& device : line_.take_all("device")) {
      const auto [name, amount] = read_pair(device);
      Node value = scalar(place_of(device), amount);
      value.key_location = value.location;
      common_.resources.read(name, Field(value, name), warnings_);
    }
    if (const auto image = line_.take("image")) put(common_.keys, "image.uri", image->node());
    if (const auto path = line_.take("working-dir")) {
      put(common_.keys, "workdir", literal(place_of(*path), path->text()));
    }
    if (const auto shell = line_.take("shell")) shell->choice({"sh", "bash"});
    const Node& command = line_.command();
    if (command.text.empty()) where_.refuse("it needs a command, in quotes after the flags");
    put(common_.keys, "command", command.location, folded_command(command.text));
    restarts_ = line_.count("retry", 0, 1'000'000, 0);
    put(common_.keys, "restart", where_, restarts_ > 0 ? "on-failure" : "never");
    variables();
    volumes();
  }

  void variables() {
    std::vector<Variable> own;
    for (const Field& flag : line_.take_all("env")) {
      const auto [name, value] = read_pair(flag);
      if (name.starts_with("GIT_SYNC_") || name.starts_with("GITSYNC_") ||
          name == "RSYNC_PASSWORD") {
        sync_[name] = scalar(place_of(flag), value);
      } else {
        own.push_back({name, literal(place_of(flag), value)});
      }
    }
    common_.set_variables(std::move(own));
    common_.set_variable("workers", scalar(where_, std::to_string(common_.count)));
    common_.set_variable("gpus", scalar(where_, std::to_string(common_.resources.gpus.count)));
  }

  // SOURCE:/MOUNT, or a path that is its own mount.
  std::pair<std::string, Node> mount(const Field& flag, bool is_path, const char* wanted) {
    const Words parts = split(flag.text(), ':');
    if (parts.size() > 2 || parts[0].empty() || (parts.size() == 1 && !is_path)) {
      flag.expected(wanted);
    }
    std::string source = parts[0];
    if (is_path && (source + "/").starts_with("~/"))
      source.replace(0, 1, get_env("HOME").value_or("~"));
    if (is_path && source.starts_with('~')) place_of(flag).refuse("write this home's whole path");
    if (is_path) source = (directory_ / source).lexically_normal();
    Node volume = map_at(place_of(flag));
    put(volume, "mount", literal(place_of(flag), parts.size() == 2 ? parts[1] : source));
    mounts_.push_back(volume.find("mount")->text);
    return {source, volume};
  }

  void volumes() {
    for (const Field& flag : line_.take_all("data")) {
      auto [name, volume] = mount(flag, false, "NAME:/MOUNT");
      if (name.find('/') != std::string::npos || name.starts_with('.') || name.starts_with('~')) {
        place_of(flag).refuse("it takes a volume's name; for a directory, use --data-dir={}",
                              flag.text());
      }
      put(volume, "name", place_of(flag), name);
      append(common_.keys, "volumes", std::move(volume));
    }
    for (const Field& flag : line_.take_all("data-dir")) {
      auto [path, volume] = mount(flag, true, "/PATH or /PATH:/MOUNT");
      put(volume, "path", literal(place_of(flag), path));
      append(common_.keys, "volumes", std::move(volume));
    }
    for (const Field& flag : line_.take_all("config-file")) {
      auto [path, volume] = mount(flag, true, "FILE:/MOUNT");
      Node files = map_at(place_of(flag));
      put(files, "file", file_content(scalar(place_of(flag), read_config_file(flag, path))));
      put(volume, "files", std::move(files));
      put(volume, "sub_path", place_of(flag), "file");
      put(volume, "read_only", place_of(flag), true);
      append(common_.keys, "volumes", std::move(volume));
    }
  }

  static std::string read_config_file(const Field& flag, const fs::path& path) {
    constexpr size_t most = size_t{64} << 10;
    std::string text;
    try {
      text = read_file(path, most + 1);
    } catch (const Error& error) {
      place_of(flag).refuse("{}", error.what());
    }
    if (text.size() > most) {
      place_of(flag).refuse("{} is larger than the limit of {} KiB; mount it with --data-dir",
                            path.native(), most >> 10);
    }
    return text;
  }

  // --PREFIXcpu and --PREFIXmemory.
  void size(Pods& pods, const std::string& prefix) {
    for (const std::string what : {"cpu", "memory"}) {
      const auto request = line_.take(prefix + what);
      const auto limit = prefix.empty() ? std::nullopt : line_.take(prefix + what + "-limit");
      if (request) pods.resources.read(what, *request, warnings_);
      const Resources asked = pods.resources;
      if (limit) pods.resources.read(what, *limit, warnings_);
      if (request && pods.resources != asked) {
        warnings_.add(place_of(*request), "it is ignored: Slurm is asked for the limit");
      }
      if ((request || limit) && pods.count == 0) {
        warnings_.add(place_of(request ? *request : *limit),
                      "it is ignored: there is no " + pods.role);
      }
    }
  }

  void tensorflow() {
    std::vector<Pods> roles;
    for (const std::string role : {"chief", "worker", "ps", "evaluator"}) {
      Pods& pods = roles.emplace_back(common_);
      pods.role = role;
      if (role == "ps") {
        pods.count = line_.count("ps", 0, most_pods, 0);
        pods.resources.gpus = {line_.count("ps-gpus", 0, 64, 0)};
      } else if (role != "worker") {
        pods.count = static_cast<int>(line_.is_on(role));
      }
      size(pods, role + "-");
      if (const auto image = line_.take(role + "-image"))
        put(pods.keys, "image.uri", image->node());
    }
    if (roles[0].count + roles[1].count == 0) where_.refuse("it needs --workers or --chief");
    const auto policy = line_.take("success-policy");
    const bool all = policy && policy->choice({"chiefworker", "allworkers"}) == "allworkers";
    if (all && roles[0].count > 0) {
      warnings_.add(place_of(*policy), "it is ignored: as for the operator, the chief decides");
    }
    add_tensorflow(job_, std::move(roles), all && !line_.is_on("chief"));
  }

  // The master is one of --workers.
  void pytorch() {
    size(common_, "");
    if (line_.kind() == "standalonejob") return add_plain(job_, common_);
    Pods master = common_;
    master.role = "master";
    master.count = 1;
    --common_.count;
    const auto processes = line_.take("nproc-per-node");
    add_pytorch(job_, {master, common_}, processes ? processes->node() : Node());
  }

  void launched() {
    size(common_, "");
    const std::string& kind = line_.kind();
    if (kind == "etjob") elastic_range();
    if (kind == "deepspeedjob") common_.default_variable("NCCL_ASYNC_ERROR_HANDLING", "1");
    if (kind == "etjob" || kind == "deepspeedjob") restart_policies();
    const auto framework = kind == "mpijob"         ? spec::Framework::mpi
                           : kind == "deepspeedjob" ? spec::Framework::deepspeed
                                                    : spec::Framework::horovod;
    add_launched(job_, common_, std::max(common_.resources.gpus.count, 1), framework, warnings_);
  }

  void elastic_range() {
    const int least = line_.count("min-workers", 1, common_.count, 1);
    const int most =
        line_.count("max-workers", common_.count, most_pods, std::max(common_.count, 1000));
    common_.set_variable("minWorkers", scalar(where_, std::to_string(least)));
    common_.set_variable("maxWorkers", scalar(where_, std::to_string(most)));
    if (least == most) return;
    warnings_.add(where_, fmt::format("--min-workers and --max-workers only set variables: the job "
                                      "keeps its {}",
                                      counted(common_.count, "worker")));
  }

  void restart_policies() {
    const auto limit = line_.take("job-backoff-limit");
    std::optional<Field> policy = line_.take("job-restart-policy");
    if (policy && policy->choice({"never", "onfailure"}) == "never") policy.reset();
    if (const auto own =
            line_.kind() == "etjob" ? line_.take("worker-restart-policy") : std::nullopt;
        own && own->choice({"never", "onfailure", "always", "exitcode"}) != "never" && !policy) {
      policy = own;
    }
    if (!policy) {
      if (limit) warnings_.add(place_of(*limit), "it is ignored: it goes with a restart policy");
      return;
    }
    const bool by_code = lower(policy->text()) == "exitcode";
    restarts_ = limit ? limit->count(0, 1'000'000) : 6;
    put(common_.keys, "restart", where_,
        restarts_ == 0 ? "never"
        : by_code      ? "exit-code"
                       : "on-failure");
  }

  void tensorboard() {
    const auto given = line_.take("logdir");
    if (!line_.is_on("tensorboard")) {
      if (given) warnings_.add(place_of(*given), "it is ignored: it goes with --tensorboard");
      return;
    }
    const Node logdir =
        given ? literal(place_of(*given), given->text()) : scalar(where_, "/training_logs");
    put(job_, "tensorboard.logdir", logdir);
    // Arena gives a directory outside every volume one of its own, for the program to write to.
    const auto holds = [&](const std::string& mount) {
      return (logdir.text + "/").starts_with(mount.ends_with('/') ? mount : mount + "/");
    };
    if (logdir.text == "/training_logs" && std::ranges::none_of(mounts_, holds) &&
        line_.command().text.find(logdir.text) != std::string::npos) {
      append(job_, "volumes", scalar(where_, "${SGANG_CHECKPOINT_DIR}:" + logdir.text));
    }
  }

  ArenaLine& line_;
  fs::path directory_;
  Warnings& warnings_;
  Location where_;
  Node job_;
  Pods common_;
  int restarts_ = 0;
  Words mounts_;
  SyncVariables sync_;
};

}  // namespace

Node translate_arena(ArenaLine& line, const fs::path& directory, Warnings& warnings) {
  return LineTranslator(line, directory, warnings).translate();
}

}  // namespace sgang::import
