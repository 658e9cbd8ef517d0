// --sync-mode and --sync-source, as a job's `code`.

#include "base/text.h"
#include "launcher/import/arena/arena.h"
#include "launcher/jobfile/keys/secret_keys.h"

namespace sgang::import {
namespace {

void pass_secret(SyncVariables& variables, const std::string& variable, const char* key,
                 Node& code) {
  const auto given = variables.extract(variable);
  if (!given) return;
  put(code, fmt::format("{}.env", key), given.mapped().location, variable);
  put(code, fmt::format("{}.value", key), given.mapped());
}

// git-sync 4 starts its names with GITSYNC_, and still reads the older ones.
std::string spelling(const SyncVariables& variables, const std::string& name) {
  return (variables.contains("GITSYNC_" + name) ? "GITSYNC_" : "GIT_SYNC_") + name;
}

// Whether the code would be other files, or from elsewhere, or be fetched with another login.
bool changes_the_code(const std::string& variable, const std::string& value) {
  const std::string name =
      variable.substr(variable.find("SYNC_") + std::string_view("SYNC_").size());
  if (name == "SUBMODULES") return value != "recursive";
  return !value.empty() &&
         (name.starts_with("GITHUB_APP") || name.ends_with("HOOK_COMMAND") ||
          is_one_of(
              "REPO ROOT SPARSE_CHECKOUT_FILE GIT_CONFIG CREDENTIAL PASSWORD_FILE ASKPASS_URL",
              name));
}

Node synced(const std::string& mode, const Field& source, SyncVariables& variables) {
  const Location& where = place_of(source);
  const bool git = mode == "git";
  const std::string user = git ? spelling(variables, "USERNAME") : "RSYNC_USERNAME";
  const std::string password = git ? spelling(variables, "PASSWORD") : "RSYNC_PASSWORD";
  spec::Login login;
  const std::string address = spec::without_login(source, "", login);
  if (login.username.value) variables.try_emplace(user, scalar(where, *login.username.value));
  if (login.password.value) variables.try_emplace(password, scalar(where, *login.password.value));

  Node code = map_at(where);
  put(code, mode, where, address);
  std::string name = address.substr(0, address.find_last_not_of('/') + 1);
  name.erase(0, name.find_last_of("/:") + 1);
  if (name.ends_with(".git")) name.resize(name.size() - 4);
  if (git) {
    for (const char* variable : {"GITSYNC_REF", "GIT_SYNC_BRANCH", "GIT_SYNC_REV"}) {
      const auto ref = variables.extract(variable);
      if (ref && !ref.mapped().text.empty() && ref.mapped().text != "HEAD")
        put(code, "ref", ref.mapped());
    }
    for (const char* variable : {"GIT_SYNC_LINK", "GITSYNC_LINK", "GIT_SYNC_DEST"}) {
      if (const auto own = variables.extract(variable)) name = own.mapped().text;
    }
  }
  // Arena hands rsync the source as it is typed.
  if (!git && !address.ends_with('/') && name != ".") put(code, "keep_name", where, "true");
  put(code, "mount", literal(where, git ? "code/" + name : "code"));
  pass_secret(variables, user, "username", code);
  pass_secret(variables, password, "password", code);
  return code;
}

}  // namespace

void add_synced_code(Node& job, ArenaLine& line, SyncVariables variables, Warnings& warnings) {
  const auto mode = line.take("sync-mode");
  const auto source = line.take("sync-source");
  if (mode && !source) place_of(*mode).refuse("it needs --sync-source");
  if (source && !mode) place_of(*source).refuse("it needs --sync-mode");
  if (mode) put(job, "code", synced(mode->choice({"git", "rsync"}), *source, variables));
  for (const auto& [name, value] : variables) {
    if (mode && changes_the_code(name, value.text)) {
      value.location.refuse(
          "{} cannot be honoured: sgang takes all of --sync-source, with its submodules, "
          "and logs in only with a user name and a password, or your own ssh key",
          name);
    }
    warnings.add(value.location, name + " is ignored: sgang takes the code once, at submission");
  }
}

}  // namespace sgang::import
