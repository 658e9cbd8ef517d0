#include "launcher/jobfile/checks/secret_uses.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>
#include <utility>

#include "base/text.h"
#include "launcher/command/shell_script.h"
#include "launcher/command/slurm_paths.h"
#include "launcher/job/secrets.h"
#include "launcher/jobfile/checks/secret_values.h"

namespace sgang::spec {
namespace {

constexpr int deepest_script = 8;

// One that is written out, and not a variable.
bool has_url_password(std::string_view text) {
  for (size_t at = 0; (at = text.find("://", at)) != text.npos;) {
    at += 3;
    const std::string_view authority = text.substr(at, text.find_first_of("/ \n\"'", at) - at);
    const size_t end = authority.rfind('@');
    const size_t colon = authority.find(':');
    if (end != text.npos && colon < end && colon + 1 < end && authority[colon + 1] != '$' &&
        !authority.substr(end).starts_with("@sha256:")) {
      return true;
    }
  }
  return false;
}

class SecretTracer {
 public:
  SecretTracer(const JobFile& file, const SecretValues& values) : file_(file), values_(values) {}
  // It also knows the secrets that `outer` does.
  explicit SecretTracer(const SecretTracer* outer)
      : file_(outer->file_), values_(outer->values_), outer_(outer) {}

  // The variable that it comes from is inherited, as any other is.
  void add_source(const Secret& secret) {
    if (!secret.variable.empty() && !secret.value) secrets_.insert(secret.variable);
    if (!secret.file.empty()) files_.insert(std::string(program_name(secret.file)));
  }

  void add_files(const Volume& volume) {
    for (const VolumeFile& one : volume.files) {
      if (one.secret.empty()) continue;
      add_source(one.secret);
      mounted_.insert((fs::path(volume.mount) / one.name).native());
      if (volume.sub_path == one.name) mounted_.insert(volume.mount);
    }
  }

  void add(const SecretVariables& secrets, const Variables& env) {
    for (const auto& [name, secret] : secrets) {
      secrets_.insert(name);
      add_source(secret);
    }
    for (const auto& [name, value] : env) {
      if (value && (!secret_in(*value).empty() || has_url_password(*value))) secrets_.insert(name);
      if (value && is_secret_file(*value)) add_path_variable(name);
    }
  }

  bool knows_more() const { return !secrets_.empty() || !files_.empty(); }

  // Checks the items of a command list, in which sgang expands ${VAR}.
  void check_list(const std::vector<std::string>& words, const std::string& key) const {
    const auto call = find_shell_call(words);
    for (size_t i = 0; i < words.size(); ++i) {
      if (const std::string name = secret_in(words[i]); !name.empty()) refuse(key, name);
      if (has_url_password(words[i])) refuse_url(key);
      check_written_out(words[i], key);
      if (call && i == call->script) check_script(without_escapes(words[i]), key);
    }
  }

  void check_script(std::string_view script, const std::string& key) const {
    SecretTracer(this).follow(script, key, 0);
  }

  // For text that is itself an argument, as a command's script is to bash.
  void check_written_out(std::string_view text, const std::string& key) const {
    if (const auto name = values_.name_of_one_in(text)) refuse_value(key, *name);
    const auto in_name = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
    for (size_t at = 0; (at = text.find('=', at)) != text.npos; ++at) {
      size_t start = at;
      while (start > 0 && in_name(text[start - 1])) --start;
      const std::string name(text.substr(start, at - start));
      if (!is_secret(name) || (start > 0 && text[start - 1] == '-')) continue;
      std::string_view value = text.substr(at + 1);
      if (value.starts_with('"') || value.starts_with('\'')) value.remove_prefix(1);
      value = value.substr(0, value.find_first_of(" \n\"';&|"));
      if (value.empty() || !in_name(value[0]) ||
          is_one_of("0 1 dummy empty false no none null true yes", lower(value)))
        continue;
      refuse_value(key, name);
    }
  }

  // What `setup` exports reaches the ranks and the other hooks.
  void follow(std::string_view script, const std::string& key, int depth) {
    if (depth > deepest_script || script.empty()) return;
    std::string piped;  // the secret that the commands so far in a pipeline print
    for_each_command(
        parse_script(script).body, [&](const ShellCommand& command, const Pipeline& line) {
          if (command.kind == ShellCommand::Kind::function && !command.words.empty() &&
              !command.body.empty()) {
            const Pipeline& body = command.body[0];
            functions_[command.words[0].text] =
                script.substr(body.offset(), body.end() - body.offset());
          }
          follow_command(command, key, depth);
          // A loop's `read` takes what the loop is given.
          const std::string own = secret_given_to(command);
          const std::string input = own.empty() && &command != line.commands.data() ? piped : own;
          follow_input(command, input, key);
          piped = secret_printed_by(command, input);
        });
  }

 private:
  bool is_secret(const std::string& name) const {
    return secrets_.contains(name) ||
           (outer_ != nullptr ? outer_->is_secret(name) : is_well_known_secret(name));
  }
  bool is_secret_file(std::string_view path) const {
    return files_.contains(program_name(path)) || mounted_.contains(path) ||
           (outer_ != nullptr && outer_->is_secret_file(path));
  }

  void add_path_variable(const std::string& name) {
    mounted_.insert({"$" + name, "${" + name + "}"});
  }

  // On its standard input, by a redirection.
  std::string secret_given_to(const ShellCommand& command, int depth = 0) const {
    for (const auto& [how, target] : command.redirections) {
      if (how == "<" && is_secret_file(target.text)) return "in " + target.text;
      if (how != "<<<") continue;
      if (std::string name = secret_in(target, depth); !name.empty()) return name;
    }
    return "";
  }

  std::string secret_printed_by(const ShellCommand& command, const std::string& input,
                                int depth = 0) const {
    const std::string_view program = command.program();
    const bool filters = is_one_of("awk base64 cat cut grep head jq sed tail tee tr", program);
    for (const ShellWord& word : command.words) {
      if (program == "printenv" && is_secret(word.text)) return word.text;
      if (filters && is_secret_file(word.text)) return "in " + word.text;
      if (!is_one_of("echo printf", program)) continue;
      if (std::string name = secret_in(word, depth); !name.empty()) return name;
    }
    // With no program, it is $(<file).
    return filters || command.words.empty() ? input : "";
  }

  void follow_input(const ShellCommand& command, const std::string& input, const std::string& key) {
    if (input.empty()) return;
    if (is_one_of("parallel xargs", command.program())) refuse(key, input);
    const auto take = [&](const ShellCommand& reader, const auto&...) {
      if (!is_one_of("mapfile read readarray", reader.program())) return;
      for (const ShellWord& word : reader.words) secrets_.insert(word.text);
      if (reader.words.back().text.starts_with('-') || reader.words.size() == 1) {
        secrets_.insert("REPLY");
      }
    };
    take(command);
    for_each_command(command.body, take);
  }

  // The shell's own ways of giving a word of `command` another name.
  void follow_word(const ShellCommand& command, size_t index, const std::string& key, int depth) {
    const std::vector<ShellWord>& words = command.words;
    const auto as_parameter = [&](size_t number, bool shifts) {
      secrets_.insert({"@", "*"});
      for (size_t i = shifts ? 1 : number; i <= number; ++i) secrets_.insert(std::to_string(i));
    };
    if (command.kind == ShellCommand::Kind::compound && index > 1) {
      secrets_.insert(words[0].text);
    } else if (command.program() == "printf" && index > 2 && words[1].text == "-v") {
      secrets_.insert(words[2].text);
    } else if (command.program() == "set") {
      as_parameter(index, true);
    } else if (const auto function = functions_.find(command.program());
               function != functions_.end() && followed_.emplace(function->first, index).second) {
      const std::string body = function->second;
      const std::set<std::string> before = secrets_;
      as_parameter(index, body.find("shift") != body.npos);
      follow(body, key, depth + 1);
      std::erase_if(secrets_, [&](const std::string& name) {
        return !is_variable_name(name) && !before.contains(name);
      });
    }
  }

  static std::string without_escapes(std::string text) {
    for (size_t at = 0; (at = text.find("$${", at)) != std::string::npos; at += 3) text[at] = '\1';
    std::erase(text, '\1');
    return text;
  }

  std::string secret_in(const std::string& text) const {
    for (const std::string& name : variables_in(text)) {
      if (is_secret(name)) return name;
    }
    return "";
  }

  // Not ${#NAME} or ${NAME:+set}, which tell only of its length or that it is there.
  std::string secret_in(const ShellWord& word, int depth = 0) const {
    for (const std::string_view text : word.expansion_texts()) {
      if (text.starts_with("$'") || text.starts_with("<(") || text.starts_with(">(")) continue;
      for (size_t at = 0; (at = text.find('$', at)) != text.npos;) {
        const bool braces = text.substr(++at).starts_with('{');
        const size_t start = at += static_cast<size_t>(braces);
        while (at < text.size() &&
               (std::isalnum(static_cast<unsigned char>(text[at])) != 0 || text[at] == '_'))
          ++at;
        if (at == start && text.substr(at).find_first_of("@*") == 0) ++at;
        const std::string name(text.substr(start, at - start));
        const bool only_asks =
            braces && (text.substr(at).starts_with(":+") || text.substr(at).starts_with('+'));
        if (is_secret(name) && !only_asks) return name;
      }
      if (depth > deepest_script) continue;
      // As in $(cat token) and $(printenv TOKEN).
      for (const Pipeline& line : parse_script(substituted_script(text)).body) {
        std::string printed;
        for (const ShellCommand& command : line.commands) {
          const std::string own = secret_given_to(command, depth + 1);
          printed = secret_printed_by(command, own.empty() ? printed : own, depth + 1);
        }
        if (!printed.empty()) return printed;
      }
    }
    return "";
  }

  void follow_command(const ShellCommand& command, const std::string& key, int depth) {
    const std::string_view program = command.program();
    const bool starts_program = !program.empty() && !functions_.contains(program) &&
                                (!is_builtin(program) || command.words[0].text != program ||
                                 (program == "command" && command.words.size() > 2));
    bool shown = false;  // the word is some program's argument
    const auto look_at = [&](const ShellWord& word, bool may_assign) {
      for (const std::string_view text : word.expansion_texts()) {
        follow(substituted_script(text), key, depth + 1);
      }
      const std::string name = secret_in(word);
      if (shown && !name.empty()) refuse(key, name);
      if (shown && has_url_password(word.text)) refuse_url(key);
      if (shown) check_written_out(word.text, key);
      const size_t equals = word.text.find_first_of("+[=");
      if (may_assign && !name.empty() && equals != std::string::npos) {
        secrets_.insert(word.text.substr(0, equals));
      }
      if (may_assign && equals != std::string::npos &&
          is_secret_file(word.text.substr(equals + 1))) {
        add_path_variable(word.text.substr(0, equals));
      }
      return !name.empty();
    };
    for (const ShellWord& word : command.prefix) {
      look_at(word, true);
      shown |= word.text == "env";
    }
    shown |= starts_program;
    for (size_t i = 0; i < command.words.size(); ++i) {
      if (look_at(command.words[i], is_one_of("declare export local readonly typeset", program))) {
        follow_word(command, i, key, depth);
      }
    }
    shown = false;
    for (const Redirection& redirection : command.redirections) look_at(redirection.target, false);
    if (program == "eval")
      follow(join(command.texts(), " ").substr(program.size()), key, depth + 1);
    if (const auto call = find_shell_call(command.texts())) {
      follow(command.words[call->script].text, key, depth + 1);
    }
  }

  [[noreturn]] void refuse(const std::string& key, const std::string& name) const {
    file_.where(key).refuse(
        "as an argument, the secret {} would show in the process list to every user of the node; "
        "have the program read it from its environment, a file or its standard input",
        is_variable_name(name) || name.size() > 2 ? name : "in $" + name);
  }

  [[noreturn]] void refuse_value(const std::string& key, const std::string& name) const {
    file_.where(key).refuse(
        "written out here, the value of {} would show in the process list to every user of the "
        "node; have the program read it from a variable that is listed under secrets",
        name);
  }

  [[noreturn]] void refuse_url(const std::string& key) const {
    file_.where(key).refuse(
        "as an argument, the password in this URL would show in the process list to every user of "
        "the node; give it under secrets, and have the program read that variable");
  }

  const JobFile& file_;
  const SecretValues& values_;
  const SecretTracer* outer_ = nullptr;
  std::set<std::string> secrets_;
  std::set<std::string, std::less<>> files_;    // by their names alone
  std::set<std::string, std::less<>> mounted_;  // whole paths, and variables that hold one
  std::map<std::string, std::string, std::less<>> functions_;  // with their bodies
  std::set<std::pair<std::string, size_t>> followed_;  // functions, and which argument was a secret
};

// `own` starts the paths of the role's keys.
void check_program(const JobSpec& job, const Role& role, const std::string& own,
                   const SecretTracer& tracer) {
  const Command& command = job.command_of(role);
  const std::string key = (role.command.empty() ? "" : own) + "command";
  tracer.check_script(command.script, key);
  tracer.check_written_out(command.script, key);
  tracer.check_list(command.arguments, key);
  std::vector<std::string> words = command.arguments;
  words.insert(words.end(), job.args_of(role).begin(), job.args_of(role).end());
  if (words.size() > command.arguments.size()) {
    tracer.check_list(words, (role.args.empty() ? "" : own) + "args");
  }
  tracer.check_list(job.image_of(role).args, (role.image.empty() ? "" : own) + "image");
}

}  // namespace

void require_hidden_secrets(const JobFile& file, const Environment& environment) {
  const JobSpec& job = file.job;
  const SecretValues values(job, environment);
  SecretTracer common(file, values);
  for (const Volume* volume : all_volumes(job)) {
    common.add_source(volume->bucket.secret_key);
    common.add_files(*volume);
  }
  for (const Image* image : all_images(job)) common.add_source(image->login.password);
  if (job.code) common.add_source(job.code->login.password);
  common.add(job.secrets, {});
  common.follow(job.setup, "setup", 0);
  common.add({}, job.env);
  common.check_script(job.node_setup, "node_setup");
  common.check_script(job.teardown, "teardown");
  for (const auto& [section, options] : {std::pair("slurm", &job.slurm), {"srun", &job.srun}}) {
    for (const auto& [name, value] : *options) {
      if (value && (has_url_password(*value) || values.name_of_one_in(*value)))
        common.check_list({escape_variables(*value)}, section);
    }
  }
  for (const auto& [name, value] : job.srun) {
    if (value && may_name_path(name)) common.check_list({*value}, "srun." + name);
  }
  bool checked_common = false;
  for (const Role& role : job.roles) {
    SecretTracer tracer(&common);
    tracer.add(role.secrets, role.env);
    const bool as_the_job =
        !tracer.knows_more() && role.command.empty() && role.args.empty() && role.image.empty();
    if (!as_the_job || !std::exchange(checked_common, true))
      check_program(job, role, "roles." + role.name + ".", tracer);
  }
  for (const SetupProgram& program : job.setup_programs) {
    SecretTracer tracer(&common);
    tracer.add(program.keys.secrets, program.keys.env);
    check_program({}, program.keys, "node_setup." + program.keys.name + ".", tracer);
  }
}

}  // namespace sgang::spec
