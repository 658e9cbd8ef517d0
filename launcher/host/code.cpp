#include "launcher/host/code.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/host.h"
#include "base/text.h"
#include "launcher/host/scratch.h"
#include "launcher/host/tool.h"
#include "launcher/job/secrets.h"
#include "launcher/job/url.h"
#include "launcher/secrets/values.h"

namespace sgang::host {
namespace {

constexpr size_t most_files = 100'000;
constexpr int rsync_partial_transfer = 23;  // its exit status

// The shell's printf is built in, so the values are on no command line.
constexpr std::string_view git_helper =
    R"(!f() { test "$1" != get || printf 'username=%s\npassword=%s\n' )"
    R"("$SGANG_GIT_USERNAME" "$SGANG_GIT_PASSWORD"; }; f)";

// The checkout and its submodules, outer ones first.
std::vector<fs::path> repositories_in(const fs::path& checkout) {
  std::set<fs::path> found;
  for (fs::recursive_directory_iterator it(checkout), end; it != end; ++it) {
    if (it->path().filename() != ".git") continue;
    found.insert(it->path().parent_path());
    it.disable_recursion_pending();
  }
  return {found.begin(), found.end()};
}

// Nothing for a file that is no pointer of Git LFS.
std::optional<uint64_t> size_behind_pointer(const fs::path& file) {
  if (!fs::is_regular_file(fs::symlink_status(file))) return std::nullopt;
  const std::string text = read_file(file, 1024);
  if (!text.starts_with("version https://git-lfs.github.com/spec/")) return std::nullopt;
  for (const std::string& line : split(text, '\n')) {
    if (line.starts_with("size ")) return to_number<uint64_t>(trim(line).substr(5));
  }
  return std::nullopt;
}

class Snapshot {
 public:
  Snapshot(const spec::Code& code, fs::path target, std::set<fs::path> skipped)
      : code_(code),
        from_(code.from),
        target_(std::move(target)),
        skipped_(std::move(skipped)),
        username_(spec::secret_text(code.login.username, environment_)),
        password_(spec::secret_text(code.login.password, environment_)) {
    if (from_.starts_with('/') || from_.starts_with('$')) expand_source();
    // A git hook that submits a job has these set, for its own repository.
    for (const char* name : {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"})
      environment_.erase(name);
    environment_["GIT_TERMINAL_PROMPT"] = "0";
    environment_["LC_ALL"] = "C";
  }

  std::string take() {
    std::string origin = from_;
    if (code_.source == spec::Code::Source::folder) {
      copy_folder();
    } else {
      code_.source == spec::Code::Source::git ? void(origin += " at " + clone()) : synchronize();
      for (const auto& entry : fs::recursive_directory_iterator(target_)) {
        count(entry.path().lexically_relative(target_), entry.path());
      }
    }
    return fmt::format("{} of {}", counted(files_.size(), "file"), origin);
  }

 private:
  // A variable may hold a URL with a login, which must reach no command line and no log.
  void expand_source() {
    const auto [url, user, password] =
        spec::split_login(std::string(trim(spec::expand(from_, environment_))));
    from_ = url;
    if (username_.empty()) username_ = spec::percent_decoded(user.value_or(""));
    if (password_.empty()) password_ = spec::percent_decoded(password.value_or(""));
  }

  uint64_t limit() const { return static_cast<uint64_t>(code_.limit) << 20; }

  [[noreturn]] void refuse_size(const std::string& detail) const {
    throw InputError(
        "{} is over the limit of {} for code{}; leave data out, as by .gitignore, or raise "
        "code.max_size",
        from_, spec::format_memory(code_.limit), detail);
  }

  void count(const fs::path& name, const fs::path& path) {
    const fs::file_status status = fs::symlink_status(path);
    if (!fs::is_regular_file(status) && !fs::is_symlink(status)) return;
    const uint64_t size = fs::is_symlink(status) ? 0 : fs::file_size(path);
    files_.push_back(name);
    by_top_[*name.begin()] += size;
    if (files_.size() > most_files) {
      throw InputError("{} is over the limit of {} files for code", from_, most_files);
    }
    if (bytes_ += size; bytes_ <= limit()) return;
    const auto most = std::ranges::max_element(by_top_, {}, [](auto& top) { return top.second; });
    refuse_size(", most of all by " + quote(most->first.native()));
  }

  process::Command git(const fs::path& directory, std::vector<std::string> words) const {
    words.insert(words.begin(), git_options_.begin(), git_options_.end());
    words.insert(words.begin(), require_tool("git", environment_, "code"));
    return {std::move(words), environment_, directory};
  }

  std::string run(const process::Command& command) const {
    return run_tool(command, "take a snapshot of " + from_,
                    {password_.empty() ? username_ : password_});
  }

  bool is_skipped(const fs::path& path) const {
    const auto holder = deepest_holder(normal_form(path), skipped_);
    return holder && !lies_in(from_, *holder);
  }

  // Git lists only files, and a program may expect its empty logs/. A level at a time, so that what
  // is ignored is never entered.
  void list_directories(const fs::path& inside, std::vector<std::string> words) {
    const fs::path folder = from_ / inside;
    words.insert(words.end(), {"check-ignore", "--no-index", "-z", "--stdin"});
    for (std::set<std::string> level{"."}; !level.empty();) {
      std::string names;
      for (const fs::path parent : std::exchange(level, {})) {
        std::error_code ignored;
        for (const auto& entry : fs::directory_iterator(folder / parent, ignored)) {
          const fs::path name = entry.path().filename();
          if (entry.is_symlink(ignored) || !entry.is_directory(ignored) || name == ".git" ||
              is_skipped(entry.path()) || fs::exists(entry.path() / ".git", ignored)) {
            continue;
          }
          names += *level.insert(parent / name).first + '\0';
        }
      }
      if (level.empty()) return;
      const Fd input = process::memory_file(names);
      process::Command check = git(folder, words);
      check.descriptors[0] = input.get();
      for (const std::string& name : split(process::capture(check).out, '\0')) level.erase(name);
      for (const std::string& name : level) directories_.push_back(inside / name);
      if (directories_.size() > most_files) {
        throw InputError("{} is over the limit of {} directories for code", from_, most_files);
      }
    }
  }

  // Git itself reads .gitignore. A folder that no repository tracks gets an empty one for that.
  void list(const fs::path& inside) {
    const fs::path folder = from_ / inside;
    std::vector<std::string> words;
    const bool tracked =
        fs::exists(folder / ".git")
            ? process::capture(git(folder, {"rev-parse"})).exit.ok()
            : process::capture(git(folder, {"check-ignore", "-q", "."})).exit.code == 1;
    const fs::path empty = target_ / ".git";
    if (!tracked) {
      run(git(folder, {"init", "--quiet", "--bare", "--template=", empty}));
      words = {"--git-dir", empty, "--work-tree", "."};
    }
    list_directories(inside, words);
    words.insert(words.end(), {"ls-files", "-z", "--cached", "--others", "--exclude-standard"});
    std::vector<std::string> names = split(run(git(folder, words)), '\0');
    fs::remove_all(empty);
    // A file in conflict is listed for each side.
    names.erase(std::ranges::unique(names).begin(), names.end());
    for (const std::string& name : names) {
      const fs::path path = folder / name;
      if (name.empty() || is_skipped(path)) continue;
      // A directory is a submodule, or another repository.
      if (!fs::is_directory(fs::symlink_status(path))) {
        count(inside / name, path);
      } else if (fs::exists(path / ".git") && name != "./") {
        list(inside / name);
      }
    }
  }

  void copy_folder() {
    if (!fs::is_directory(from_)) throw InputError("{} is not a directory", from_);
    from_ = fs::canonical(from_);
    list("");
    std::ranges::sort(files_);
    for (const fs::path& name : directories_) make_directories((target_ / name).lexically_normal());
    for (const fs::path& name : files_) {
      const fs::path source = from_ / name;
      make_directories((target_ / name).parent_path());
      if (!fs::is_symlink(source)) {
        fs::copy_file(source, target_ / name);
        continue;
      }
      // A link to what is not copied must still lead to the same place.
      const fs::path end = (source.parent_path() / fs::read_symlink(source)).lexically_normal();
      fs::create_symlink(
          is_copied(end)
              ? rebased(end, from_, target_).lexically_relative((target_ / name).parent_path())
              : end,
          target_ / name);
    }
  }

  bool is_copied(const fs::path& path) const {
    if (!lies_in(path, from_)) return false;
    const auto first = std::ranges::lower_bound(files_, rebased(path, from_, ""));
    return first != files_.end() && lies_in(from_ / *first, path);
  }

  std::string clone() {
    if (!username_.empty() || !password_.empty()) {
      environment_["SGANG_GIT_USERNAME"] = username_.empty() ? "git" : username_;
      environment_["SGANG_GIT_PASSWORD"] = password_;
      // No other helper gets to store them, and a submodule on another host does not get them.
      const std::string host = from_.substr(0, from_.find('/', from_.find("://") + 3));
      git_options_ = {"-c", "credential.helper=", "-c",
                      fmt::format("credential.{}.helper={}", host, git_helper)};
    }
    const bool wants_large_files = spec::value_of(environment_, "GIT_LFS_SKIP_SMUDGE") != "1";
    // They come later, once their size is known.
    environment_["GIT_LFS_SKIP_SMUDGE"] = "1";
    check_out();
    if (fs::exists(target_ / ".gitmodules")) {
      run(git(target_, {"submodule", "--quiet", "update", "--init", "--recursive"}));
    }
    environment_.erase("GIT_LFS_SKIP_SMUDGE");
    std::string commit(trim(run(git(target_, {"rev-parse", "--short=12", "HEAD"}))));
    const std::vector<fs::path> checkouts = repositories_in(target_);
    for (const fs::path& checkout : checkouts) {
      if (wants_large_files) fetch_large_files(checkout);
    }
    // A submodule's leads to what is gone, and would make any git command there fail.
    for (const fs::path& checkout : checkouts) fs::remove_all(checkout / ".git");
    return commit;
  }

  void check_out() const {
    std::vector<std::string> shallow{"clone", "--quiet", "--depth=1", "--", from_, "."};
    if (!code_.ref.empty()) shallow.insert(shallow.begin() + 1, "--branch=" + code_.ref);
    // A commit is no branch, and not every server gives shallow clones.
    if (process::capture(git(target_, shallow)).exit.ok()) return;
    run(git(target_, {"clone", "--quiet", "--", from_, "."}));
    if (code_.ref.empty() ||
        process::capture(git(target_, {"checkout", "--quiet", code_.ref, "--"})).exit.ok()) {
      return;
    }
    // A clone has only branches and tags, and so neither a pull request's ref nor its commits.
    run(git(target_, {"fetch", "--quiet", "origin", code_.ref}));
    run(git(target_, {"checkout", "--quiet", "FETCH_HEAD", "--"}));
  }

  // A checkout has only a pointer for each file in Git LFS.
  void fetch_large_files(const fs::path& checkout) {
    std::string example;
    for (const std::string& name :
         split(run(git(checkout, {"ls-files", "-z", ":(attr:filter=lfs)"})), '\0')) {
      if (const auto size = size_behind_pointer(checkout / name)) {
        example = (checkout / name).lexically_relative(target_);
        large_bytes_ += *size;
      }
    }
    if (example.empty()) return;
    if (!process::capture(git(checkout, {"lfs", "version"})).exit.ok()) {
      throw InputError(
          "{} keeps {} in Git LFS, and git-lfs is not installed on {}; install it, or export "
          "GIT_LFS_SKIP_SMUDGE=1 if the job can do without such files",
          from_, quote(example), host_name());
    }
    // The repository's own settings may leave some out.
    if (large_bytes_ > limit() && !fs::exists(checkout / ".lfsconfig")) {
      throw InputError(
          "{} is over the limit of {} for code with its files in Git LFS, such as {}; raise "
          "code.max_size, or export GIT_LFS_SKIP_SMUDGE=1 if the job can do without them",
          from_, spec::format_memory(code_.limit), quote(example));
    }
    run(git(checkout, {"lfs", "install", "--local", "--skip-repo"}));
    run(git(checkout, {"lfs", "pull"}));
  }

  void synchronize() {
    process::Command rsync{{require_tool("rsync", environment_, "code.rsync"), "-rlpt",
                            "--chmod=u+w", "--exclude=.git", "--", from_ + "/", target_ / ""},
                           environment_};
    if (!username_.empty()) rsync.environment["USER"] = username_;
    // Set even if empty, or it would ask the terminal.
    rsync.environment.try_emplace("RSYNC_PASSWORD");
    if (!password_.empty()) rsync.environment["RSYNC_PASSWORD"] = password_;
    const auto try_it = [&] {
      process::Command trial = rsync;
      trial.arguments.insert(trial.arguments.begin() + 1, {"--dry-run", "--stats"});
      return run(trial);
    };
    std::string& source = rsync.arguments[rsync.arguments.size() - 2];
    if (code_.keep_name) source = from_;
    std::string report;
    try {
      report = try_it();
    } catch (const ToolError& error) {
      // A file has no contents to copy in its place.
      if (code_.keep_name || error.exit.code != rsync_partial_transfer) throw;
      source = from_;
      report = try_it();
    }
    for (std::string& line : split(report, '\n')) {
      if (!line.starts_with("Total file size")) continue;
      std::erase_if(line, [](char c) { return c < '0' || c > '9'; });
      if (to_number<uint64_t>(line) > limit()) refuse_size("");
    }
    run(rsync);
  }

  const spec::Code& code_;
  process::Environment environment_ = process::current_environment();
  std::string from_;
  fs::path target_;
  std::set<fs::path> skipped_;
  std::string username_;
  std::string password_;
  std::vector<std::string> git_options_;

  std::vector<fs::path> files_;
  std::vector<fs::path> directories_;
  std::map<fs::path, uint64_t> by_top_;
  uint64_t bytes_ = 0;
  uint64_t large_bytes_ = 0;
};

// What is in the folder and is not code: checkpoints, volumes, images and secrets.
std::set<fs::path> not_code(const spec::JobSpec& job, const fs::path& skipped) {
  std::vector<std::string> paths{job.checkpoint.dir, spec::escape_variables(skipped.native())};
  for (const spec::Volume* volume : spec::all_volumes(job)) paths.push_back(volume->path);
  for (const spec::Image* image : spec::all_images(job)) paths.push_back(image->uri);
  std::vector<const spec::Secret*> secrets = spec::secrets_for_nodes(job);
  if (job.code)
    secrets.insert(secrets.end(), {&job.code->login.username, &job.code->login.password});
  for (const spec::Secret* secret : secrets) {
    paths.push_back(secret->file);
    if (secret->origin.empty()) continue;
    paths.push_back(spec::escape_variables(fs::absolute(secret->origin).native()));
  }
  std::set<fs::path> found;
  for (const std::string& path : paths) {
    try {
      std::error_code ignored;
      const fs::path local = spec::expand(path, process::current_environment());
      if (local.is_absolute() && fs::exists(local, ignored)) found.insert(fs::canonical(local));
    } catch (const InputError&) {
      continue;  // It is known only on the nodes.
    }
  }
  return found;
}

}  // namespace

std::string take_snapshot(spec::JobSpec& job, const fs::path& target, const fs::path& skipped) {
  make_directories(target);
  const auto discard = [&] {
    std::error_code ignored;
    fs::remove_all(target, ignored);
    fs::remove(target.parent_path(), ignored);
  };
  try {
    make_private_directory(target.parent_path());
    std::string taken = Snapshot(job.code.value(), target, not_code(job, skipped)).take();
    // Also itself, which rsync has given the mode of its source.
    make_private_directory(target);
    job.snapshot = target;
    if (job.train && job.train->has_own_model() &&
        lies_in(job.train->model.library, job.code->from)) {
      const fs::path model = rebased(job.train->model.library, job.code->from, target);
      if (fs::exists(model)) job.train->model.library = spec::escape_variables(model.native());
    }
    return taken;
  } catch (const fs::filesystem_error& error) {
    discard();
    throw Error("cannot take a snapshot: {}: {}", error.path1().native(), error.code().message());
  } catch (const Error&) {
    discard();
    throw;
  }
}

}  // namespace sgang::host
