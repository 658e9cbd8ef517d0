#pragma once

#include "launcher/cli/run_arguments.h"

namespace sgang::cli {

// `sgang run FILE`: a job with a supervisor and a record.
int run_job(RunArguments run);

// `sgang run COMMAND`: becomes srun, with `sgang task` before the command.
// With a --sgang-job that needs a supervisor, it is run_job().
int run_step(RunArguments run);

// srun would take a word that is only a colon for the start of another component.
std::string escape_colon(const std::string& word);
std::string unescape_colon(const std::string& word);

}  // namespace sgang::cli
