#include "launcher/import/sbatch/secrets.h"

#include <algorithm>
#include <cctype>
#include <optional>

#include "base/text.h"
#include "launcher/import/sbatch/names.h"
#include "launcher/job/word_list.h"
#include "launcher/jobfile/checks/secret_values.h"
#include "launcher/jobfile/keys/secret_keys.h"

namespace sgang::import::sbatch {
namespace {

constexpr size_t longest_secret = 4096;

bool is_token_part(char c) { return is_name_part(c) || c == '-'; }

// As opposed to a word or a number, such as the value of PAD_TOKEN or SORT_KEY.
bool looks_random(std::string_view value) {
  return value.size() >= 16 && value.find_first_of(" .") == value.npos &&
         value.find_first_of("0123456789") != value.npos &&
         std::ranges::any_of(value, [](unsigned char c) { return std::isalpha(c) != 0; });
}

bool is_secret_value(const std::string& name, std::string_view value) {
  if (value.empty() || value.find_first_of("$`~.<(-") == 0 ||
      spec::is_one_of("0 1 dummy empty false no none null true yes", lower(value))) {
    return false;
  }
  // A key in base64 may begin with a slash too.
  if (value.starts_with('/') &&
      (value.find_first_of("._-") != value.npos || !looks_random(value))) {
    return false;
  }
  const std::string last = name.substr(name.rfind('_') + 1);
  return spec::is_well_known_secret(name) || spec::is_one_of("PASSWD APIKEY", last) ||
         (spec::is_one_of("TOKEN KEY PASS CREDENTIALS", last) && looks_random(value));
}

// The variable for a token whose own form says what it is, or empty.
std::string variable_by_form(std::string_view word) {
  const auto is = [&](std::string_view start, size_t least) {
    return word.starts_with(start) && word.size() >= least &&
           std::all_of(word.end() - 20, word.end(),
                       [](unsigned char c) { return std::isalnum(c); });
  };
  if (is("hf_", 33)) return "HF_TOKEN";
  if (is("ghp_", 34) || is("github_pat_", 50)) return "GITHUB_TOKEN";
  return word.starts_with("sk-") && word.size() >= 40 && looks_random(word) ? "API_KEY" : "";
}

class Redactor {
 public:
  explicit Redactor(std::string_view script) : script_(script) {}

  Redacted run() {
    // The second pass finds a value where it stands above the line that says what it is.
    pass();
    pass();
    return std::move(result_);
  }

 private:
  void pass() {
    result_ = {};
    line_ = 1;
    bool after_login = false;
    for (at_ = 0; at_ < script_.size();) {
      const size_t start = at_;
      size_t end = start;
      while (end < script_.size() && is_token_part(script_[end])) ++end;
      const std::string_view word = script_.substr(start, end - start);
      if (word.empty()) {
        if (script_[at_] == '\n') after_login = false;
        script_.substr(at_).starts_with("://") ? login_in_url() : copy(1);
      } else if (const auto known = names_.find(word); known != names_.end() && word.size() >= 8) {
        replace(known->second, word.size());
      } else if (const std::string name = variable_by_form(word); !name.empty()) {
        replace(name, word.size());
      } else if (after_login && word.size() >= 32 && looks_random(word)) {
        replace("WANDB_API_KEY", word.size());
      } else {
        after_login |= word == "login" && script_.substr(0, start).ends_with("wandb ");
        copy(word.size());
        value_of(word);
      }
    }
  }

  // As in NAME=VALUE, ${NAME:-VALUE} and --name VALUE.
  void value_of(std::string_view word) {
    const std::string_view rest = script_.substr(at_);
    const bool is_default = rest.starts_with(":-") || rest.starts_with(":=");
    const bool follows = rest.starts_with('=') || (word.starts_with("--") && rest.starts_with(' '));
    if (!is_default && !follows) return;
    const size_t mark = is_default ? 2 : 1;
    std::string_view value = rest.substr(mark);
    const bool quoted = value.starts_with('"') || value.starts_with('\'');
    const std::string name =
        spec::as_variable_name(word.substr(std::min(word.find_first_not_of('-'), word.size())));
    if (!is_secret_value(name, "0123456789abcdef")) return;
    value = value.substr(quoted ? 1 : 0, longest_secret);
    const std::string ends = quoted ? std::string{rest[mark], '\n'} : " \t\n\"';&|,)}\\";
    value = value.substr(0, value.find_first_of(ends));
    if (value.starts_with(' ') || !is_secret_value(name, value)) return;
    copy(mark + (quoted ? 1 : 0));
    replace(name, value.size());
  }

  void login_in_url() {
    copy(3);
    const std::string_view rest = script_.substr(at_);
    const std::string_view authority = rest.substr(0, rest.find_first_of("/ \n\"'"));
    const size_t end = authority.rfind('@');
    const size_t colon = authority.find(':');
    if (end == authority.npos || colon >= end - 1 || authority[colon + 1] == '$' ||
        authority.substr(end).starts_with("@sha256:")) {
      return;
    }
    copy(colon + 1);
    replace("URL_PASSWORD", end - colon - 1);
  }

  void copy(size_t length) {
    const std::string_view text = script_.substr(at_, length);
    line_ += static_cast<int>(std::ranges::count(text, '\n'));
    result_.text += text;
    at_ += text.size();
  }

  void replace(const std::string& wanted, size_t length) {
    const auto [entry, is_new] =
        names_.try_emplace(std::string(script_.substr(at_, length)), wanted);
    if (is_new && uses_[wanted]++ > 0) entry->second += fmt::format("_{}", uses_[wanted]);
    at_ += length;
    const bool in_single_quotes =
        result_.text.ends_with('\'') && script_.substr(at_).starts_with('\'');
    if (in_single_quotes) {
      result_.text.pop_back();
      ++at_;
    }
    const char* const quotes = in_single_quotes ? "\"" : "";
    result_.text += fmt::format("{0}${{{1}}}{0}", quotes, entry->second);
    result_.variables.try_emplace(entry->second, line_);
  }

  std::string_view script_;
  size_t at_ = 0;
  int line_ = 1;
  Redacted result_;
  std::map<std::string, std::string, std::less<>> names_;  // by value
  std::map<std::string, int> uses_;                        // how many values want each name
};

}  // namespace

Redacted without_secrets(std::string_view script) { return Redactor(script).run(); }

}  // namespace sgang::import::sbatch
