#include "launcher/rank/secret_file.h"

#include <fcntl.h>

#include "base/text.h"
#include "comm/protocol/proof.h"
#include "comm/protocol/variables.h"

namespace sgang::rank {

fs::path write_secret_file(const std::string& job_secret, const host::Scratch& scratch,
                           process::Environment& environment) {
  fs::path path = scratch.tmpdir().parent_path() / ("secret-" + random_hex(8));
  // Most programs never read it, so a full disk is left for the one that does to report.
  const Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (file) write_fully(file.get(), protocol::proof_of(job_secret, "the rendezvous at rank 0"));
  environment[protocol::variables::secret_file] = path;
  return path;
}

}  // namespace sgang::rank
