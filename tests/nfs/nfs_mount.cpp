// nfs-mount EXPORT MOUNTPOINT [--resend-renames]
//
// A hard, caching NFS mount on FUSE, for kernels that have no NFS client. As in Linux's own:
//  - attributes, names and missing names are believed for a minute;
//  - opening a file fetches its attributes and drops its data, and closing it commits its writes;
//  - opening a directory drops the names in it that another client has changed;
//  - a failed write is reported only by fsync or close;
//  - writes that a restarted server may have lost are sent again.
// With --resend-renames every rename is sent twice, as it is when the first reply is lost.

#define FUSE_USE_VERSION 31

#include <fuse_lowlevel.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

#include "client.h"

namespace sgang::nfs {
namespace {

constexpr double cache_seconds = 60;

struct Write {
  uint64_t offset = 0;
  std::string bytes;
  Verifier verifier;
};

struct Node {
  Handle handle;
  // Of a directory: the names that the kernel may hold, with inode 0 for a missing one.
  Listing cached;
  // Of a file.
  std::vector<Write> uncommitted;
  int write_error = 0;
};

// Each public function answers one request, or throws std::system_error.
class Mount {
 public:
  Mount(const std::string& exported, bool resend_renames)
      : client_(exported), resend_renames_(resend_renames) {
    id_of(client_.root());
  }

  int serve(const char* mountpoint, const fuse_lowlevel_ops& operations) {
    std::string program = "nfs-mount";
    std::array argv{program.data()};
    fuse_args arguments = FUSE_ARGS_INIT(argv.size(), argv.data());
    session_ = fuse_session_new(&arguments, &operations, sizeof operations, this);
    if (session_ == nullptr || fuse_session_mount(session_, mountpoint) != 0) return 1;
    return fuse_session_loop_mt(session_, 0) == 0 ? 0 : 1;
  }

  void lookup(fuse_req_t request, fuse_ino_t parent, const char* name) {
    const std::scoped_lock lock(mutex_);
    fuse_entry_param entry{};
    try {
      entry = find(parent, name);
    } catch (const std::system_error& error) {
      if (error.code().value() != ENOENT) throw;
      nodes_.at(parent).cached[name] = 0;
      // The reply to a resent rename shows Linux that the directory has changed, and it then looks
      // again. FUSE cannot drop a name while a rename holds the directory, so here none is kept.
      entry.entry_timeout = resend_renames_ ? 0 : cache_seconds;
    }
    fuse_reply_entry(request, &entry);
  }

  void getattr(fuse_req_t request, fuse_ino_t id, fuse_file_info* /*file*/) {
    const std::scoped_lock lock(mutex_);
    const struct stat status = client_.attributes(nodes_.at(id).handle);
    fuse_reply_attr(request, &status, cache_seconds);
  }

  void setattr(fuse_req_t request, fuse_ino_t id, struct stat* wanted, int fields,
               fuse_file_info* file) {
    if ((fields & FUSE_SET_ATTR_SIZE) == 0)
      throw std::system_error(ENOTSUP, std::generic_category());
    {
      const std::scoped_lock lock(mutex_);
      commit(nodes_.at(id));
      client_.truncate(nodes_.at(id).handle, wanted->st_size);
    }
    getattr(request, id, file);
  }

  void mkdir(fuse_req_t request, fuse_ino_t parent, const char* name, mode_t mode) {
    const std::scoped_lock lock(mutex_);
    make([&] { client_.make_directory(name_in(parent, name), mode); });
    const fuse_entry_param entry = find(parent, name);
    fuse_reply_entry(request, &entry);
  }

  void create(fuse_req_t request, fuse_ino_t parent, const char* name, mode_t mode,
              fuse_file_info* file) {
    const std::scoped_lock lock(mutex_);
    make([&] { client_.create(name_in(parent, name), mode, (file->flags & O_EXCL) != 0); });
    const fuse_entry_param entry = find(parent, name);
    fuse_reply_create(request, &entry, file);
  }

  void unlink(fuse_req_t request, fuse_ino_t parent, const char* name) {
    const std::scoped_lock lock(mutex_);
    client_.remove(name_in(parent, name));
    fuse_reply_err(request, 0);
  }

  void rmdir(fuse_req_t request, fuse_ino_t parent, const char* name) {
    const std::scoped_lock lock(mutex_);
    client_.remove_directory(name_in(parent, name));
    fuse_reply_err(request, 0);
  }

  void rename(fuse_req_t request, fuse_ino_t parent, const char* name, fuse_ino_t new_parent,
              const char* new_name, unsigned flags) {
    if (flags != 0) throw std::system_error(EINVAL, std::generic_category());
    const std::scoped_lock lock(mutex_);
    const Name from = name_in(parent, name);
    const Name to = name_in(new_parent, new_name);
    client_.rename(from, to);
    if (resend_renames_) client_.rename(from, to);
    nodes_.at(new_parent).cached[new_name] = nodes_.at(parent).cached[name];
    fuse_reply_err(request, 0);
  }

  void open(fuse_req_t request, fuse_ino_t id, fuse_file_info* file) {
    const std::scoped_lock lock(mutex_);
    // If the file has gone, ESTALE makes the kernel walk the path again without its cache.
    client_.attributes(nodes_.at(id).handle);
    fuse_lowlevel_notify_inval_inode(session_, id, -1, 0);
    fuse_reply_open(request, file);
  }

  void read(fuse_req_t request, fuse_ino_t id, size_t size, off_t offset,
            fuse_file_info* /*file*/) {
    const std::scoped_lock lock(mutex_);
    const std::string bytes = client_.read(nodes_.at(id).handle, offset, size);
    fuse_reply_buf(request, bytes.data(), bytes.size());
  }

  void write(fuse_req_t request, fuse_ino_t id, const char* bytes, size_t size, off_t offset,
             fuse_file_info* /*file*/) {
    const std::scoped_lock lock(mutex_);
    send(nodes_.at(id), offset, {bytes, size});
    fuse_reply_write(request, size);
  }

  void flush(fuse_req_t request, fuse_ino_t id, fuse_file_info* /*file*/) {
    const std::scoped_lock lock(mutex_);
    Node& node = nodes_.at(id);
    commit(node);
    fuse_reply_err(request, std::exchange(node.write_error, 0));
  }

  void fsync(fuse_req_t request, fuse_ino_t id, int /*only_data*/, fuse_file_info* file) {
    flush(request, id, file);
  }

  void opendir(fuse_req_t request, fuse_ino_t id, fuse_file_info* file) {
    const std::scoped_lock one_at_a_time(revalidating_);
    std::vector<std::string> changed;
    {
      const std::scoped_lock lock(mutex_);
      Node& node = nodes_.at(id);
      file->fh = ++last_listing_;
      const Listing& listing = listings_.emplace(file->fh, client_.list(node.handle)).first->second;
      for (const auto& [name, inode] : node.cached) {
        const auto now = listing.find(name);
        if (inode != (now == listing.end() ? 0 : now->second)) changed.push_back(name);
      }
      for (const std::string& name : changed) node.cached.erase(name);
    }
    // Without mutex_: this waits for the directory's lock, whose holder may be waiting for a reply.
    for (const std::string& name : changed) {
      fuse_lowlevel_notify_inval_entry(session_, id, name.data(), name.size());
    }
    fuse_reply_open(request, file);
  }

  void readdir(fuse_req_t request, fuse_ino_t /*id*/, size_t size, off_t offset,
               fuse_file_info* file) {
    const std::scoped_lock lock(mutex_);
    std::vector<char> buffer(size);
    size_t used = 0;
    off_t next = 0;
    for (const auto& [name, inode] : listings_.at(file->fh)) {
      if (++next <= offset) continue;
      struct stat status{};
      status.st_ino = inode;
      const size_t needed = fuse_add_direntry(request, buffer.data() + used, size - used,
                                              name.c_str(), &status, next);
      if (needed > size - used) break;
      used += needed;
    }
    fuse_reply_buf(request, buffer.data(), used);
  }

  void releasedir(fuse_req_t request, fuse_ino_t /*id*/, fuse_file_info* file) {
    const std::scoped_lock lock(mutex_);
    listings_.erase(file->fh);
    fuse_reply_err(request, 0);
  }

 private:
  // When another client has just taken a name, Linux stops believing that it is missing. ESTALE has
  // that effect here: the kernel looks the name up again, and then reports EEXIST itself.
  static void make(const auto& new_name) {
    try {
      new_name();
    } catch (const std::system_error& error) {
      if (error.code().value() != EEXIST) throw;
      throw std::system_error(ESTALE, std::generic_category());
    }
  }

  // Nodes are never forgotten: a mount lasts only as long as its tests.
  fuse_ino_t id_of(const Handle& handle) {
    const auto [known, is_new] = ids_.try_emplace(handle, FUSE_ROOT_ID + ids_.size());
    if (is_new) nodes_[known->second].handle = handle;
    return known->second;
  }

  Name name_in(fuse_ino_t parent, const char* name) const {
    return {nodes_.at(parent).handle, name};
  }

  fuse_entry_param find(fuse_ino_t parent, const char* name) {
    const Handle handle = client_.lookup(name_in(parent, name));
    const struct stat status = client_.attributes(handle);
    nodes_.at(parent).cached[name] = status.st_ino;
    return {id_of(handle), 0, status, cache_seconds, cache_seconds};
  }

  void send(Node& node, uint64_t offset, std::string_view bytes) {
    try {
      while (!bytes.empty()) {
        const auto [size, verifier] = client_.write(node.handle, offset, bytes);
        node.uncommitted.push_back({offset, std::string(bytes.substr(0, size)), verifier});
        bytes.remove_prefix(size);
        offset += size;
      }
    } catch (const std::system_error& error) {
      node.write_error = error.code().value();
    }
  }

  void commit(Node& node) {
    while (!node.uncommitted.empty()) {
      const std::vector<Write> writes = std::exchange(node.uncommitted, {});
      const Verifier now = client_.commit(node.handle);
      if (std::ranges::all_of(writes, [&](const Write& w) { return w.verifier == now; })) return;
      // All of them, since a later one may overlap one that was lost.
      for (const Write& lost : writes) send(node, lost.offset, lost.bytes);
    }
  }

  Client client_;
  const bool resend_renames_;
  fuse_session* session_ = nullptr;
  std::mutex revalidating_;  // taken before mutex_
  std::mutex mutex_;
  std::map<Handle, fuse_ino_t> ids_;
  std::map<fuse_ino_t, Node> nodes_;
  std::map<uint64_t, Listing> listings_;
  uint64_t last_listing_ = 0;
};

template <auto function, class... Arguments>
void answer(fuse_req_t request, Arguments... arguments) {
  try {
    (static_cast<Mount*>(fuse_req_userdata(request))->*function)(request, arguments...);
  } catch (const std::system_error& error) {
    fuse_reply_err(request, error.code().value());
  }
}

fuse_lowlevel_ops operations() {
  fuse_lowlevel_ops table{};
  // So that O_TRUNC arrives as a change of size.
  table.init = [](void*, fuse_conn_info* kernel) { kernel->want &= ~FUSE_CAP_ATOMIC_O_TRUNC; };
  table.lookup = answer<&Mount::lookup>;
  table.getattr = answer<&Mount::getattr>;
  table.setattr = answer<&Mount::setattr>;
  table.mkdir = answer<&Mount::mkdir>;
  table.create = answer<&Mount::create>;
  table.unlink = answer<&Mount::unlink>;
  table.rmdir = answer<&Mount::rmdir>;
  table.rename = answer<&Mount::rename>;
  table.open = answer<&Mount::open>;
  table.read = answer<&Mount::read>;
  table.write = answer<&Mount::write>;
  table.flush = answer<&Mount::flush>;
  table.fsync = answer<&Mount::fsync>;
  table.opendir = answer<&Mount::opendir>;
  table.readdir = answer<&Mount::readdir>;
  table.releasedir = answer<&Mount::releasedir>;
  return table;
}

}  // namespace
}  // namespace sgang::nfs

int main(int argc, char** argv) {
  const bool resend_renames = argc == 4 && std::string_view(argv[3]) == "--resend-renames";
  if (argc != 3 && !resend_renames) {
    std::fputs("usage: nfs-mount EXPORT MOUNTPOINT [--resend-renames]\n", stderr);
    return 2;
  }
  try {
    sgang::nfs::Mount mount(argv[1], resend_renames);
    return mount.serve(argv[2], sgang::nfs::operations());
  } catch (const std::system_error& error) {
    std::fprintf(stderr, "cannot mount %s: %s\n", argv[1], error.what());
    return 1;
  }
}
