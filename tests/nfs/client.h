#pragma once

// NFS version 3, as a hard mount speaks it: a call is sent again until the server answers. It works
// on file handles, not paths, so that a name which has gone stale fails as it does in a kernel.

#include <sys/stat.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

struct rpc_context;

namespace sgang::nfs {

using Handle = std::string;
// Changes when the server restarts, and so may have lost the writes that were not committed.
using Verifier = std::string;
// Names and their inode numbers.
using Listing = std::map<std::string, uint64_t>;

struct Name {
  Handle directory;
  std::string text;
};

// A refusal by the server is thrown as std::system_error. One thread at a time may call.
class Client {
 public:
  // Waits for the server on the loopback address, and mounts its export.
  explicit Client(std::string exported);

  const Handle& root() const { return root_; }

  struct stat attributes(const Handle& file);
  void truncate(const Handle& file, uint64_t size);
  std::string read(const Handle& file, uint64_t offset, size_t size);

  struct Written {
    size_t size = 0;
    Verifier verifier;
  };
  // The server may take fewer bytes than it is given, and keeps them only in memory until commit().
  Written write(const Handle& file, uint64_t offset, std::string_view bytes);
  Verifier commit(const Handle& file);

  Handle lookup(const Name& name);
  Listing list(const Handle& directory);
  void create(const Name& name, mode_t mode, bool exclusive);
  void make_directory(const Name& name, mode_t mode);
  void remove(const Name& name);
  void remove_directory(const Name& name);
  void rename(const Name& from, const Name& to);

 private:
  using Connection = std::unique_ptr<rpc_context, void (*)(rpc_context*)>;

  template <class Reply, class Send, class Arguments, class Read>
  void call(int program, Send send, Arguments* arguments, Read read);

  Connection connection_{nullptr, nullptr};
  Handle root_;
};

}  // namespace sgang::nfs
