#include "launcher/provenance/code.h"

#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>

#include <algorithm>
#include <deque>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "launcher/command/shell_words.h"
#include "launcher/host/tool.h"
#include "launcher/job/expand.h"
#include "launcher/job/word_list.h"
#include "launcher/provenance/file_kinds.h"
#include "launcher/provenance/hydra_settings.h"
#include "launcher/provenance/python_imports.h"
#include "launcher/provenance/variables.h"
#include "launcher/provenance/words.h"
#include "launcher/store/environment.h"

namespace sgang::provenance {
namespace {

constexpr size_t most_files = 5000;
constexpr size_t most_roots = 16;
constexpr size_t most_matches = 1000;
constexpr off_t largest_json = 256 << 10;  // a larger one is data
constexpr size_t largest_source = size_t{4} << 20;
constexpr size_t most_read = size_t{32} << 20;

bool is_system_path(const fs::path& path) {
  return spec::is_one_of("/bin/* /dev/* /etc/* /lib* /proc/* /sbin/* /sys/* /usr/bin/*",
                         path.native());
}

bool names_a_file(const std::string& word) {
  if (word.find('.') == std::string::npos) return word.ends_with("Makefile");
  const fs::path name = word;
  return is_source(name) || is_data(name) || is_weights(name);
}

// Whether the word names a file of settings, and not an output in the same format. `before` is the
// preceding word, which may be its option.
bool names_settings(const fs::path& word, const std::string& before, bool in_command) {
  if (is_code(word) || !(is_source(word) || word.extension() == ".json")) return false;
  if (before.starts_with('-') && suggests_output(before)) return false;
  return lower(before).find("config") != std::string::npos || (in_command && is_source(word)) ||
         !suggests_output(word.stem().native());
}

// Follows one role's command from file to file.
class Search {
 public:
  Search(const spec::JobSpec& job, const spec::Role& role, process::Environment environment,
         fs::path checkpoints, int64_t as_of_ms, Code& code)
      : job_(job),
        role_(role),
        checkpoints_(std::move(checkpoints)),
        as_of_ms_(as_of_ms),
        code_(code),
        files_(job, role, std::move(environment)),
        roots_{files_.start()},
        imports_(files_, roots_, [this](const fs::path& path) { add({path}); }),
        hydra_(files_, [this](const fs::path& path) { add({path, true}); }) {}

  void run() {
    const spec::Command& command = job_.command_of(role_);
    const std::string script = with_variables(command.script, files_.environment());
    const std::string hooks =
        with_variables(job_.setup + '\n' + job_.node_setup, files_.environment());
    std::vector<std::string> words = words_of(script);
    for (const auto* list : {&command.arguments, &job_.args_of(role_)}) {
      for (const std::string& argument : *list) {
        const std::string text = with_variables(expanded(argument), files_.environment());
        if (std::vector<std::string> parts = words_of(text); parts != std::vector{text}) {
          std::ranges::move(parts, std::back_inserter(words));
        }
        words.push_back(text);
        imports_.follow_python_path(text);
        add_patterns(text);
      }
    }
    imports_.add_repository();
    imports_.follow_python_path("PYTHONPATH=" + spec::value_of(files_.environment(), "PYTHONPATH"));
    imports_.follow_python_path(script + '\n' + hooks);
    follow_words(words, files_.start(), true);
    note_program(words);
    for (const auto& [name, value] : job_.env_of(role_)) {
      if (!value || !affects_result(name) || locates_tools(name)) continue;
      const std::vector<std::string> named{name, expanded(*value)};
      follow_words(named, files_.start(), false);
      add_models(named, files_.start());
    }
    for (const File& file : unread_) {
      if (!runs(file.path)) code_.inputs.insert(files_.name_of(file.path));
    }
    add_patterns(script);
    follow_words(words_of(hooks), files_.start(), false);
    if (!job_.snapshot.empty()) add_snapshot();
    for (; !unread_.empty() && code_.files.size() < most_files; unread_.pop_front()) {
      read(File(unread_.front()));
    }
  }

 private:
  struct File {
    fs::path path;
    bool is_config = false;
    size_t most_bytes = most_read;
  };

  bool runs(const fs::path& path) const {
    return is_code(path) ||
           (!path.has_extension() && ::access(files_.on_host(path).c_str(), X_OK) == 0);
  }

  // Records which of the files found so far the command names directly.
  void note_program(const std::vector<std::string>& words) {
    std::set<fs::path> sourced;
    for (size_t i = 1; i < words.size(); ++i) {
      if (words[i - 1] == "source" || words[i - 1] == ".")
        sourced.insert(fs::path(words[i]).filename());
    }
    std::vector<std::string> programs;
    for (const File& file : unread_) {
      if (runs(file.path) && !sourced.contains(file.path.filename()))
        programs.push_back(files_.name_of(file.path));
    }
    if (programs.empty() && !job_.command_of(role_).arguments.empty()) programs = {words.front()};
    if (code_.program.empty()) code_.program = join(programs, " ");
  }

  // All of its code, however the command comes to run it.
  void add_snapshot() {
    std::error_code ignored;
    for (const auto& entry : fs::recursive_directory_iterator(job_.snapshot, ignored)) {
      if (!is_code(entry.path()) || code_.files.size() >= most_files) continue;
      const std::string name = entry.path().lexically_relative(job_.snapshot);
      if (is_utf8(name)) code_.files[name] = digest_of_file(entry.path(), most_read);
    }
  }

  // A folder that holds weights is a pretrained model.
  void add_model(const fs::path& given, bool is_part = false) {
    const fs::path directory = (given / "").lexically_normal().parent_path();
    if (host::lies_in(files_.start(), directory) || is_system_path(directory) ||
        !models_.insert(directory).second)
      return;
    constexpr size_t most_names = 200;
    const std::set<std::string>& names = files_.names_in(directory);
    const auto shards = static_cast<size_t>(std::ranges::count_if(names, is_weights));
    // Diffusers, Sentence Transformers and TensorFlow keep a model's parts in folders.
    const bool has_parts = names.contains("model_index.json") || names.contains("modules.json") ||
                           names.contains("saved_model.pb");
    if (names.size() > most_names || (shards == 0 && !has_parts && !is_part)) return;
    for (const std::string& name : names) {
      if (has_parts && !is_part && files_.type_of(directory / name) == fs::file_type::directory)
        add_model(directory / name, true);
      if (!is_weights(name) && !name.ends_with(".json")) continue;
      add({directory / name, false, most_read / std::max<size_t>(shards, 1)});
      code_.inputs.insert(files_.name_of(directory / name));
    }
  }

  void add_models(const std::vector<std::string>& words, const fs::path& beside) {
    for (const fs::path word : words) {
      for (const fs::path& root : {beside, roots_.back()}) {
        // Most words are no paths, and a file server is slow to say so of each.
        if (word.has_parent_path() || files_.names_in(root).contains(word)) add_model(root / word);
      }
    }
  }

  // All the files that match a pattern such as data/*.jsonl count as one input.
  void add_patterns(const std::string& text) {
    for (const spec::ShellToken& token : spec::shell_tokens(text).tokens) {
      const std::string pattern = token.word.text.substr(token.word.text.find('=') + 1);
      const size_t mark = pattern.find('*');
      if (mark == std::string::npos || pattern.find_first_of("/.") == std::string::npos) continue;
      glob_t found{};
      ::glob(files_.on_host(roots_.back() / pattern).c_str(), 0, nullptr, &found);
      std::vector<fs::path> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
      ::globfree(&found);
      std::erase_if(paths, [&](const fs::path& path) {
        return is_log(path) || is_system_path(path) || host::lies_in(path, checkpoints_);
      });
      if (paths.empty() || !is_utf8(pattern)) continue;
      std::string digests = std::to_string(paths.size());
      const size_t stride = paths.size() / most_matches + 1;
      for (size_t i = 0; i < paths.size(); i += stride) {
        digests += digest_of_file(paths[i], most_read * stride / paths.size());
      }
      const std::string name = files_.name_of((roots_.back() / pattern).lexically_normal());
      code_.files[name] = host::digest(digests);
      code_.inputs.insert(name);
    }
  }

  std::string expanded(const std::string& argument) const {
    try {
      return spec::expand(argument, files_.environment());
    } catch (const InputError&) {
      return argument;
    }
  }

  void add(File file) {
    const fs::path& path = file.path = file.path.lexically_normal();
    if (!tried_.insert(path).second || is_system_path(path) || !is_utf8(path.native())) return;
    if (path.filename().native().starts_with("python") && !is_source(path)) return;
    if (files_.type_of(path) != fs::file_type::regular || is_log(path)) return;
    if (!is_code(path) && host::lies_in(files_.on_host(path), checkpoints_)) {
      if (!is_source(path)) return;
      // Programs save a copy of their settings with the checkpoints.
      file.is_config &= host::lies_in(files_.on_host(files_.start()), checkpoints_);
    }
    unread_.push_back(std::move(file));
  }

  // As in `--config base`.
  void add_settings_named(const std::string& name) {
    for (const char* folder : {".", "conf", "config", "configs"}) {
      for (const char* extension : {".json", ".yaml", ".yml"})
        add({roots_.back() / folder / (name + extension), true});
    }
  }

  // The last word, in the folders that those before it name, as in join("configs", "base.yaml").
  void add_joined(std::span<const std::string> words, const fs::path& beside, bool is_config) {
    constexpr size_t most_words = 6;
    fs::path path = words.back();
    for (size_t back = 2; back <= std::min(words.size(), most_words); ++back) {
      const std::string& folder = words[words.size() - back];
      if (folder == "/") continue;
      path = folder / path;
      for (const fs::path& root : {beside, roots_.back()}) {
        if (files_.names_in(root).contains(folder)) add({root / path, is_config});
      }
    }
  }

  // A command may name any file. In a script most words are no paths, and most paths are outputs.
  void follow_words(const std::vector<std::string>& words, const fs::path& beside, bool any_file) {
    std::string last;
    for (const std::string& word : words) {
      const std::string before = std::exchange(last, word);
      hydra_.mention(word);
      if (before == "-m" || before == "_target_" || before == "class_path")
        imports_.follow_module(word, beside);
      if (before == "cd" && roots_.size() < most_roots) roots_.push_back(roots_.back() / word);
      if (word == "make" && any_file) add({roots_.back() / "Makefile"});
      if (word == "load_dotenv") add({beside / ".env", true});
      if (before.starts_with("--config") && word.find_first_of("./") == std::string::npos)
        add_settings_named(word);
      if (!any_file && !names_a_file(word)) continue;
      const bool is_config = names_settings(word, before, any_file);
      if (!any_file) add_joined({words.data(), &word + 1}, beside, is_config);
      add({beside / word, is_config});
      // The word may have followed a variable or the script's own directory, as in $ROOT/a.yaml.
      for (const fs::path& root : roots_) add({root / fs::path(word).relative_path(), is_config});
      if (any_file) add_model(roots_.back() / word);
    }
  }

  void read(const File& file) {
    const fs::path& path = file.path;
    const fs::path real = files_.on_host(path);
    const std::string digest = digest_of_file(real, file.most_bytes);
    struct stat about{};
    if (digest.empty() || ::stat(real.c_str(), &about) != 0) return;
    const int64_t written_ms = about.st_mtim.tv_sec * 1000 + about.st_mtim.tv_nsec / 1'000'000;
    code_.files[files_.name_of(path)] = written_ms > as_of_ms_ ? "unknown" : digest;
    if (file.is_config) code_.configs.insert(files_.name_of(path));
    const bool is_text = is_source(path) || (file.is_config && about.st_size < largest_json);
    if (!is_text && read_file(real, 2) != "#!") return;
    const std::string text = read_file(real, largest_source);
    const std::string filled = with_variables(text, files_.environment());
    const std::vector<std::string> words = words_of(filled);
    const fs::path beside = path.parent_path();
    const bool is_python = path.extension() == ".py";
    if (text.find("hydra") != std::string::npos) hydra_.add_directories_of(words, beside);
    code_.variables.merge(variables_read_by(text));
    imports_.follow_python_path(filled);
    if (is_python) imports_.follow_source(text, beside);
    add_models(is_python ? strings_in(filled) : words, beside);
    follow_words(words, beside, false);
  }

  const spec::JobSpec& job_;
  const spec::Role& role_;
  fs::path checkpoints_;
  int64_t as_of_ms_;
  Code& code_;
  RankFiles files_;
  std::vector<fs::path> roots_;  // where the command starts, and where it goes
  PythonImports imports_;
  HydraSettings hydra_;
  std::set<fs::path> tried_;
  std::set<fs::path> models_;  // the folders that have been looked at as one
  std::deque<File> unread_;
};

}  // namespace

std::string digest_of_file(const fs::path& path, size_t most_bytes) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat about{};
  if (::fstat(file.get(), &about) != 0 || !S_ISREG(about.st_mode)) return "";
  const auto size = static_cast<size_t>(about.st_size);
  const size_t pieces = size > most_bytes ? 32 : 1;
  std::string piece(std::min(size, most_bytes) / pieces, '\0');
  std::string digests = std::to_string(size);
  for (size_t i = 0; i < pieces; ++i) {
    // The last piece ends at the end of the file.
    const size_t offset = i == 0 ? 0 : (size - piece.size()) * i / (pieces - 1);
    ::lseek(file.get(), static_cast<off_t>(offset), SEEK_SET);
    digests +=
        host::digest({piece.data(), read_fully(file.get(), piece.data(), piece.size(), path)});
  }
  return host::digest(digests);
}

Code find_code(const spec::JobSpec& job, const process::Environment& environment,
               const fs::path& checkpoints, int64_t as_of_ms) {
  // The engine's checkpoints say themselves what they need of the model and the data.
  if (job.train) return {.program = "(train)"};
  Code code;
  const std::string setup = join(job.modules.load, " ") + '\n' + job.setup + '\n' + job.node_setup;
  code.files["(setup)"] = host::digest(setup);
  code.variables = variables_read_by(setup);
  std::set<std::string> images;
  std::set<std::string> commands;
  for (const spec::Role& role : job.roles) {
    images.insert(job.image_of(role).uri);
    const spec::Command& command = job.command_of(role);
    const std::string line = command.script + join(command.arguments, " ") +
                             join(job.args_of(role), " ") + job.workdir_of(role);
    try {
      if (commands.insert(line).second)
        Search(job, role, environment, checkpoints, as_of_ms, code).run();
    } catch (const InputError&) {
      continue;  // Where it starts is known only to each rank.
    }
  }
  code.files["(image)"] = host::digest(join({images.begin(), images.end()}, " "));
  return code;
}

std::string commit_at(const fs::path& folder) {
  if (!process::find_program("git")) return "";
  const process::Captured result = process::capture({{"git", "-C", folder, "rev-parse", "HEAD"}});
  return result.exit.ok() ? std::string(trim(result.out)) : "";
}

}  // namespace sgang::provenance
