#include "launcher/host/buckets.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "engine/checkpoint/frozen.h"
#include "launcher/host/inventory.h"
#include "launcher/host/scratch.h"
#include "launcher/host/tool.h"
#include "launcher/host/volumes.h"
#include "launcher/spec/secrets.h"

namespace sgang::host {
namespace {

// One for all the volumes on the same bucket, so that they see each other's files.
struct Copy {
  const spec::Bucket* bucket = nullptr;
  fs::path directory;
  bool writable = false;
  std::vector<std::string> sub_paths;  // an empty one for all

  // Written once the copy is whole.
  fs::path inventory() const { return directory.native() + ".json"; }
  std::string url() const { return "s3://" + bucket->path; }
};

std::vector<Copy> copies_of(const spec::JobSpec& job) {
  std::vector<Copy> copies;
  for (const spec::Volume* volume : spec::all_volumes(job)) {
    if (volume->source != spec::Volume::Source::bucket) continue;
    const fs::path directory = staged_copy(job, volume->bucket);
    auto copy = std::ranges::find(copies, directory, &Copy::directory);
    if (copy == copies.end()) copy = copies.insert(copy, Copy{&volume->bucket, directory});
    // The login that may write is the one to use.
    if (!volume->read_only) copy->bucket = &volume->bucket;
    copy->writable |= !volume->read_only;
    copy->sub_paths.push_back(spec::uses_variables(volume->sub_path) ? "" : volume->sub_path);
  }
  return copies;
}

// Such as `latest`, beside a program's checkpoints.
void warn_of_links(const Copy& copy) {
  for (const auto& entry : fs::recursive_directory_iterator(copy.directory)) {
    if (std::error_code ignored; !entry.is_symlink(ignored) || entry.is_regular_file(ignored))
      continue;
    log_line(fmt::format("warning: {} cannot hold the link {}, which leads to {}", copy.url(),
                         quote(entry.path().lexically_relative(copy.directory).native()),
                         quote(fs::read_symlink(entry.path()).native())));
  }
}

std::string literal_pattern(const std::string& path) {
  std::string pattern = "/";
  for (const char c : spec::expand(path, {})) {
    if (std::string_view("*?[]{}\\").find(c) != std::string::npos) pattern += '\\';
    pattern += c;
  }
  return pattern;
}

// A manifest's keys are not kept, and their variables have names that sgang made up.
void require_keys(const Copy& copy, const process::Environment& environment) {
  std::vector<std::string> missing;
  for (const auto& [secret, meaning] : {std::pair(&copy.bucket->access_key, "access key ID"),
                                        std::pair(&copy.bucket->secret_key, "secret key")}) {
    if (secret->variable.empty()) continue;
    try {
      spec::secret_bytes(*secret, environment);
    } catch (const InputError&) {
      missing.push_back(fmt::format("its {} as {}", meaning, secret->variable));
    }
  }
  if (missing.empty()) return;
  throw InputError(
      "{} needs its keys, which sgang does not keep; export {} (a manifest has them in the "
      "volume's Secret or options)",
      copy.url(), join(missing, " and "));
}

// The remote is defined by variables alone, so no file and no argument holds a key.
void run_rclone(const Copy& copy, std::vector<std::string> words,
                const process::Environment& environment, const std::string& what,
                process::Environment defaults = {}) {
  require_keys(copy, environment);
  const spec::Bucket& bucket = *copy.bucket;
  words.insert(words.begin(), {require_tool("rclone", environment, copy.url()), "copy"});
  process::Command command{std::move(words), environment};
  process::Environment& variables = command.environment;
  variables.erase(spec::secrets_variable);
  const auto set = [&](const std::string& name, const std::string& value) {
    if (!value.empty()) variables["RCLONE_S3_" + name] = value;
  };
  const std::string id = spec::secret_text(bucket.access_key, environment);
  const std::string key = spec::secret_text(bucket.secret_key, environment);
  set("ACCESS_KEY_ID", id);
  set("SECRET_ACCESS_KEY", key);
  set("ENDPOINT", bucket.endpoint);
  set("REGION", bucket.region);
  set("PROVIDER", bucket.provider);
  if (const auto usual = environment.find("AWS_ENDPOINT_URL"); usual != environment.end()) {
    variables.try_emplace("RCLONE_S3_ENDPOINT", usual->second);
  }
  const std::string endpoint = spec::value_of(variables, "RCLONE_S3_ENDPOINT");
  const auto mentions = [&](const char* text) { return endpoint.find(text) != std::string::npos; };
  variables.try_emplace("RCLONE_S3_PROVIDER", endpoint.empty() || mentions(".amazonaws.com") ? "AWS"
                                              : mentions(".aliyuncs.com") ? "Alibaba"
                                                                          : "Other");
  if (id.empty() &&
      (variables.contains("AWS_ACCESS_KEY_ID") || variables.contains("AWS_PROFILE"))) {
    variables.try_emplace("RCLONE_S3_ENV_AUTH", "true");
  }
  // rclone 1.60 fails to start with this one, and has its own for the same purpose.
  if (const auto bundle = variables.extract("AWS_CA_BUNDLE"); bundle && !bundle.mapped().empty()) {
    variables.try_emplace("RCLONE_CA_CERT", bundle.mapped());
  }
  variables.try_emplace("RCLONE_S3_NO_CHECK_BUCKET", "true");
  variables.try_emplace("RCLONE_TRANSFERS", "16");
  variables.try_emplace("RCLONE_LOG_LEVEL", "ERROR");
  variables.try_emplace("RCLONE_CONTIMEOUT", "10s");
  variables.merge(defaults);
  run_tool_aloud(command, what, {key, id, spec::value_of(environment, "AWS_SECRET_ACCESS_KEY")});
}

void copy_in(const Copy& copy, const process::Environment& environment) {
  std::vector<std::string> words{":s3:" + copy.bucket->path, copy.directory};
  for (const std::string& inside : copy.sub_paths) {
    if (std::ranges::count(copy.sub_paths, "") > 0) break;
    const std::string pattern = literal_pattern(inside);
    words.insert(words.end(), {"--include", pattern, "--include", pattern + "/**"});
  }
  const std::string what = "copy from " + copy.url();
  try {
    run_rclone(copy, words, environment, what,
               {{"RCLONE_RETRIES", "1"}, {"RCLONE_LOW_LEVEL_RETRIES", "3"}});
  } catch (const Error&) {
    // rclone's own patience lasts minutes, which only a server that has answered deserves.
    if (fs::is_empty(copy.directory)) throw;
    log_line("trying again for the rest of " + copy.url());
    run_rclone(copy, words, environment, what);
  }
}

void copy_out(const Copy& copy, const process::Environment& environment) {
  // Only the job's own changes, or its old copy of a file would undo what others have done since.
  std::vector<std::string> changed = changed_files(copy.inventory(), copy.directory);
  // A bucket has no links, and would hold a model's frozen weights again for each checkpoint.
  std::erase_if(changed, [&](const std::string& name) {
    return checkpoint::is_link_to_pool(copy.directory / name);
  });
  warn_of_links(copy);
  if (changed.empty()) return;
  log_line(fmt::format("copying {} from {} to {}", counted(changed.size(), "file"),
                       copy.directory.native(), copy.url()));
  std::string list;
  for (const std::string& name : changed) {
    // rclone would pass over it in silence.
    if (!is_utf8(name) || std::ranges::any_of(name, [](unsigned char c) { return c < ' '; })) {
      throw Error("cannot copy {} to {}: rename it", quote(name), copy.url());
    }
    list += name + '\n';
  }
  const fs::path names = copy.directory.native() + ".changed";
  replace_file(names, list, Durability::cached);
  // rclone would pass over a file with the size and time of the bucket's. It says nothing during
  // its low-level retries, so it waits between whole attempts instead.
  run_rclone(copy,
             {"--files-from-raw", names, "--no-traverse", "--no-check-dest", "--copy-links",
              copy.directory, ":s3:" + copy.bucket->path},
             environment, "copy to " + copy.url(),
             {{"RCLONE_LOW_LEVEL_RETRIES", "5"}, {"RCLONE_RETRIES_SLEEP", "20s"}});
}

}  // namespace

bool has_buckets(const spec::JobSpec& job) { return !copies_of(job).empty(); }

void stage_in(const spec::JobSpec& job, const process::Environment& environment) {
  for (const Copy& copy : copies_of(job)) {
    if (fs::exists(copy.inventory())) continue;
    log_line(fmt::format("copying {} to {}", copy.url(), copy.directory.native()));
    make_directories(copy.directory);
    copy_in(copy, environment);
    std::vector<std::string> files = files_below(copy.directory);
    log_line(fmt::format("copied {} from {}{}", counted(files.size(), "file"), copy.url(),
                         files.empty() ? "; if you expected some, check the prefix" : ""));
    if (!copy.writable) files.clear();
    write_inventory(copy.inventory(), copy.directory, files);
  }
}

void stage_out(const spec::JobSpec& job, const process::Environment& environment) {
  std::vector<std::string> failures;
  for (const Copy& copy : copies_of(job)) {
    try {
      if (copy.writable && fs::exists(copy.inventory())) copy_out(copy, environment);
    } catch (const std::exception& error) {
      failures.emplace_back(error.what());
      continue;
    }
    std::error_code ignored;
    fs::remove(copy.inventory(), ignored);
    fs::remove(copy.directory.native() + ".changed", ignored);
    remove_tree(copy.directory);
  }
  if (!failures.empty()) throw Error("{}", join(failures, "\n"));
}

std::vector<std::string> unsent_copies(const spec::JobSpec& job) {
  std::vector<std::string> directories;
  for (const Copy& copy : copies_of(job)) {
    if (copy.writable && fs::exists(copy.inventory())) directories.push_back(copy.directory);
  }
  return directories;
}

std::string where_the_data_is(const spec::JobSpec& job) {
  const std::vector<std::string> copies = unsent_copies(job);
  if (copies.empty()) return "";
  return fmt::format("the job's data is kept in {}; `sgang data push {}` copies it back",
                     join(copies, " and "), job.name);
}

}  // namespace sgang::host
