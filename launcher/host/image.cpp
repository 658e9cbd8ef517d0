#include "launcher/host/image.h"

#include <algorithm>

#include "base/error.h"
#include "base/host.h"
#include "base/text.h"
#include "launcher/host/scratch.h"
#include "launcher/host/tool.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/task.h"
#include "launcher/secrets/values.h"

namespace sgang::host {
namespace {

constexpr std::string_view docker = "docker://";
constexpr std::string_view docker_hub = "registry-1.docker.io";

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

// With a digest, the tag says nothing, and neither runtime takes both in every release.
std::string without_needless_tag(std::string uri) {
  const size_t at = uri.find("@sha256:");
  if (at == std::string::npos) return uri;
  const size_t tag = uri.find(':', uri.find_last_of("/#", at));
  return tag < at ? uri.erase(tag, at - tag) : uri;
}

// The host that gives out the registry's tokens, as its answer to a stranger names it.
std::string token_host(const std::string& registry, const process::Environment& environment) {
  if (registry == docker_hub) return "auth.docker.io";
  const std::string curl = require_tool("curl", environment, "enroot's import");
  // Whether enroot may use plain HTTP is in the site's settings for it.
  for (const char* scheme : {"https", "http"}) {
    const process::Captured answer =
        process::capture({{curl, "--silent", "--head", "--location", "--max-time", "30",
                           fmt::format("{}://{}/v2/", scheme, registry)},
                          environment});
    if (!answer.exit.ok()) continue;
    const std::string headers = lower(answer.out);
    const size_t realm = headers.find("realm=\"http");
    if (realm == std::string::npos) return "";
    const size_t start = headers.find("//", realm) + 2;
    return headers.substr(start, headers.find_first_of(":/\" \r\n", start) - start);
  }
  return "";
}

// enroot takes a login only from a file, which may name a variable. It looks there for the
// registry, and its curl for the host that it asks for a token.
void write_credentials(const fs::path& directory, const std::string& registry,
                       const std::string& username, const process::Environment& environment) {
  std::string lines;
  for (const std::string& host :
       {split(registry, ':').front(), token_host(registry, environment)}) {
    if (host.empty()) continue;
    lines += fmt::format("machine {} login {} password $SGANG_REGISTRY_PASSWORD\n", host, username);
  }
  make_private_directory(directory);
  replace_file(directory / ".credentials", lines, Durability::cached);
}

// enroot writes REGISTRY#IMAGE, and before release 4 takes what is before an "@" for a user.
process::Command enroot_import(std::string uri, const fs::path& output, const fs::path& settings,
                               const std::string& username, process::Environment environment) {
  if (uri.starts_with(docker)) {
    std::string registry = registry_of(uri);
    std::string name = uri.substr(docker.size() + (registry.empty() ? 0 : registry.size() + 1));
    if (const size_t at = name.find("@sha256:"); at != std::string::npos) name[at] = ':';
    if (registry == "docker.io" || registry == "index.docker.io") registry.clear();
    if (!username.empty()) {
      if (registry.empty()) registry = docker_hub;
      environment["ENROOT_CONFIG_PATH"] = settings;
      write_credentials(settings, registry, username, environment);
    }
    uri = fmt::format("{}{}{}{}", docker, registry, registry.empty() ? "" : "#", name);
  }
  return {{"import", "--output", output, uri}, std::move(environment)};
}

}  // namespace

Runtime choose_runtime(const spec::Image& image, const process::Environment& environment) {
  if (image.empty() || image.runtime == "host") return {};
  const std::vector<std::string> names = candidates(image);
  for (const std::string& name : names) {
    if (const auto found = process::find_program(name, environment)) {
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
  make_private_directory(path.parent_path());
  make_directories(draft.parent_path());

  const std::string username = spec::secret_text(image.login.username, environment);
  const std::string password = spec::secret_text(image.login.password, environment);
  const std::string pinned = without_needless_tag(image.uri);
  std::string uri = pinned;
  if (uri.starts_with(docker)) std::ranges::replace(uri, '#', '/');
  process::Command command{{"pull", draft, uri}, environment};
  if (runtime.kind == Runtime::Kind::enroot) {
    // On the node, since a user name may be a token.
    const fs::path settings = fs::path(environment.at("SGANG_TMPDIR")).parent_path() / "registry";
    command = enroot_import(pinned, draft, settings, username, environment);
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
