#pragma once

// A shell's status is that of its last command, so `train | tee log` and `train; echo done` hide a
// crash. `set -eo pipefail` is no cure: it fails `yes | x`, and skips what should run after a
// crash. So the text gets notes, which leave its commands, $? and PIPESTATUS as they are, and only
// change a final status of 0. What cannot be given them safely is left alone.

#include <string>
#include <vector>

namespace sgang::spec {

// For bash. A script that can hide nothing stays as it is, and every line keeps its number.
// A hook is not there to run a program, so in one an unknown command counts only before a pipe.
std::string with_status_checks(const std::string& script, bool is_hook = false);

// The same for the script of a command such as `sh -c SCRIPT`. A script that is too long for one
// argument is passed as several. In an image that has no bash, sh is started in its place, so there
// the script is also passed as it was written.
std::vector<std::string> checked_shell_call(std::vector<std::string> words, bool in_image = false);

}  // namespace sgang::spec
