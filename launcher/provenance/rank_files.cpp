#include "launcher/provenance/rank_files.h"

#include <unistd.h>

#include "launcher/host/tool.h"
#include "launcher/host/volumes.h"
#include "launcher/plan/task.h"

namespace sgang::provenance {

RankFiles::RankFiles(const spec::JobSpec& job, const spec::Role& role,
                     process::Environment environment)
    : job_(job),
      role_(role),
      environment_(std::move(environment)),
      start_(host::rank_directory(job, role, environment_)) {
  plan::apply_usable_env(job, environment_);
}

fs::path RankFiles::on_host(const fs::path& path) const {
  return host::host_path(job_, role_, path, environment_);
}

fs::file_type RankFiles::type_of(const fs::path& path) const {
  std::error_code ignored;
  return fs::status(on_host(path), ignored).type();
}

const std::set<std::string>& RankFiles::names_in(const fs::path& directory) {
  const auto [listing, is_new] = listings_.try_emplace(directory);
  if (is_new && type_of(directory) == fs::file_type::directory &&
      ::access(on_host(directory).c_str(), R_OK) == 0) {
    const std::vector<std::string> names = list_directory(on_host(directory));
    listing->second.insert(names.begin(), names.end());
  }
  return listing->second;
}

std::string RankFiles::name_of(const fs::path& path) const {
  return host::lies_in(path, start_) ? path.lexically_relative(start_) : path;
}

}  // namespace sgang::provenance
