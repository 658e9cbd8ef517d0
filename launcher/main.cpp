#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/site_files.h"
#include "launcher/slurm/client.h"
#include "launcher/store/home.h"

int main(int argc, char** argv) {
  using namespace sgang;
  const auto fail = [](const std::string& message, int status) {
    std::fflush(stdout);
    log_line(message);
    return status;
  };
  try {
    process::sgang_program();
    store::set_site_home(cli::site_home);
    std::vector<std::string> arguments(argv + 1, argv + argc);
    const bool arena = cli::is_arena_line(arguments);
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arena || arguments[i].starts_with("--set=") || (i > 0 && arguments[i - 1] == "--set")) {
        cli::hide_password(argv[i + 1]);
      }
    }
    const int status = cli::main(std::move(arguments));
    if (std::fflush(stdout) != 0) throw_errno("cannot write the output");
    return status;
  } catch (const InputError& error) {
    return fail(error.what(), exit_bad_input);
  } catch (const slurm::Refusal& error) {
    return fail(error.what(), exit_failure);
  } catch (const std::exception& error) {
    return fail(fmt::format("sgang: {}", error.what()), exit_failure);
  }
}
