#include "launcher/host/rclone.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "launcher/host/tool.h"
#include "launcher/job/secrets.h"
#include "launcher/secrets/values.h"

namespace sgang::host {
namespace {

constexpr int directory_not_found = 3;  // rclone's exit status

// A manifest's keys are not kept, and their variables have names that sgang made up.
void require_keys(const spec::Bucket& bucket, const process::Environment& environment) {
  std::vector<std::string> missing;
  for (const auto& [secret, meaning] : {std::pair(&bucket.access_key, "access key ID"),
                                        std::pair(&bucket.secret_key, "secret key")}) {
    if (secret->variable.empty()) continue;
    try {
      spec::secret_bytes(*secret, environment);
    } catch (const InputError&) {
      missing.push_back(fmt::format("its {} as {}", meaning, secret->variable));
    }
  }
  if (missing.empty()) return;
  throw InputError(
      "s3://{} needs its keys, which sgang does not keep; export {} (a manifest has them in the "
      "volume's Secret or options)",
      bucket.path, join(missing, " and "));
}

struct Service {
  std::string provider;
  std::string region;
};

// With the provider Other, rclone names the bucket in the path, which these services refuse.
Service service_at(const std::string& endpoint) {
  if (endpoint.empty()) return {"AWS", ""};
  const size_t scheme = endpoint.find("://");
  const size_t start = scheme == std::string::npos ? 0 : scheme + 3;
  const std::string host =
      lower(endpoint.substr(start, endpoint.find_first_of(":/", start) - start));
  for (const auto& [domain, provider] : {std::pair(".amazonaws.com", "AWS"),
                                         {".amazonaws.com.cn", "AWS"},
                                         {".aliyuncs.com", "Alibaba"},
                                         {".myqcloud.com", "TencentCOS"},
                                         {".tencentcos.cn", "TencentCOS"},
                                         {".myhuaweicloud.com", "HuaweiOBS"},
                                         {".myhuaweicloud.eu", "HuaweiOBS"}}) {
    if (!host.ends_with(domain)) continue;
    // As in s3.eu-west-1.amazonaws.com.
    const std::vector<std::string> labels =
        split(host.substr(0, host.size() - std::string_view(domain).size()), '.');
    const bool regional = labels.size() > 1 && labels.back().find('-') != std::string::npos;
    return {provider, regional ? labels.back() : ""};
  }
  return {"Other", ""};
}

// The remote is defined by variables alone, so no file and no argument holds a key.
process::Environment rclone_variables(const spec::Bucket& bucket,
                                      const process::Environment& environment) {
  process::Environment variables = environment;
  variables.erase(spec::secrets_variable);
  variables.erase("RCLONE_LINKS");
  variables["TZ"] = "UTC";
  const auto given = [&](const char* name) { return spec::value_of(variables, name); };
  const auto set = [&](const std::string& name, const std::string& value) {
    if (!value.empty()) variables["RCLONE_" + name] = value;
  };
  const auto otherwise = [&](const std::string& name, const std::string& value) {
    if (!value.empty()) variables.try_emplace("RCLONE_" + name, value);
  };
  set("S3_ACCESS_KEY_ID", spec::secret_text(bucket.access_key, environment));
  set("S3_SECRET_ACCESS_KEY", spec::secret_text(bucket.secret_key, environment));
  set("S3_ENDPOINT", bucket.endpoint);
  set("S3_REGION", bucket.region);
  set("S3_PROVIDER", bucket.provider);
  otherwise("S3_ENDPOINT", given("AWS_ENDPOINT_URL_S3"));
  otherwise("S3_ENDPOINT", given("AWS_ENDPOINT_URL"));
  const Service service = service_at(given("RCLONE_S3_ENDPOINT"));
  otherwise("S3_PROVIDER", service.provider);
  // Told of no region, rclone signs for us-east-1 whatever Amazon's own variables say.
  otherwise("S3_REGION", service.region);
  otherwise("S3_REGION", given("AWS_REGION"));
  otherwise("S3_REGION", given("AWS_DEFAULT_REGION"));
  const std::string id = given("RCLONE_S3_ACCESS_KEY_ID");
  const std::string usual_id = given("AWS_ACCESS_KEY_ID");
  if (id.empty()) {
    if (!usual_id.empty() || variables.contains("AWS_PROFILE")) otherwise("S3_ENV_AUTH", "true");
  } else if (usual_id.empty() || usual_id == id) {
    // A token goes with one key, and would spoil another.
    otherwise("S3_SESSION_TOKEN", given("AWS_SESSION_TOKEN"));
  }
  // rclone 1.60 fails to start with this one, and has its own for the same purpose.
  otherwise("CA_CERT", given("AWS_CA_BUNDLE"));
  variables.erase("AWS_CA_BUNDLE");
  otherwise("S3_NO_CHECK_BUCKET", "true");
  otherwise("TRANSFERS", "16");
  otherwise("CONTIMEOUT", "10s");
  return variables;
}

std::string literal_pattern(const std::string& path) {
  std::string pattern = "/";
  for (const char c : path) {
    if (std::string_view("*?[]{}\\").find(c) != std::string::npos) pattern += '\\';
    pattern += c;
  }
  return pattern;
}

// A part may be a link, or lie behind one.
void add_filters(const std::vector<std::string>& parts, std::vector<std::string>& words) {
  for (const std::string& part : parts) {
    words.insert(words.end(), {"--include", literal_pattern(part) + "/**"});
    for (fs::path above = part; !above.empty(); above = above.parent_path()) {
      const std::string pattern = literal_pattern(above);
      words.insert(words.end(),
                   {"--include", pattern, "--include", pattern + std::string(link_suffix)});
    }
  }
}

// For `--files-from-raw=-`. The descriptor must outlive the command, and serves one run of it.
Fd pass_keys(const std::vector<std::string>& keys, process::Command& command) {
  Fd list = process::memory_file(join(keys, "\n") + '\n');
  command.descriptors[STDIN_FILENO] = list.get();
  return list;
}

// rclone says nothing during its low-level retries, so it waits between whole attempts instead.
process::Environment patience_for_writes() {
  return {{"RCLONE_LOW_LEVEL_RETRIES", "5"}, {"RCLONE_RETRIES_SLEEP", "20s"}};
}

}  // namespace

bool Object::is_same_as(const Object& other) const {
  return size == other.size &&
         (md5.empty() || other.md5.empty() ? time == other.time : md5 == other.md5);
}

Remote::Remote(const spec::Bucket& bucket, const process::Environment& environment)
    : path_(":s3:" + bucket.path), url_("s3://" + bucket.path) {
  require_keys(bucket, environment);
  program_ = require_tool("rclone", environment, url_);
  variables_ = rclone_variables(bucket, environment);
  for (const char* name :
       {"RCLONE_S3_SECRET_ACCESS_KEY", "RCLONE_S3_ACCESS_KEY_ID", "RCLONE_S3_SESSION_TOKEN",
        "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}) {
    hidden_.push_back(spec::value_of(variables_, name));
  }
}

process::Command Remote::command(std::vector<std::string> words,
                                 process::Environment defaults) const {
  words.insert(words.begin(), program_);
  process::Command rclone{std::move(words), variables_};
  defaults.try_emplace("RCLONE_LOG_LEVEL", "ERROR");
  rclone.environment.merge(defaults);
  return rclone;
}

Objects Remote::list(const std::vector<std::string>& parts, Time time, const char* retries,
                     const std::string& what) const {
  std::vector<std::string> words{"lsf",          path_,           "--recursive",
                                 "--files-only", "--format=sthp", "--hash=md5"};
  if (time == Time::uploaded) words.emplace_back("--use-server-modtime");
  add_filters(parts, words);
  std::string listing;
  try {
    // A newer rclone gives the cause of its failure as a notice, as it does a missing config file.
    const process::Environment defaults{{"RCLONE_LOW_LEVEL_RETRIES", retries},
                                        {"RCLONE_LOG_LEVEL", "NOTICE"},
                                        {"RCLONE_CONFIG", "/dev/null"}};
    listing = run_tool(command(words, defaults), what, hidden_);
  } catch (const ToolError& error) {
    // The copying that follows says what is missing, if that matters to it.
    if (error.exit.code != directory_not_found) throw;
  }
  Objects objects;
  for (const std::string& line : split(listing, '\n')) {
    if (line.empty()) continue;
    const std::vector<std::string> fields = split(line, ';');
    const auto size = to_number<uint64_t>(fields.front());
    if (fields.size() < 4 || !size) throw Error("cannot {}: rclone listed {}", what, quote(line));
    const std::string key = line.substr(fields[0].size() + fields[1].size() + fields[2].size() + 3);
    objects[key] = {*size, fields[1], from_hex(fields[2]) ? fields[2] : ""};
  }
  return objects;
}

// rclone's own patience lasts minutes, which only a server that has answered deserves.
Objects Remote::list_to_download(const std::vector<std::string>& parts) const {
  return list(parts, Time::uploaded, "3", "copy from " + url_);
}

Objects Remote::list_to_upload(const std::vector<std::string>& parts, Time time) const {
  return list(parts, time, "10", "copy to " + url_);
}

void Remote::download(const std::vector<std::string>& parts, const fs::path& directory) const {
  std::vector<std::string> words{"copy", path_, directory};
  add_filters(parts, words);
  const std::string what = "copy from " + url_;
  try {
    run_tool_aloud(command(words, {{"RCLONE_RETRIES", "1"}, {"RCLONE_LOW_LEVEL_RETRIES", "3"}}),
                   what, hidden_);
  } catch (const Error&) {
    if (std::ranges::none_of(fs::recursive_directory_iterator(directory),
                             [](const auto& entry) { return entry.is_regular_file(); })) {
      throw;
    }
    log_line("trying again for the rest of " + url_);
    run_tool_aloud(command(words, {}), what, hidden_);
  }
}

std::set<std::string> Remote::matching(const fs::path& directory,
                                       const std::vector<std::string>& keys) const {
  if (keys.empty()) return {};
  // Without --download, a size would have to do where the server knows no hash.
  process::Command check = command({"check", directory, path_, "--one-way", "--download",
                                    "--copy-links", "--combined=-", "--files-from-raw=-"},
                                   {});
  const Fd list = pass_keys(keys, check);
  std::set<std::string> same;
  size_t different = 0;
  // Its exit status does not tell a difference from a failure.
  for (const std::string& line : split(process::capture(check).out, '\n')) {
    if (line.starts_with("= ")) same.insert(line.substr(2));
    if (line.starts_with("* ")) ++different;
  }
  if (same.size() + different < keys.size()) {
    throw Error("cannot copy to {}: rclone cannot compare the files that have changed there", url_);
  }
  return same;
}

void Remote::upload(const fs::path& directory, const std::vector<std::string>& keys,
                    const std::string& prefix) const {
  if (keys.empty()) return;
  // rclone would pass over a file with the size and time of the bucket's.
  process::Command copy = command({"copy", directory, path_ + "/" + prefix, "--no-traverse",
                                   "--no-check-dest", "--copy-links", "--files-from-raw=-"},
                                  patience_for_writes());
  const Fd list = pass_keys(keys, copy);
  try {
    run_tool_aloud(copy, "copy to " + url_, hidden_);
  } catch (const ToolError& error) {
    // rclone before 1.61 always sends an ACL. A bucket that has them turned off takes only this.
    if (error.last_output.find("AccessControlListNotSupported") == std::string::npos ||
        !copy.environment.try_emplace("RCLONE_S3_ACL", "bucket-owner-full-control").second) {
      throw;
    }
    log_line(url_ + " takes no ACLs; trying again with its owner's");
    const Fd again = pass_keys(keys, copy);
    run_tool_aloud(copy, "copy to " + url_, hidden_);
  }
}

void Remote::remove(const std::vector<std::string>& keys) const {
  if (keys.empty()) return;
  process::Command deletion =
      command({"delete", path_, "--files-from-raw=-"}, patience_for_writes());
  const Fd list = pass_keys(keys, deletion);
  run_tool_aloud(deletion, "remove what the job has replaced from " + url_, hidden_);
}

}  // namespace sgang::host
