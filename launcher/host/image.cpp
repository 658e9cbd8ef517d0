#include "launcher/host/image.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "launcher/host/scratch.h"
#include "launcher/host/tool.h"
#include "launcher/plan/task.h"
#include "launcher/spec/secrets.h"

namespace sgang::host {
namespace {

constexpr std::string_view docker = "docker://";

fs::path fetched_images(const spec::JobSpec& job) { return fs::path(job.stage) / "images"; }

std::vector<std::string> candidates(const spec::Image& image) {
  // pyxis is the plugin that has enroot start a step's tasks. Here it starts the rank's program.
  if (image.runtime == "pyxis") return {"enroot"};
  if (!image.runtime.empty() && image.runtime != "auto") return {image.runtime};
  if (image.uri.ends_with(".sqsh")) return {"enroot", "apptainer", "singularity"};
  if (image.uri.starts_with(docker)) return {"apptainer", "singularity", "enroot"};
  return {"apptainer", "singularity"};
}

// As Docker tells a registry from the first part of a name. Empty for Docker Hub.
std::string registry_of(const std::string& uri) {
  if (const size_t mark = uri.find('#'); mark != std::string::npos) {
    return uri.substr(docker.size(), mark - docker.size());
  }
  const std::vector<std::string> parts = split(uri.substr(docker.size()), '/');
  const bool named = parts[0].find_first_of(".:") != std::string::npos || parts[0] == "localhost";
  return parts.size() > 1 && named ? parts[0] : "";
}

// enroot writes REGISTRY#IMAGE, and takes a login only from a file, which may name a variable.
process::Command enroot_import(const spec::Image& image, const fs::path& output,
                               const std::string& username, process::Environment environment) {
  std::string uri = image.uri;
  std::string registry = uri.starts_with(docker) ? registry_of(uri) : "";
  if (!registry.empty()) uri[docker.size() + registry.size()] = '#';
  if (registry == "docker.io") uri.erase(docker.size(), std::exchange(registry, "").size() + 1);
  if (!username.empty()) {
    if (registry.empty()) uri.insert(docker.size(), (registry = "registry-1.docker.io") + "#");
    const fs::path settings = fs::path(environment.at("SGANG_TMPDIR")).parent_path();
    environment["ENROOT_CONFIG_PATH"] = settings;
    replace_file(settings / ".credentials",
                 fmt::format("machine {} login {} password $SGANG_REGISTRY_PASSWORD\n",
                             split(registry, ':').front(), username),
                 Durability::cached);
  }
  return {{"import", "--output", output, uri}, std::move(environment)};
}

}  // namespace

Runtime choose_runtime(const spec::Image& image, const process::Environment& environment) {
  if (image.empty() || image.runtime == "host") return {};
  const std::vector<std::string> names = candidates(image);
  for (const std::string& name : names) {
    if (const auto found = process::find_program(name, spec::value_of(environment, "PATH"))) {
      return {name == "enroot" ? Runtime::Kind::enroot : Runtime::Kind::apptainer,
              fs::absolute(*found)};
    }
  }
  if (image.fallback == "host") return {};
  throw InputError(
      "the image {} needs a container runtime, and {} has no {}{} on PATH; load one by `modules`, "
      "or run without the image by `image: {{fallback: host}}` in the job or the site file",
      image.uri, node_name(), join(names, " or "), names.back() == "enroot" ? " (pyxis)" : "");
}

bool may_use_enroot(const spec::Image& image) {
  return std::ranges::count(candidates(image), "enroot") > 0;
}

fs::path image_path(const spec::JobSpec& job, const spec::Image& image, const Runtime& runtime,
                    const process::Environment& environment) {
  if (image.is_path()) return plan::resolve_path(job, image.uri, environment);
  return fetched_images(job) /
         (digest(image.uri) + (runtime.kind == Runtime::Kind::enroot ? ".sqsh" : ".sif"));
}

void fetch_image(const spec::JobSpec& job, const spec::Image& image, const Runtime& runtime,
                 const process::Environment& environment) {
  const fs::path path = image_path(job, image, runtime, environment);
  if (fs::exists(path)) return;
  if (image.is_path()) throw InputError("{} has no image {}", node_name(), path.native());
  log_line("fetching " + image.uri);
  const fs::path draft = path.parent_path() / "draft" / path.filename();
  fs::remove_all(draft.parent_path());
  make_directories(draft.parent_path());

  const std::string username = spec::secret_text(image.login.username, environment);
  const std::string password = spec::secret_text(image.login.password, environment);
  std::string uri = image.uri;
  if (uri.starts_with(docker)) std::ranges::replace(uri, '#', '/');
  process::Command command{{"pull", draft, uri}, environment};
  if (runtime.kind == Runtime::Kind::enroot) {
    command = enroot_import(image, draft, username, environment);
    command.environment["SGANG_REGISTRY_PASSWORD"] = password;
  } else if (!password.empty()) {
    for (const std::string prefix : {"APPTAINER", "SINGULARITY"}) {
      command.environment[prefix + "_DOCKER_USERNAME"] = username;
      command.environment[prefix + "_DOCKER_PASSWORD"] = password;
    }
  }
  command.arguments.insert(command.arguments.begin(), runtime.program);
  command.environment.erase(spec::secrets_variable);
  run_tool(command, "fetch " + image.uri, {password, username.size() > 3 ? username : ""});
  fs::rename(draft, path);
  fs::remove_all(draft.parent_path());
}

void remove_fetched_images(const spec::JobSpec& job) {
  std::error_code ignored;
  if (!job.stage.empty()) fs::remove_all(fetched_images(job), ignored);
}

}  // namespace sgang::host
