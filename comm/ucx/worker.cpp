#include "comm/ucx/worker.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "base/error.h"
#include "base/text.h"
#include "comm/ucx/errors.h"
#include "comm/ucx/ports.h"

namespace sgang::comm::ucx {
namespace {

void set_default(const char* name, const char* value) { ::setenv(name, value, 0); }

// Its keepalive takes a datagram endpoint, which then also sets up the connection. If the peer does
// not answer that, the process fails an assertion.
bool is_1_13() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  ucp_get_version(&major, &minor, &release);
  return major == 1 && minor == 13;
}

// Where that would happen, the keepalive is off, and a rank pings the peers that it waits for.
bool pings() {
  static const bool needed = is_1_13() && !own_ports().empty();
  return needed;
}
constexpr unsigned ping_id = 0;
constexpr auto ping_interval = 1s;

}  // namespace

Context make_context() {
  // It sets variables, which another thread's call would be reading.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  // Without this, asking to hear of dead peers makes UCX give up shared memory in silence.
  set_default("UCX_MM_ERROR_HANDLING", "y");
  // A dead peer on shared memory is found only by the keepalive, by default after 20 s.
  set_default("UCX_KEEPALIVE_INTERVAL", pings() ? "inf" : "1s");
  // Soft-RoCE takes the default, 7, for no limit, and a ping would never fail.
  if (pings()) set_default("UCX_RC_RETRY_COUNT", "6");
  // Receivers fetch large messages, so a rank that was given up for dead cannot write to ours.
  set_default("UCX_RNDV_SCHEME", "get_zcopy");
  // Without RDMA a handshake saves no copy. Its first use on a connection also starts an exchange
  // in which UCX 1.13 fails an assertion if the peer dies or leaves.
  if (!has_rdma()) set_default("UCX_RNDV_THRESH", "inf");
  // Handling one socket's event can close another's, when a peer dies while both sides are
  // connecting. If that one's event is in the same batch, UCX 1.13 fails an assertion.
  set_default("UCX_TCP_MAX_POLL", "1");
  // It fails another if a blocking connect is refused by a peer that had begun to connect to us.
  set_default("UCX_TCP_CONN_NB", "y");
  // And a third if a peer dies while a zero-copy send is half done, which it then completes twice.
  // This turns those off. A message of one segment is still sent with no copy.
  set_default("UCX_TCP_MAX_IOV", "0");

  // A segment of a ring and its header then take one system call, and not sixteen.
  if (!get_env("UCX_TCP_TX_SEG_SIZE") && !get_env("UCX_TCP_RX_SEG_SIZE")) {
    set_default("UCX_TCP_TX_SEG_SIZE", "129k");
    set_default("UCX_TCP_RX_SEG_SIZE", "129k");
  }
  watch_log();

  ucp_config_t* config = nullptr;
  check(ucp_config_read(nullptr, nullptr, &config), "read its configuration");
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  params.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP | (is_1_13() ? UCP_FEATURE_AM : 0);
  params.mt_workers_shared = 1;
  ucp_context_h context = nullptr;
  // The oldest that will do. Asked for that of the headers, an older library warns.
  const ucs_status_t status = ucp_init_version(1, 13, &params, config, &context);
  ucp_config_release(config);
  check(status, "start");
  return {context, ucp_cleanup};
}

Request::Request(ucp_worker_h worker, ucs_status_ptr_t handle) : worker_(worker) {
  if (UCS_PTR_IS_PTR(handle)) {
    handle_ = handle;
  } else {
    immediate_ = UCS_PTR_RAW_STATUS(handle);
  }
}

Request& Request::operator=(Request&& other) noexcept {
  std::swap(worker_, other.worker_);
  std::swap(handle_, other.handle_);
  std::swap(immediate_, other.immediate_);
  return *this;
}

Request::~Request() {
  if (handle_ == nullptr) return;
  if (status() == UCS_INPROGRESS) ucp_request_cancel(worker_, handle_);
  ucp_request_free(handle_);
}

ucs_status_t Request::status() const {
  return handle_ != nullptr ? ucp_request_check_status(handle_) : immediate_;
}

ucp_tag_t Request::sender_tag() const {
  ucp_tag_recv_info_t info{};
  ucp_tag_recv_request_test(handle_, &info);
  return info.sender_tag;
}

Worker::Worker(Context context)
    : context_(std::move(context)), wake_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wake_) throw_errno("cannot create an eventfd");
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  worker_phase = WorkerPhase::creating;
  const ucs_status_t created = ucp_worker_create(context_.get(), &params, &worker_);
  worker_phase = WorkerPhase::other;
  check(created, "create a worker");
  check(ucp_worker_get_efd(worker_, &events_), "give a worker's event descriptor");
  if (!is_1_13()) return;
  const ucp_am_handler_param_t ignoring{
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB,
      .id = ping_id,
      .cb = [](void*, const void*, size_t, void*, size_t, const ucp_am_recv_param_t*) {
        return UCS_OK;
      }};
  check(ucp_worker_set_am_recv_handler(worker_, &ignoring), "take pings");
}

Worker::~Worker() {
  worker_phase = WorkerPhase::discarding;
  {
    // By force: a gentle close would wait for a peer that may be dead or frozen.
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    params.flags = UCP_EP_CLOSE_FLAG_FORCE;
    std::vector<Request> closing;
    for (const Peer& peer : peers_) {
      if (peer.endpoint != nullptr) {
        closing.emplace_back(worker_, ucp_ep_close_nbx(peer.endpoint, &params));
      }
    }
    const auto deadline = Clock::now() + 1s;
    for (const Request& request : closing) {
      while (request.status() == UCS_INPROGRESS && Clock::now() < deadline) progress();
    }
  }
  // What the closing cancelled is released in the next few rounds.
  for (int round = 0; round < 100 && progress(); ++round) {
  }
  ucp_worker_destroy(worker_);
  worker_phase = WorkerPhase::other;
}

std::string Worker::address() const {
  ucp_address_t* address = nullptr;
  size_t length = 0;
  check(ucp_worker_get_address(worker_, &address, &length), "give a worker's address");
  std::string bytes(reinterpret_cast<const char*>(address), length);
  ucp_worker_release_address(worker_, address);
  return bytes;
}

void Worker::connect(int peer) {
  Peer& target = peers_[peer];
  if (target.endpoint != nullptr || target.health != UCS_OK) return;
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(target.address.data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.arg = &target;
  params.err_handler.cb = [](void* failed, ucp_ep_h, ucs_status_t status) {
    static_cast<Peer*>(failed)->health = status;
  };
  if (const ucs_status_t status = ucp_ep_create(worker_, &params, &target.endpoint);
      status != UCS_OK) {
    target.endpoint = nullptr;
    target.health = status;
  }
}

// The port reports an error if nothing acknowledges the ping.
void Worker::watch(int peer) {
  Peer& target = peers_[peer];
  if (!pings() || target.endpoint == nullptr || target.health != UCS_OK) return;
  const auto now = Clock::now();
  if (now < target.next_ping) return;
  target.next_ping = now + ping_interval;
  const ucp_request_param_t params{};
  void* const sending = ucp_am_send_nbx(target.endpoint, ping_id, nullptr, 0, nullptr, 0, &params);
  if (UCS_PTR_IS_PTR(sending)) ucp_request_free(sending);
}

// UCX before 1.14 tells which transport it chose only in a report for people, with lines such as
// "#  lane[0]:  2:posix/memory.0 md[2]  -> md[2]/posix/sysdev[255] am am_bw#0".
std::string Worker::transport(int peer) {
  connect(peer);
  if (health(peer) != UCS_OK) return "none";
  char* text = nullptr;
  size_t length = 0;
  FILE* stream = ::open_memstream(&text, &length);
  if (stream == nullptr) throw_errno("cannot open a memory stream");
  ucp_ep_print_info(peers_[peer].endpoint, stream);
  std::fclose(stream);
  const std::vector<std::string> lines = split({text, length}, '\n');
  std::free(text);

  for (const std::string& line : lines) {
    const std::vector<std::string> words = split(line, ' ');
    if (line.find("lane[") == std::string::npos || std::ranges::count(words, "am") == 0) continue;
    const size_t end = line.find('/');
    const size_t begin = line.rfind(':', end) + 1;
    std::string name = line.substr(begin, end - begin);
    if (name == "posix" || name == "sysv" || name == "xpmem") return "shm";
    if (name.starts_with("rc_") || name.starts_with("dc_") || name.starts_with("ud_")) {
      return "infiniband";
    }
    return name;
  }
  return "unknown";
}

Request Worker::send(int peer, ucp_tag_t tag, const void* data, size_t bytes) {
  connect(peer);
  if (health(peer) != UCS_OK) return {worker_, UCS_STATUS_PTR(health(peer))};
  const ucp_request_param_t params{};
  return {worker_, ucp_tag_send_nbx(peers_[peer].endpoint, data, bytes, tag, &params)};
}

Request Worker::receive(ucp_tag_t tag, ucp_tag_t mask, void* data, size_t bytes) {
  // With a request even if the message is there already, since that is where its tag is.
  const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
  return {worker_, ucp_tag_recv_nbx(worker_, data, bytes, tag, mask, &params)};
}

Request Worker::flush() {
  const ucp_request_param_t params{};
  return {worker_, ucp_worker_flush_nbx(worker_, &params)};
}

void Worker::sleep(Duration longest, int also, bool in_use) {
  // UCX will not arm while it has work, such as a send that waits for room in a peer's queue.
  if (in_use && ucp_worker_arm(worker_) != UCS_OK) {
    ::sched_yield();
    return;
  }
  std::array<pollfd, 3> fds{
      {{in_use ? events_ : -1, POLLIN, 0}, {wake_.get(), POLLIN, 0}, {also, POLLIN, 0}}};
  ::poll(fds.data(), fds.size(), static_cast<int>(longest.count()));
  eventfd_t ignored = 0;
  if (fds[1].revents != 0) ::eventfd_read(wake_.get(), &ignored);
}

void Worker::wake() { ::eventfd_write(wake_.get(), 1); }

}  // namespace sgang::comm::ucx
