#include "client.h"

#include <poll.h>
#include <sys/time.h>

// libnfs's headers do not include what they need.
// clang-format off
#include <nfsc/libnfs.h>
#include <nfsc/libnfs-raw.h>
#include <nfsc/libnfs-raw-mount.h>
#include <nfsc/libnfs-raw-nfs.h>
// clang-format on

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <random>
#include <system_error>
#include <thread>
#include <utility>

namespace sgang::nfs {
namespace {

constexpr int protocol_version = 3;
constexpr int nfs_port = 2049;
constexpr int mount_port = 20048;
constexpr auto retry_interval = std::chrono::milliseconds(20);

// One request in flight. libnfs frees a reply when its callback returns, so it is read there.
struct Exchange {
  std::function<void(void*)> read;
  bool ended = false;
  bool answered = false;

  static void callback(rpc_context* /*rpc*/, int status, void* reply, void* self) {
    auto& exchange = *static_cast<Exchange*>(self);
    exchange.ended = true;
    exchange.answered = status == RPC_STATUS_SUCCESS;
    if (exchange.answered && exchange.read) exchange.read(reply);
  }

  bool wait(rpc_context* rpc) const {
    while (!ended) {
      pollfd socket{rpc_get_fd(rpc), static_cast<short>(rpc_which_events(rpc)), 0};
      ::poll(&socket, 1, 100);
      if (rpc_service(rpc, socket.revents) < 0) return false;
    }
    return answered;
  }
};

// libnfs takes its arguments as mutable, and does not change them.
char* wire(std::string_view text) { return const_cast<char*>(text.data()); }

nfs_fh3 wire_handle(const Handle& handle) {
  return {{static_cast<u_int>(handle.size()), wire(handle)}};
}

diropargs3 wire_name(const Name& name) { return {wire_handle(name.directory), wire(name.text)}; }

sattr3 with_mode(mode_t mode) {
  sattr3 attributes{};
  attributes.mode = {1, {mode & 07777}};
  return attributes;
}

timespec to_timespec(nfstime3 time) { return {time.seconds, time.nseconds}; }

int errno_of(const mountres3& reply) { return -mountstat3_to_errno(reply.fhs_status); }
int errno_of(const auto& reply) { return -nfsstat3_to_errno(reply.status); }

constexpr auto ignore = [](const auto& /*reply*/) {};

}  // namespace

template <class Reply, class Send, class Arguments, class Read>
void Client::call(int program, Send send, Arguments* arguments, Read read) {
  for (bool complained = false;; std::this_thread::sleep_for(retry_interval)) {
    int error = 0;
    Exchange greeting;
    Exchange request{[&](void* data) {
      const auto& reply = *static_cast<const Reply*>(data);
      error = errno_of(reply);
      if (error == 0) read(reply);
    }};
    const auto connect = [&] {
      connection_ = {rpc_init_context(), rpc_destroy_context};
      return rpc_connect_port_async(connection_.get(), "127.0.0.1",
                                    program == NFS_PROGRAM ? nfs_port : mount_port, program,
                                    protocol_version, Exchange::callback, &greeting) == 0 &&
             greeting.wait(connection_.get());
    };
    const bool answered = (connection_ || connect()) &&
                          send(connection_.get(), Exchange::callback, arguments, &request) == 0 &&
                          request.wait(connection_.get());
    if (!answered) {
      connection_.reset();
      if (!std::exchange(complained, true)) std::fputs("server not responding\n", stderr);
    } else if (error == 0) {
      return;
    } else if (error != EAGAIN) {  // which is how a busy server asks for patience
      throw std::system_error(error, std::generic_category());
    }
  }
}

Client::Client(std::string exported) {
  call<mountres3>(MOUNT_PROGRAM, rpc_mount3_mnt_async, exported.data(), [&](const auto& reply) {
    const fhandle3& handle = reply.mountres3_u.mountinfo.fhandle;
    root_.assign(handle.fhandle3_val, handle.fhandle3_len);
  });
  connection_.reset();
}

struct stat Client::attributes(const Handle& file) {
  GETATTR3args arguments{wire_handle(file)};
  struct stat status{};
  call<GETATTR3res>(NFS_PROGRAM, rpc_nfs3_getattr_async, &arguments, [&](const auto& reply) {
    const fattr3& found = reply.GETATTR3res_u.resok.obj_attributes;
    status.st_ino = found.fileid;
    status.st_mode = found.mode | (found.type == NF3DIR ? S_IFDIR : S_IFREG);
    status.st_nlink = found.nlink;
    status.st_uid = found.uid;
    status.st_gid = found.gid;
    status.st_size = static_cast<off_t>(found.size);
    status.st_atim = to_timespec(found.atime);
    status.st_mtim = to_timespec(found.mtime);
    status.st_ctim = to_timespec(found.ctime);
  });
  return status;
}

void Client::truncate(const Handle& file, uint64_t size) {
  SETATTR3args arguments{};
  arguments.object = wire_handle(file);
  arguments.new_attributes.size = {1, {size}};
  call<SETATTR3res>(NFS_PROGRAM, rpc_nfs3_setattr_async, &arguments, ignore);
}

std::string Client::read(const Handle& file, uint64_t offset, size_t size) {
  std::string bytes;
  for (bool ended = false; !ended && bytes.size() < size;) {
    READ3args arguments{wire_handle(file), offset + bytes.size(),
                        static_cast<count3>(size - bytes.size())};
    call<READ3res>(NFS_PROGRAM, rpc_nfs3_read_async, &arguments, [&](const auto& reply) {
      const READ3resok& result = reply.READ3res_u.resok;
      ended = result.eof != 0 || result.data.data_len == 0;
      bytes.append(result.data.data_val, result.data.data_len);
    });
  }
  return bytes;
}

Client::Written Client::write(const Handle& file, uint64_t offset, std::string_view bytes) {
  const auto size = static_cast<count3>(bytes.size());
  WRITE3args arguments{wire_handle(file), offset, size, UNSTABLE, {size, wire(bytes)}};
  Written written;
  call<WRITE3res>(NFS_PROGRAM, rpc_nfs3_write_async, &arguments, [&](const auto& reply) {
    const WRITE3resok& result = reply.WRITE3res_u.resok;
    written = {result.count, {result.verf, sizeof result.verf}};
  });
  return written;
}

Verifier Client::commit(const Handle& file) {
  COMMIT3args arguments{wire_handle(file), 0, 0};
  Verifier verifier;
  call<COMMIT3res>(NFS_PROGRAM, rpc_nfs3_commit_async, &arguments, [&](const auto& reply) {
    verifier.assign(reply.COMMIT3res_u.resok.verf, NFS3_WRITEVERFSIZE);
  });
  return verifier;
}

Handle Client::lookup(const Name& name) {
  LOOKUP3args arguments{wire_name(name)};
  Handle handle;
  call<LOOKUP3res>(NFS_PROGRAM, rpc_nfs3_lookup_async, &arguments, [&](const auto& reply) {
    const auto& found = reply.LOOKUP3res_u.resok.object.data;
    handle.assign(found.data_val, found.data_len);
  });
  return handle;
}

Listing Client::list(const Handle& directory) {
  READDIR3args arguments{wire_handle(directory), 0, {}, 8192};
  Listing listing;
  for (bool ended = false; !ended;) {
    call<READDIR3res>(NFS_PROGRAM, rpc_nfs3_readdir_async, &arguments, [&](const auto& reply) {
      const READDIR3resok& result = reply.READDIR3res_u.resok;
      for (const entry3* entry = result.reply.entries; entry != nullptr; entry = entry->nextentry) {
        listing[entry->name] = entry->fileid;
        arguments.cookie = entry->cookie;
      }
      std::ranges::copy(result.cookieverf, arguments.cookieverf);
      ended = result.reply.eof != 0;
    });
  }
  return listing;
}

void Client::create(const Name& name, mode_t mode, bool exclusive) {
  CREATE3args arguments{wire_name(name), {UNCHECKED, {with_mode(mode)}}};
  if (exclusive) {
    // By these bytes the server tells a request that was sent again from a rival's.
    std::random_device random;
    arguments.how.mode = EXCLUSIVE;
    for (char& byte : arguments.how.createhow3_u.verf) byte = static_cast<char>(random() & 0x7f);
  }
  call<CREATE3res>(NFS_PROGRAM, rpc_nfs3_create_async, &arguments, ignore);
  if (!exclusive) return;
  // They took the place of the mode.
  const Handle file = lookup(name);
  SETATTR3args change{wire_handle(file), with_mode(mode), {}};
  call<SETATTR3res>(NFS_PROGRAM, rpc_nfs3_setattr_async, &change, ignore);
}

void Client::make_directory(const Name& name, mode_t mode) {
  MKDIR3args arguments{wire_name(name), with_mode(mode)};
  call<MKDIR3res>(NFS_PROGRAM, rpc_nfs3_mkdir_async, &arguments, ignore);
}

void Client::remove(const Name& name) {
  REMOVE3args arguments{wire_name(name)};
  call<REMOVE3res>(NFS_PROGRAM, rpc_nfs3_remove_async, &arguments, ignore);
}

void Client::remove_directory(const Name& name) {
  RMDIR3args arguments{wire_name(name)};
  call<RMDIR3res>(NFS_PROGRAM, rpc_nfs3_rmdir_async, &arguments, ignore);
}

void Client::rename(const Name& from, const Name& to) {
  RENAME3args arguments{wire_name(from), wire_name(to)};
  call<RENAME3res>(NFS_PROGRAM, rpc_nfs3_rename_async, &arguments, ignore);
}

}  // namespace sgang::nfs
