#include "launcher/jobfile/shell_expansion.h"

#include <glob.h>
#include <pwd.h>

#include <algorithm>
#include <cctype>
#include <set>
#include <span>

#include "base/text.h"
#include "launcher/command/shell_script.h"
#include "launcher/command/slurm_paths.h"
#include "launcher/jobfile/option_paths.h"
#include "launcher/jobfile/overrides.h"

namespace sgang::spec {
namespace {

using yaml::Node;

enum class Use : uint8_t {
  argument,
  value,  // of a variable
  path,
  fixed,  // by a tool that expands nothing, as a bucket's name is
};

// Whether an item of a command is a program's text, which has variables of its own.
std::vector<bool> find_code(const std::vector<std::string>& words, bool for_entry_point) {
  std::vector<bool> code(words.size());
  if (const auto call = find_shell_call(words)) code[call->script] = true;
  const bool text_tool = !words.empty() && is_one_of("awk envsubst find gawk grep jq printf sed",
                                                     program_name(words[0]));
  bool interpreter = for_entry_point;  // only its options have come since
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const bool follows_option = i > 0 && is_one_of("-c -uc -e -E -ne -pe -lc --eval", words[i - 1]);
    if (word.find('\n') != std::string::npos || (interpreter && follows_option) ||
        (for_entry_point && word.find(' ') != std::string::npos) ||
        (text_tool && word.find_first_of("$~") != 0)) {
      code[i] = true;
    }
    interpreter =
        program_name(word).starts_with("python") ||
        is_one_of("Rscript fish julia ksh node perl ruby zsh", program_name(word)) ||
        (interpreter && (word.starts_with('-') || (i > 0 && is_one_of("-W -X", words[i - 1]))));
  }
  return code;
}

// Calls `visit` for each text of a job's tree that a shell would have expanded.
class TextWalker {
 public:
  using Visit = std::function<void(std::string& text, const Node& node, Use use)>;
  explicit TextWalker(Visit visit) : visit_(std::move(visit)) {}

  void job(Node& root) {
    role(root, nullptr);
    for (Node& one : below(root, "roles")) role(one, root.find("command"));
    for (Node& program : below(root, "node_setup")) role(program, nullptr);
    for (const char* key :
         {"checkpoint.dir", "tensorboard.logdir", "modules.use", "train.model", "train.data",
          "train.test_data", "train.deepspeed_config", "train.bert.pretrained",
          "train.bert.vocabulary", "code.path", "code.mount"}) {
      texts(at(root, key), Use::path);
    }
    for (const char* key : {"code", "code.git", "code.rsync"}) address(at(root, key));
    for (const char* key : {"code.username.file", "code.password.file"}) {
      texts(at(root, key), Use::path);
    }
    texts(at(root, "code.ref"), Use::fixed);
    options(root, "slurm");
    options(root, "srun");
    for (Node& one : below(root, "roles")) options(one, "slurm");
  }

  void site(Node& root) {
    texts(at(root, "home"), Use::path);
    for (Node& one : below(root, "volumes")) volume(one);
  }

 private:
  static Node* at(Node& root, std::string_view path) {
    Node* node = &root;
    for (const std::string& name : split(path, '.')) {
      const auto child = std::ranges::find(node->children, name, &Node::key);
      if (child == node->children.end()) return nullptr;
      node = &*child;
    }
    return node;
  }
  static std::span<Node> below(Node& root, std::string_view path) {
    Node* const node = at(root, path);
    return node != nullptr ? std::span(node->children) : std::span<Node>();
  }
  // A value that stands alone is a list of one.
  static std::span<Node> items(Node* node) {
    if (node == nullptr) return {};
    return node->kind == Node::Kind::list ? std::span(node->children) : std::span(node, 1);
  }

  void texts(Node* node, Use use) {
    for (Node& item : items(node)) {
      if (item.kind == Node::Kind::scalar) visit_(item.text, item, use);
    }
  }

  void options(Node& keys, std::string_view section) {
    for (Node& option : below(keys, section)) {
      if (may_name_path(option_name(option.key))) texts(&option, Use::path);
    }
  }

  void role(Node& keys, const Node* jobs_command) {
    for (Node& variable : below(keys, "env")) texts(&variable, Use::value);
    for (Node& secret : below(keys, "secrets")) texts(at(secret, "file"), Use::path);
    for (Node& one : items(at(keys, "volumes"))) volume(one);
    for (const char* key : {"workdir", "image.username.file", "image.password.file"}) {
      texts(at(keys, key), Use::path);
    }
    for (const char* key : {"image", "image.uri"}) image(at(keys, key));
    texts(at(keys, "image.args"), Use::value);
    arguments(keys, jobs_command);
  }

  void arguments(Node& keys, const Node* jobs_command) {
    const Node* const command =
        keys.find("command") != nullptr ? keys.find("command") : jobs_command;
    std::vector<Node*> own;
    for (Node& item : below(keys, "command")) own.push_back(&item);
    for (Node& item : items(at(keys, "args"))) own.push_back(&item);
    if (own.empty()) return;
    std::vector<std::string> words;
    if (command != nullptr && command == jobs_command) {
      for (const Node& item : command->children) words.push_back(item.text);
    }
    const size_t first = words.size();
    for (const Node* item : own) words.push_back(item->text);
    const std::vector<bool> code = find_code(words, command == nullptr);
    const bool executes = std::ranges::any_of(
        words, [](const std::string& word) { return is_one_of("-exec -execdir tmux", word); });
    for (size_t i = first; i < words.size(); ++i) {
      // As in `--separator "|"`.
      const bool operator_as_value = (i + 1 == words.size() && words[i] != "2>&1") ||
                                     (i > 0 && words[i - 1].starts_with('-') &&
                                      words[i].size() == 1 && words[i + 1].starts_with('-'));
      const bool follows_option = i > 0 && words[i - 1].starts_with('-');
      const bool separator = is_one_of("; &", words[i]) && (follows_option || executes);
      if (code[i] || separator || (operator_as_value && is_one_of("| > < && ||", words[i]))) {
        continue;
      }
      texts(own[i - first], Use::argument);
    }
  }

  void image(Node* node) {
    if (node == nullptr) return;
    const std::string& uri = node->text;
    const bool is_path = uri.find("://") == std::string::npos &&
                         (uri.find_first_of("/.~$") == 0 || uri.find(':') == std::string::npos);
    texts(node, is_path ? Use::path : Use::fixed);
  }

  // As git and rsync read it: a colon before any slash follows a host or a scheme.
  void address(Node* node) {
    if (node == nullptr) return;
    const bool remote = !node->text.starts_with('$') && node->text.find(':') < node->text.find('/');
    texts(node, remote ? Use::fixed : Use::path);
  }

  void volume(Node& node) {
    if (node.kind == Node::Kind::scalar) {
      return texts(&node, node.text.find("://") == std::string::npos ? Use::path : Use::fixed);
    }
    if (node.children.size() == 1 && node.children[0].text.starts_with('/')) {
      // "source: /mount", with the space that YAML takes for a map's.
      visit_(node.children[0].key, node, Use::path);
      return texts(node.children.data(), Use::path);
    }
    for (const char* key : {"path", "mount", "sub_path", "access_key.file", "secret_key.file"}) {
      texts(at(node, key), Use::path);
    }
    for (const char* key : {"bucket", "nfs"}) texts(at(node, key), Use::fixed);
    for (Node& file : below(node, "files")) texts(at(file, "file"), Use::path);
  }

  Visit visit_;
};

// The length of the name that starts the text.
size_t name_length(std::string_view text) {
  if (text.empty() || std::isdigit(static_cast<unsigned char>(text[0])) != 0) return 0;
  return static_cast<size_t>(
      std::ranges::find_if(text, [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; }) -
      text.begin());
}

bool is_shell_operator(std::string_view word) {
  if (is_one_of("| |& && || & ; > >> < &> 2> 2>&1 >&2", word)) return true;
  // With its file, as ">log". Not a bound such as ">=2" or ">0.5", or a prompt such as ">>> ".
  const size_t arrow = word.starts_with("2>") || word.starts_with("1>") || word.starts_with("&>");
  const size_t file = word.find_first_not_of('>', arrow);
  return file != word.npos && file > arrow && file <= arrow + 2 &&
         word.find_first_of(" <>") == arrow && word.find_first_of(" <>", file) == word.npos &&
         (name_length(word.substr(file, 1)) > 0 || word.find_first_of("/$~", file) == file ||
          word.substr(file).starts_with("./"));
}

// Not "*" or ".*" alone, which are more often a program's own.
bool looks_like_pattern(std::string_view word) {
  const bool has_directory = word.find('/') != word.npos;
  const size_t mark = word.find_first_of(has_directory ? "*?[" : "*?");
  return mark != word.npos && (has_directory || word.find('.', mark) != word.npos);
}

bool has_shell_syntax(std::string_view text, Use use) {
  for (size_t at = 0; at < text.size(); ++at) {
    const bool alone = text[at] == '$' && (at == 0 || text[at - 1] != '$');
    if (alone && (name_length(text.substr(at + 1, 1)) > 0 || text.substr(at).starts_with("$("))) {
      return true;
    }
  }
  // In a path "~" always means a home directory, even in an imported job.
  const bool tilde = use != Use::path && (text.starts_with('~') || text.find("=~/") != text.npos ||
                                          text.find(":~/") != text.npos);
  return tilde || text.find('`') != text.npos ||
         (use == Use::path && text.find_first_of("*?") != text.npos) ||
         (use == Use::argument && (looks_like_pattern(text) || is_shell_operator(text)));
}

// Whether `$(...)` or backquotes begin there, and are meant to give a path or a name. Otherwise
// they are text like any other.
bool substitutes_command(std::string_view text, size_t at, Use use) {
  const bool quoted = text[at] == '`';
  if (!quoted && !text.substr(at).starts_with("$(")) return false;
  const size_t start = at + (quoted ? 1 : 2);
  const size_t end = text.find(quoted ? '`' : ')', start);
  if (end == text.npos) return false;
  const std::string program = split(text.substr(start, end - start), ' ').front();
  const bool computes = !quoted && program.starts_with('(');
  return use == Use::path || computes || text.substr(0, at).ends_with('/') ||
         text.substr(end + 1).starts_with('/') ||
         is_one_of(
             "basename cat date dirname expr find getconf git head hostname jq logname ls mktemp "
             "nproc "
             "nvidia-smi pwd python python3 readlink realpath scontrol seq shuf sinfo squeue tail "
             "uname uuidgen wc which whoami",
             program);
}

// The job's own directory may have any name, and is in the paths that `render --json` prints.
size_t own_prefix(std::string_view text, const fs::path& directory, Use use) {
  const std::string own =
      use == Use::fixed ? directory.native() : escape_variables(directory.native());
  const bool inside =
      text.starts_with(own) && (text.size() == own.size() || text[own.size()] == '/');
  return inside ? own.size() : 0;
}

std::optional<std::string> home_of(const std::string& user) {
  passwd entry{};
  passwd* found = nullptr;
  std::string buffer(size_t{16} << 10, '\0');
  ::getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr ? std::optional(found->pw_dir) : std::nullopt;
}

class Expander {
 public:
  // With no environment, every variable is taken to be set.
  Expander(fs::path directory, const Environment* environment)
      : directory_(std::move(directory)), start_(directory_), all_set_(environment == nullptr) {
    if (environment != nullptr) values_ = *environment;
  }

  void learn(const Node& job) {
    hooked_ = job.find("setup") != nullptr || job.find("modules") != nullptr;
    if (const Node* const setup = job.find("setup")) learn_exports(*setup);
    learn_names(job);
    for (const char* section : {"roles", "node_setup"}) {
      if (job.find(section) == nullptr) continue;
      for (const Node& keys : job.find(section)->children) learn_names(keys);
    }
    if (const Node* const workdir = job.find("workdir")) start_ /= value_here(workdir->text);
  }

  void apply(std::string& text, const Node& node, Use use) {
    if (text.starts_with(literal_mark)) {
      // A path is stored whole, for it is looked at before it is expanded.
      if (use == Use::path || use == Use::fixed) text.erase(0, literal_mark.size());
      return;
    }
    const size_t own = own_prefix(text, directory_, use);
    const std::string_view rest = std::string_view(text).substr(own);
    if (use == Use::fixed) return require_fixed(rest, node);
    std::error_code ignored;
    // A mistaken job may have made a "$NAME" here, so only the whole name of a real place counts.
    if (use == Use::path && text.starts_with('/') && has_shell_syntax(rest, use) &&
        fs::exists(text, ignored)) {
      return;
    }
    text = text.substr(0, own) + with_braces(rest, node, use);
    if (use == Use::value && !node.key.empty()) values_[node.key] = value_here(text);
    if (use == Use::argument) require_plain_argument(text, node);
  }

 private:
  void learn_exports(const Node& setup) {
    for (const Node& line : setup.children) learn_exports(line);
    for (const auto& [offset, words] : simple_commands(setup.text)) {
      if (words[0] != "export") continue;
      for (const std::string& word : words) setup_names_.insert(word.substr(0, word.find('=')));
    }
  }

  void learn_names(const Node& keys) {
    for (const char* section : {"env", "secrets"}) {
      if (keys.find(section) == nullptr) continue;
      for (const Node& variable : keys.find(section)->children) names_.insert(variable.key);
    }
  }

  // Empty if only the nodes know it. Or if it is long: each variable can double the one above.
  std::string value_here(const std::string& text) const {
    constexpr size_t longest_path = 4096;
    try {
      std::string value = text.size() <= longest_path ? expand(text, values_) : "";
      return value.size() <= longest_path ? value : "";
    } catch (const InputError&) {
      return "";
    }
  }

  [[noreturn]] static void refuse(const Node& node, const std::string& cause) {
    node.location.refuse("{}; if it is meant as it stands, put {} at the start of the text", cause,
                         literal_mark);
  }

  static void require_fixed(std::string_view text, const Node& node) {
    // A login has its own rules, and is not to be shown.
    const size_t scheme = text.find("://");
    const size_t at =
        text.substr(0, text.find('/', scheme == text.npos ? 0 : scheme + 3)).rfind('@');
    if (at != text.npos) text.remove_prefix(at + 1);
    // What follows a bucket's or an export's colon is its mount.
    if (text.starts_with("s3://") || text.starts_with("nfs://")) {
      text.remove_prefix(scheme + 3);
      text = text.substr(0, text.find(':'));
    }
    if (text.find("${") != text.npos || has_shell_syntax(text, Use::value)) {
      node.location.refuse("{} is used as it stands: neither variables nor ~ expand there",
                           quote(text));
    }
  }

  std::string with_braces(std::string_view text, const Node& node, Use use) const {
    std::string result;
    // A sentence may quote a command.
    const bool one_word = use == Use::path || text.find(' ') > text.find_first_of("$`");
    const bool sentence = use != Use::path && text.find(' ') != text.npos;
    for (size_t at = 0; at < text.size();) {
      const std::string_view rest = text.substr(at);
      const char before = at == 0 ? '\0' : text[at - 1];
      size_t length = 1;
      std::optional<std::string> instead;
      if (rest.starts_with("$$")) {
        length = std::min(rest.find_first_not_of('$'), rest.size());
      } else if (rest.starts_with("${")) {
        length = std::min(rest.find('}'), rest.size() - 1) + 1;
        require_plain_default(rest.substr(0, length), node);
      } else if (one_word && substitutes_command(text, at, use)) {
        refuse(node, "no shell runs the command in " + quote(text) +
                         "; export its result from setup, and use that variable");
      } else if (rest[0] == '$' && name_length(rest.substr(1, 1)) > 0) {
        length += name_length(rest.substr(1));
        instead = variable(std::string(rest.substr(1, length - 1)), before, rest.substr(length),
                           sentence && !rest.substr(length).starts_with('/'), node, use);
      } else if (rest[0] == '~' &&
                 (at == 0 || (rest.starts_with("~/") && use != Use::path &&
                              (before == '=' || (before == ':' && use == Use::value))))) {
        const std::string user(rest.substr(1, rest.find_first_of("/:") - 1));
        instead = home(user, rest.size() > user.size() + 1, node, use);
        if (instead) length += user.size();
      } else if (use == Use::path && (rest[0] == '*' || rest[0] == '?')) {
        refuse(node, "a path names one place, and no shell expands the pattern " + quote(text));
      }
      result += instead ? *instead : std::string(rest.substr(0, length));
      at += length;
    }
    return result;
  }

  static void require_plain_default(std::string_view reference, const Node& node) {
    const size_t dash = reference.find(":-");
    if (dash == reference.npos) return;
    const std::string_view fallback = reference.substr(dash + 2);
    if (has_shell_syntax(fallback, Use::value)) {
      refuse(node, "nothing expands in the default of " + quote(reference));
    }
  }

  // Returns the ${VAR} for $VAR, or nothing if it is ordinary text with a $ in it.
  std::optional<std::string> variable(const std::string& name, char before, std::string_view after,
                                      bool in_sentence, const Node& node, Use use) const {
    // As in `PYTHONPATH: src:$PYTHONPATH`, which is also meant for when there is none.
    if (use == Use::value && name == node.key) return "${" + name + ":-}";
    const bool capitals = name.size() > 1 && std::ranges::none_of(name, [](unsigned char c) {
                            return std::islower(c);
                          });
    const bool on_nodes =
        name.starts_with("SGANG_") || name.starts_with("SLURM") ||
        is_one_of("RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE NODE_RANK MASTER_ADDR MASTER_PORT",
                  name);
    // The dynamic loader's own.
    if (node.key.starts_with("LD_") && is_one_of("ORIGIN LIB PLATFORM", name)) return std::nullopt;
    // In a sentence, it is more likely text than something that `setup` exports unseen.
    const bool from_setup = (hooked_ && capitals && !in_sentence) || setup_names_.contains(name);
    if (all_set_ || on_nodes || values_.contains(name) || names_.contains(name) || from_setup) {
      return "${" + name + "}";
    }
    const bool whole_part = after.starts_with('/') ||
                            (before == '/' && !in_sentence && name.size() > 1) ||
                            (after.empty() && (before == '\0' || before == '/' || before == '='));
    if (!capitals && !whole_part && use != Use::path) return std::nullopt;
    refuse(node,
           fmt::format("${0} is not set; write ${{{0}}}, with braces, for a variable that only "
                       "the nodes have",
                       name));
  }

  // Returns the home directory for ~USER, or nothing for other text, such as Hydra's ~key.
  static std::optional<std::string> home(const std::string& user, bool has_more, const Node& node,
                                         Use use) {
    if (user.empty()) return "${HOME}";
    if (!has_more && use != Use::path) return std::nullopt;
    if (const auto found = home_of(user)) return escape_variables(*found);
    if (use == Use::path)
      refuse(node, "there is no user " + quote(user) + ", whose home this would be");
    return std::nullopt;
  }

  void require_plain_argument(const std::string& text, const Node& node) const {
    if (is_shell_operator(text)) {
      refuse(node, "no shell sees a list, so the program would get " + quote(text) +
                       " as an argument; write the command as one line");
    }
    // A shell too leaves a pattern that matches nothing.
    if (!looks_like_pattern(text) || !matches_files(value_here(text))) return;
    refuse(node, "no shell sees a list, so the program would get " + quote(text) +
                     " and not the files that it matches; write the command as one line");
  }

  bool matches_files(const std::string& pattern) const {
    std::error_code ignored;
    if (pattern.empty() || fs::exists(start_ / pattern, ignored)) return false;
    std::string start;
    for (const char c : start_.native()) start += c == '/' ? "/" : std::string{'\\', c};
    glob_t found{};
    const int status = ::glob((fs::path(start) / pattern).c_str(), GLOB_NOSORT, nullptr, &found);
    ::globfree(&found);
    return status == 0;
  }

  fs::path directory_;
  fs::path start_;  // of the ranks
  bool all_set_;
  bool hooked_ = false;  // `setup` may export anything
  Environment values_;
  std::set<std::string> setup_names_;
  std::set<std::string> names_;  // of the job's own variables
};

}  // namespace

void apply_shell_expansion(Node& job, const fs::path& directory, const Environment& environment) {
  Expander expander(directory, &environment);
  expander.learn(job);
  TextWalker(std::bind_front(&Expander::apply, &expander)).job(job);
  expand_option_paths(job, directory, environment);
}

void apply_shell_expansion_to_site(Node& site, const fs::path& directory) {
  Expander expander(directory, nullptr);
  TextWalker(std::bind_front(&Expander::apply, &expander)).site(site);
}

void keep_literal(Node& job, const fs::path& directory) {
  TextWalker([&](std::string& text, const Node&, Use use) {
    const std::string_view rest = std::string_view(text).substr(own_prefix(text, directory, use));
    if (use != Use::fixed && has_shell_syntax(rest, use)) text.insert(0, literal_mark);
  }).job(job);
}

std::vector<std::string> literal_words(const std::vector<std::string>& words) {
  const std::vector<bool> code = find_code(words, false);
  std::vector<std::string> items;
  items.reserve(words.size());
  for (size_t i = 0; i < words.size(); ++i) {
    items.push_back(escape_variables(words[i]));
    if (!code[i] && has_shell_syntax(items[i], Use::argument)) items[i].insert(0, literal_mark);
  }
  return items;
}

}  // namespace sgang::spec
