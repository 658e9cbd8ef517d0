#include "launcher/command/shell_values.h"

#include <algorithm>
#include <cctype>

#include "base/file.h"
#include "base/text.h"

namespace sgang::spec {
namespace {

std::vector<std::string> words_in(std::string_view text) {
  std::vector<std::string> words;
  for (ShellToken& token : shell_tokens(text).tokens) {
    if (token.kind == ShellToken::Kind::word) words.push_back(std::move(token.word.text));
  }
  return words;
}

}  // namespace

bool describes_place(std::string_view variable) {
  return is_one_of(
      "SLURM* SGANG_* PET_* PMI_* PMIX_* OMPI_COMM_WORLD_* TORCHELASTIC_* RANK WORLD_SIZE "
      "LOCAL_RANK LOCAL_SIZE LOCAL_WORLD_SIZE NODE_RANK GROUP_RANK GROUP_WORLD_SIZE ROLE_NAME "
      "ROLE_RANK ROLE_WORLD_SIZE CROSS_RANK CROSS_SIZE MASTER_ADDR MASTER_PORT TF_CONFIG "
      "HOROVOD_RANK HOROVOD_SIZE HOROVOD_LOCAL_* HOROVOD_CROSS_* JAX_COORDINATOR_ADDRESS "
      "JAX_LOCAL_DEVICE_IDS CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES "
      "GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK",
      variable);
}

std::vector<std::string> ShellValues::expand(const ShellWord& word, std::string_view script) {
  bool is_list = false;
  std::string text = substitute(word, is_list);
  const bool quoted = script.substr(word.offset, word.end - word.offset).find('"') != script.npos;
  if (text == word.text || (quoted && !is_list)) return {std::move(text)};
  return words_in(text);
}

std::optional<std::string> ShellValues::assign(const ShellWord& word) {
  const size_t equals = word.text.find('=');
  if (equals == std::string::npos || equals == 0) return std::nullopt;
  const bool adds = word.text[equals - 1] == '+';
  std::string name = word.text.substr(0, equals - (adds ? 1 : 0));
  if (!is_variable_name(name)) return std::nullopt;
  bool is_list = false;
  std::string text = substitute(word, is_list).substr(equals + 1);
  if (text.starts_with('(') && text.ends_with(')')) text = " " + text.substr(1, text.size() - 2);
  if (adds) {
    values_[name] += text;
  } else {
    values_[name] = std::move(text);
  }
  return name;
}

std::string ShellValues::substitute(const ShellWord& word, bool& is_list) {
  std::string text;
  size_t copied = 0;
  for (const auto& [start, length] : word.expansions) {
    if (start < copied) continue;
    const auto known = value(std::string_view(word.text).substr(start, length), is_list);
    if (!known) continue;
    text.append(word.text, copied, start - copied).append(*known);
    copied = start + length;
  }
  return text.append(word.text, copied);
}

std::optional<std::string> ShellValues::value(std::string_view expansion, bool& is_list) {
  if (allowance_ == 0) return std::nullopt;
  if (const std::string_view script = substituted_script(expansion); !script.empty())
    return output_of(script);
  if (!expansion.starts_with('$') || expansion.size() < 2) return std::nullopt;
  const bool braces = expansion[1] == '{' && expansion.ends_with('}');
  const std::string_view inside =
      braces ? expansion.substr(2, expansion.size() - 3) : expansion.substr(1);
  const auto name_end = std::ranges::find_if(
      inside, [](unsigned char c) { return std::isalnum(c) == 0 && c != '_' && c != '@'; });
  const std::string name(inside.begin(), name_end);
  std::string_view rest = inside.substr(name.size());
  if (rest == "[@]" || rest == "[*]" || inside == "@" || inside == "*") {
    is_list = true;
    rest = {};
  }

  std::optional<std::string> found;
  bool unset = false;
  if (name == "0" || name == "BASH_SOURCE") {
    if (!arguments.script.empty()) found = arguments.script;
  } else if (const auto index = to_number<size_t>(name); index || inside == "@" || inside == "*") {
    if (!arguments.words) return std::nullopt;
    found.emplace();
    for (size_t i = 1; i <= arguments.words->size(); ++i) {
      if (!index) *found += quote_for_bash((*arguments.words)[i - 1]) + " ";
      if (index == i) found = (*arguments.words)[i - 1];
    }
  } else if (const auto entry = values_.find(name); entry != values_.end()) {
    found = entry->second;
  } else {
    unset = complete_ && !describes_place(name);
  }

  if (rest.starts_with(':')) rest.remove_prefix(1);
  if (rest.starts_with('-') || rest.starts_with('=')) {
    if (unset || found == "") found = join(words_in(rest.substr(1)), " ");
  } else if (!rest.empty()) {
    return std::nullopt;
  }
  if (found) allowance_ -= std::min(allowance_, found->size());
  return found;
}

// For the ways in which a script finds its own folder, or a program.
std::optional<std::string> ShellValues::output_of(std::string_view script) const {
  const auto has = [&](std::string_view text) { return script.find(text) != script.npos; };
  if (has("dirname") && (has("$0") || has("BASH_SOURCE")) && !has("..") &&
      !arguments.script.empty())
    return (fs::path(".") / arguments.script).parent_path();
  const std::vector<std::string> words = words_in(script);
  if (words.size() > 1 && words.size() < 4 && is_one_of("which command type", words[0]))
    return words.back();
  return std::nullopt;
}

}  // namespace sgang::spec
