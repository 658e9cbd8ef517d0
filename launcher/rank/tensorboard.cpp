#include "launcher/rank/tensorboard.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "launcher/host/scratch.h"
#include "launcher/host/tool.h"
#include "launcher/job/secrets.h"
#include "launcher/rank/container/config.h"

namespace sgang::rank {
namespace {

// The one that the command `tensorboard` would run in, or else whichever is on PATH.
std::string python_for_tensorboard(const std::string& path) {
  const auto command = process::find_program("tensorboard", path);
  if (!command) return "python3";
  const std::string first_line = split(read_file(*command, 4096), '\n').front();
  const fs::path interpreter = split(first_line, ' ').front().erase(0, 2);
  if (first_line.starts_with("#!/") && interpreter.filename().native().starts_with("python")) {
    return interpreter;
  }
  return process::find_program("python3", fs::canonical(*command).parent_path())
      .value_or("python3");
}

bool has_tensorboard(const std::string& python, const std::string& path) {
  const char* const test = "import importlib.util as u; exit(not u.find_spec('tensorboard'))";
  return process::find_program(python, path) && process::capture({{python, "-c", test}}).exit.ok();
}

// Ranks that start in a snapshot of the job's folder write to the same place in that.
fs::path follow_code(const spec::JobSpec& job, const fs::path& path,
                     const process::Environment& environment) {
  const spec::Role& role = job.roles.front();
  const fs::path given = plan::resolve_path(job, job.workdir_of(role), environment);
  const fs::path start = host::rank_directory(job, role, environment);
  const auto holds = [&](const spec::Volume* volume) {
    return volume->source == spec::Volume::Source::path &&
           host::lies_in(path, host::volume_root(job, *volume, environment));
  };
  if (start == given || host::lies_in(path, environment.at("SGANG_CHECKPOINT_DIR")) ||
      host::lies_in(path, job.snapshot) || std::ranges::any_of(spec::all_volumes(job), holds)) {
    return path;
  }
  const fs::path moved =
      (start / path.lexically_normal().lexically_relative(given.lexically_normal()))
          .lexically_normal();
  return host::lies_in(moved, job.snapshot) ? moved : path;
}

// On the host.
fs::path log_directory(const spec::JobSpec& job, const process::Environment& environment) {
  const std::string& wanted = job.tensorboard.value().logdir;
  fs::path seen = wanted.empty() ? environment.at("SGANG_CHECKPOINT_DIR")
                                 : plan::resolve_path(job, wanted, environment);
  if (wanted.empty() && job.train) seen /= "events";
  // Perhaps only the role that writes them has the volume.
  for (const spec::Role& role : job.roles) {
    fs::path real = host::host_path(job, role, seen, environment);
    if (real.empty()) {
      throw InputError("{} is in a volume that each rank has to itself; choose another logdir",
                       seen.native());
    }
    if (real != seen) return real;
  }
  return follow_code(job, seen, environment);
}

// Returns only if the role runs in no image.
void try_image(const store::Record& record, const spec::JobSpec& job, const spec::Role& role,
               fs::path logdir, process::Command command) {
  const spec::Image& image = job.image_of(role);
  ContainerConfig config{.runtime = host::choose_runtime(image, command.environment),
                         .directory = "/"};
  if (config.runtime.kind == host::Runtime::Kind::host) return;
  log_line(fmt::format("the host has no tensorboard, so python3 in {} is tried", image.uri));
  config.image = host::image_path(job, image, config.runtime, command.environment);
  for (const std::string& word : image.args) {
    config.runtime_args.push_back(spec::expand(word, command.environment));
  }
  // The ranks remove it when they end.
  const host::Scratch scratch(record.path().filename(), ::getpid());
  scratch.leave(false);
  config.scratch = scratch.tmpdir().parent_path();
  config.mounts = {{command.arguments.at(1), "/.sgang/tensorboard_server.py", true}};
  // The program may not have made it yet.
  for (std::error_code ignored; !fs::exists(logdir, ignored);) logdir = logdir.parent_path();
  config.shared = {logdir, record.path()};
  config.forced = {"SLURMD_NODENAME"};
  command.arguments[0] = "python3";
  command.arguments[1] = config.mounts.front().target;
  command.environment[container_variable] = encode_container(config);
  enter(std::move(command));
}

}  // namespace

int run_tensorboard(const store::Record& record) {
  try {
    const spec::JobSpec job = record.submission().job;
    process::Command command;
    if (!job.tensorboard || !command.environment.contains("SGANG_CHECKPOINT_DIR")) {
      log_line("`sgang tensorboard` is started by a job that has `tensorboard: true`");
      return exit_bad_input;
    }
    const std::string path = spec::value_of(command.environment, "PATH");
    const fs::path logdir = log_directory(job, command.environment);
    command.arguments = {python_for_tensorboard(path),
                         process::prefix() / "libexec/sgang/tensorboard_server.py",
                         logdir,
                         record.tensorboard_file(),
                         job.tensorboard->is_public ? "public" : "private",
                         job.ports.text()};
    if (!spec::all_images(job).empty() && !has_tensorboard(command.arguments[0], path)) {
      for (const spec::Role& role : job.roles) try_image(record, job, role, logdir, command);
    }
    process::replace_with(command);
  } catch (const Error& error) {
    record.save(store::Board{.error = error.what()});
    log_line(fmt::format("there will be no TensorBoard: {}", error.what()));
    return exit_failure;
  }
}

}  // namespace sgang::rank
