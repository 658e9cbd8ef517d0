#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/process/process.h"

namespace sgang::host {

struct Runtime {
  enum class Kind : uint8_t { host, apptainer, enroot };

  Kind kind = Kind::host;
  std::string program;
};

// What runs the image here. Throws InputError if nothing can, and the job may not do without it.
Runtime choose_runtime(const spec::Image& image, const process::Environment& environment);
bool may_use_enroot(const spec::Image& image);

// The file or directory that the ranks start from: the job's own, or the one fetched for it.
fs::path image_path(const spec::JobSpec& job, const spec::Image& image, const Runtime& runtime,
                    const process::Environment& environment);

// Unless it is there already. Throws Error.
void fetch_image(const spec::JobSpec& job, const spec::Image& image, const Runtime& runtime,
                 const process::Environment& environment);
void remove_fetched_images(const spec::JobSpec& job);

}  // namespace sgang::host
