#include "launcher/command/launch_count.h"

#include <algorithm>
#include <map>

namespace sgang::spec {
namespace {

// Counts up to two.
class LaunchCount {
 public:
  explicit LaunchCount(const LaunchingScript& script) : script_(script) {}

  int of(const std::vector<Pipeline>& body) {
    int most = 0;
    int in_branch = 0;
    for (size_t i = 0; i < body.size(); ++i) {
      if (i > 0 && starts_branch(script_.text, body[i - 1], body[i])) in_branch = 0;
      for (const ShellCommand& command : body[i].commands) in_branch += of(command);
      most = std::max(most, in_branch);
    }
    return std::min(most, 2);
  }

 private:
  int of(const ShellCommand& command) {
    if (command.kind == ShellCommand::Kind::simple) {
      if (script_.launches.contains(command.offset)) return 1;
      const auto function = functions_.find(command.program());
      return function == functions_.end() ? 0 : function->second;
    }
    const int inside = of(command.body);
    if (command.kind == ShellCommand::Kind::function) {
      if (!command.words.empty()) functions_[command.words[0].text] = inside;
      return 0;
    }
    const std::string_view text = std::string_view(script_.text).substr(command.offset);
    const bool loops = is_one_of("for until while", text.substr(0, text.find_first_of(" \t\n(")));
    return loops ? 2 * inside : inside;
  }

  const LaunchingScript& script_;
  std::map<std::string, int, std::less<>> functions_;
};

}  // namespace

bool launches_again(const LaunchingScript& script) {
  return LaunchCount(script).of(parse_script(script.text).body) > 1;
}

}  // namespace sgang::spec
