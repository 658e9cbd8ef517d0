#include "launcher/store/command_lock.h"

#include <fcntl.h>
#include <xxhash.h>

#include <map>

#include "base/error.h"
#include "base/text.h"
#include "launcher/store/home.h"

namespace sgang::store {
namespace {

// Names have one range of this size, and directories the next. NFS may take only 31-bit offsets.
constexpr off_t bytes_per_kind = off_t{1} << 29;

fs::path lock_file() { return home() / "commands.lock"; }

off_t byte_for(std::string_view text) {
  return static_cast<off_t>(XXH3_64bits(text.data(), text.size()) % bytes_per_kind);
}

// A task's name has only the first 56 characters of its array's.
off_t byte_for_array(std::string_view name) { return byte_for(name.substr(0, 56)); }

std::string plain_name(const std::string& given) {
  if (given.find('/') == std::string::npos) return given;
  return fs::path(given + "/").lexically_normal().parent_path().parent_path().filename();
}

}  // namespace

CommandLock::CommandLock(const std::vector<std::string>& names)
    : file_(::open(lock_file().c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)) {
  struct Wanted {
    bool exclusive = false;
    std::string name;
  };
  std::map<off_t, Wanted> in_order;
  for (const std::string& given : names) {
    const std::string name = plain_name(given);
    in_order[byte_for(name)] = in_order[byte_for_array(name)] = {true, name};
    // It may be a task, NAME_INDEX. Commands on different tasks need not wait for each other.
    const size_t mark = name.rfind('_');
    if (mark != std::string::npos && to_number<uint32_t>(name.substr(mark + 1))) {
      in_order.try_emplace(byte_for_array(name.substr(0, mark)), Wanted{false, name});
    }
  }
  for (const auto& [byte, wanted] : in_order) lock(byte, 1, wanted.exclusive, wanted.name);
}

CommandLock CommandLock::everything() {
  CommandLock all({});
  all.lock(0, 2 * bytes_per_kind, true, "a job");
  return all;
}

void CommandLock::lock_directories(const std::vector<fs::path>& directories) {
  std::map<off_t, std::string> in_order;
  for (const fs::path& directory : directories) in_order[byte_for(directory.native())] = directory;
  for (const auto& [byte, directory] : in_order) lock(bytes_per_kind + byte, 1, true, directory);
}

void CommandLock::lock_all_directories() {
  lock(bytes_per_kind, bytes_per_kind, true, "a checkpoint directory");
}

void CommandLock::lock(off_t start, off_t length, bool exclusive, const std::string& what) {
  struct flock range{.l_type = F_RDLCK, .l_start = start, .l_len = length};
  if (exclusive) range.l_type = F_WRLCK;
  if (::fcntl(file_.get(), F_OFD_SETLK, &range) == 0 || (errno != EAGAIN && errno != EACCES))
    return;
  log_line(fmt::format("sgang: waiting for another sgang command, which is working on {}", what));
  while (::fcntl(file_.get(), F_OFD_SETLKW, &range) != 0) {
    if (errno != EINTR) throw_errno("cannot lock {}", lock_file().native());
  }
}

}  // namespace sgang::store
