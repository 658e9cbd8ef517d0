#pragma once

// What the dialects share: the reading of options, and of the numbers in them.

#include <fmt/core.h>

#include "launcher/command/launchers.h"

namespace sgang::spec {

// Lists of options. An entry has an option's spellings between "|", the usual one first, without
// dashes and with "-" for "_". One that ends with "*" stands for all that begin so.
struct OptionSyntax {
  enum class Style : uint8_t {
    argparse,  // Python's, which takes any beginning of a name that fits one option
    exact,     // the same with whole names
    mpi,       // one dash or two, and several programs between ":"
  };

  Style style = Style::argparse;
  std::string_view flags;
  std::string_view values;
  std::string_view pairs;  // these take two
};

class LauncherReader {
 public:
  static constexpr int most = 1'000'000;

  LauncherReader(const std::vector<std::string>& command, const LauncherSetting& given,
                 Launcher& into)
      : setting(given), launcher(into), command_(command) {}

  // Fills in `options` and `target`. An option that is not in the syntax is unsupported.
  void read_options(const OptionSyntax& syntax);

  bool has(std::string_view name) const { return launcher.option(name) != nullptr; }
  bool is_known(std::string_view text) const;
  // Nothing if the option is not given, or its value is not known.
  std::optional<std::string> value(std::string_view name) const;
  // The same, and nothing with an error if it is no whole number from `least`.
  std::optional<int> number(std::string_view name, int least = 1);
  std::optional<int> number_in(std::string_view name, const std::string& text, int least = 1);
  // The text of the file that an option names. One that cannot be read becomes `unread_file`.
  std::optional<std::string> file(std::string_view name);

  // The first of the given options that is among `names` becomes `unsupported`.
  void leave_to_launcher(std::string_view names);
  // From entries such as OPTION=VARIABLE, and OPTION=VARIABLE=VALUE for a flag.
  void set_variables(std::string_view entries);
  void choose_start();
  // For a launcher that counts GPUs, in a command that sets their list. Before submission only: in
  // a rank the list may be Slurm's.
  void count_listed_gpus();

  template <typename... Args>
  void reject(fmt::format_string<Args...> cause, Args&&... args) {
    if (launcher.error.empty()) launcher.error = fmt::format(cause, std::forward<Args>(args)...);
  }

  const LauncherSetting& setting;
  Launcher& launcher;

 private:
  // Returns the position of the first word that is not an option.
  size_t read_run(const OptionSyntax& syntax, size_t at);
  size_t read_option(const OptionSyntax& syntax, size_t at);

  const std::vector<std::string>& command_;
};

}  // namespace sgang::spec
