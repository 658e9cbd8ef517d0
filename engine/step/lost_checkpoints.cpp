#include "engine/step/lost_checkpoints.h"

#include "base/outage.h"
#include "engine/checkpoint/directory.h"

namespace sgang::engine {
namespace {

bool has_checkpoint(const std::string& directory) {
  try {
    return outlast_outage([&] {
      if (!checkpoint::Directory(directory).committed().empty()) return true;
      require_reachable(directory);
      return false;
    });
  } catch (const Unreachable& error) {
    if (!std::string_view(error.what()).ends_with(errno_text(ENOENT))) throw;
    return false;
  }
}

}  // namespace

void require_checkpoints_not_lost(const std::string& directory, comm::Membership& membership) {
  const uint64_t step = membership.saved_step();
  if (step == 0 || has_checkpoint(directory)) return;
  const std::string reason = fmt::format(
      "this job has saved step {} in {}, but there is no checkpoint there now; put the directory "
      "back and submit again to go on, or submit with --fresh to start from step 0",
      step, directory);
  membership.report(protocol::Failed{reason});
  throw InputError("{}", reason);
}

}  // namespace sgang::engine
