#pragma once

#include "launcher/import/tree.h"
#include "launcher/jobfile/job_file.h"

namespace sgang::import {

// By what it holds, as opposed to a job file or a manifest. Its name counts only where that is
// open.
bool is_batch_script(std::string_view bytes, const std::string& path);

struct ConvertedScript {
  std::string text;     // the job file, with the messages as comments
  Words messages;       // as "file:line:column: ..."
  size_t left_out = 0;  // how many of them are about something that the job file lacks
};

// The job is checked as if its file were in `directory`. Throws InputError if there is no job in
// the script, or bash could not read it.
ConvertedScript convert_batch_script(std::string_view bytes, const std::string& path,
                                     const fs::path& directory, spec::ReadOptions options);

}  // namespace sgang::import
