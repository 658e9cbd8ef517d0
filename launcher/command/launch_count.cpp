#include "launcher/command/launch_count.h"

#include <algorithm>
#include <map>

#include "launcher/command/launchers.h"

namespace sgang::spec {
namespace {

// Counts up to two.
class LaunchCount {
 public:
  explicit LaunchCount(std::string_view script) : script_(script) {}

  int of(const std::vector<Pipeline>& body) {
    int most = 0;
    int in_branch = 0;
    for (size_t i = 0; i < body.size(); ++i) {
      if (i > 0 && starts_branch(body[i - 1].end(), body[i].offset())) in_branch = 0;
      for (const ShellCommand& command : body[i].commands) in_branch += of(command);
      most = std::max(most, in_branch);
    }
    return std::min(most, 2);
  }

 private:
  int of(const ShellCommand& command) {
    if (command.kind == ShellCommand::Kind::simple) {
      if (const auto launcher = find_launcher(command.texts())) return !launcher->target.empty();
      const auto function = functions_.find(command.program());
      return function == functions_.end() ? 0 : function->second;
    }
    const int inside = of(command.body);
    if (command.kind == ShellCommand::Kind::function) {
      if (!command.words.empty()) functions_[command.words[0].text] = inside;
      return 0;
    }
    const std::string_view text = script_.substr(command.offset);
    const bool loops = is_one_of("for until while", text.substr(0, text.find_first_of(" \t\n(")));
    return loops ? 2 * inside : inside;
  }

  bool starts_branch(size_t from, size_t to) const {
    return std::ranges::any_of(
        shell_tokens(script_.substr(from, to - from)).tokens,
        [](const ShellToken& token) { return is_one_of("else elif ;;", token.word.text); });
  }

  std::string_view script_;
  std::map<std::string, int, std::less<>> functions_;
};

}  // namespace

bool launches_again(std::string_view script) {
  return LaunchCount(script).of(parse_script(script).body) > 1;
}

}  // namespace sgang::spec
