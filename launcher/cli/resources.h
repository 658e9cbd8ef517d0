#pragma once

// What is done at submission about a job's secrets, volumes, code and images.

#include "launcher/jobfile/job_file.h"
#include "launcher/store/owner.h"

namespace sgang::cli {

// For `validate` and `render`, which need none of them: warns of what cannot be found here.
void warn_of_resources(const spec::JobFile& file);
// Refuses what the nodes will not find either, and warns of the rest.
void require_resources(const spec::JobFile& file);
// Warns of data that earlier runs have not copied back, unless the `next` run will send it.
void warn_of_unsent_data(const std::string& name, const store::Owner& owner,
                         const spec::JobSpec& next = {});
// For a launch with no supervisor, which `way` names.
void require_unsupervised(const spec::JobFile& file, const std::string& way);

// Puts the values of the job's secrets, and no other's, where what this process starts finds them.
void carry_secrets(const spec::JobSpec& job);

// Takes the snapshot of the job's code, if it has any.
void freeze_code(spec::JobSpec& job, const yaml::Location& where);
// For a job that was not submitted after all.
void discard_snapshot(const spec::JobSpec& job);

}  // namespace sgang::cli
