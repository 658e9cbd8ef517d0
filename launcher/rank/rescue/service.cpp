#include "launcher/rank/rescue/service.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cmath>
#include <csignal>

#include "base/error.h"
#include "base/text.h"
#include "comm/protocol/agent_socket.h"
#include "comm/protocol/sockets.h"
#include "launcher/host/node_lock.h"
#include "launcher/host/volumes.h"
#include "launcher/plan/task.h"
#include "launcher/rank/process_tree.h"

namespace sgang::rank::rescue {
namespace {

constexpr int most_strangers = 512;
constexpr Duration progress_interval = 1s;
constexpr Duration memory_check_interval = 2s;
// The share of the memory that must stay free beside a standby, a new copy, and any copy.
constexpr uint64_t standby_margin = 10;
constexpr uint64_t copy_margin = 15;
constexpr uint64_t least_margin = 40;

fs::path checkpoint_directory(const spec::JobSpec& job) {
  const process::Environment environment =
      plan::job_environment(job, process::current_environment());
  return host::host_path(job, job.roles.front(),
                         plan::resolve_path(job, job.checkpoint.dir, environment), environment);
}

// What a later submission must repeat, to go on from state that its script did not ask for.
std::string request_text(const spec::JobSpec& job) {
  const spec::Role& role = job.roles.front();
  return dump_json({job.env_of(role), job.workdir_of(role), job.directory});
}

protocol::Stepped progress_in(const Json& figures) {
  const Json& loss = figures.at(2);
  return {.step = figures.at(0),
          .total = figures.at(1),
          .loss = loss.is_null() ? NAN : loss.get<double>(),
          .samples_per_second = figures.at(3),
          .lr = figures.at(4)};
}

}  // namespace

Service::Service(spec::Submission submission, const protocol::Place& place, const fs::path& scratch,
                 const std::string& secret)
    : submission_(std::move(submission)),
      path_(scratch / ("rescue-" + random_hex(8))),
      closing_(::eventfd(0, EFD_CLOEXEC)),
      wake_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      local_(protocol::listen_at_path(path_)),
      peers_(place.rank, place.size, secret, submission_.job.restart.silence, closing_.get()),
      store_(submission_, checkpoint_directory(submission_.job), peers_,
             {.tell = [this](protocol::Message message) { tell(std::move(message)); },
              .reserve_memory = [this](uint64_t bytes) { return reserve_memory(bytes); },
              .await_settled = [this](const Connection& caller) { await_settled(caller); }}) {
  if (!local_) throw_errno("cannot create the socket {}", path_.native());
}

Service::~Service() {
  ::unlink(path_.c_str());
  ::eventfd_write(closing_.get(), 1);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return threads_ == 0; });
}

pid_t Service::start(const process::Command& command, int attempt) {
  const std::scoped_lock lock(mutex_);
  command_ = command;
  attempt_ = attempt;
  stopped_ = false;
  loops_ = 0;
  in_loop_.clear();
  runs_.clear();
  const std::optional<pid_t> forked = standby_.fork(command);
  return pid_ = forked ? *forked : process::spawn(command);
}

std::vector<pollfd> Service::interests() const {
  const std::scoped_lock lock(mutex_);
  return {{local_.get(), POLLIN, 0}, {remote_.get(), POLLIN, 0}, {wake_.get(), POLLIN, 0}};
}

std::vector<protocol::Message> Service::tend(Clock::time_point now) {
  eventfd_t ignored = 0;
  ::eventfd_read(wake_.get(), &ignored);
  if (now >= next_memory_check_) {
    next_memory_check_ = now + memory_check_interval;
    relieve_memory();
  }
  const std::scoped_lock lock(mutex_);
  accept_from(local_, true);
  accept_from(remote_, false);
  if (progress_ && (now >= next_progress_ || stopped_ || lines_.empty())) {
    next_progress_ = now + progress_interval;
    outbox_.emplace_back(*std::exchange(progress_, std::nullopt));
  }
  return std::exchange(outbox_, {});
}

std::vector<std::string> Service::take_log() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(log_, {});
}

void Service::in_thread(std::function<void()> work) {
  std::thread([this, work = std::move(work)]() mutable {
    sigset_t all;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
    std::exchange(work, nullptr)();
    const std::scoped_lock lock(mutex_);
    --threads_;
    changed_.notify_all();
  }).detach();
  ++threads_;
}

void Service::accept_from(const Fd& listener, bool local) {
  while (Fd socket{::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    if (!local && strangers_ >= most_strangers + peers_.count()) continue;
    strangers_ += local ? 0 : 1;
    in_thread(
        [this, local, caller = std::make_shared<Connection>(std::move(socket), closing_.get())] {
          try {
            local ? serve_local(*caller) : serve_remote(*caller);
          } catch (const std::exception& error) {
            const std::string answer = dump_json({{"error", error.what()}}) + '\n';
            ::send(caller->socket(), answer.data(), answer.size(), MSG_NOSIGNAL);
          }
        });
  }
}

void Service::serve_remote(Connection& caller) {
  {
    const std::shared_ptr<void> counted(nullptr, [this](void*) {
      const std::scoped_lock lock(mutex_);
      --strangers_;
    });
    peers_.admit(caller);
  }
  store_.serve_agent(caller, caller.receive());
}

void Service::serve_local(Connection& caller) {
  const pid_t pid = protocol::peer_of(caller.socket());
  const Json request = caller.receive();
  const std::string name = request.at("request");
  if ((name == "open" || name == "standby") && !is_descendant(pid))
    throw Error("it is not a process of the job's own ranks");
  if (name == "open") return serve_line(caller, request, pid);
  std::unique_lock lock(mutex_);
  if (name == "standby") {
    const process::Command command = command_;
    lock.unlock();
    standby_.adopt(std::move(caller), pid, command);
    lock.lock();
    log_.emplace_back("sgang: standby is ready");
    wake();
    return;
  }
  const auto who = request.get<Label>();
  if (name == "choose") {
    runs_[who.loop] = request.at("run");
    store_.choose_offer(who, request.at("offer").get<std::optional<int>>());
  } else if (name == "give up") {
    given_up_ = true;
    store_.memory().clear();
  } else if (name == "store" && given_up_) {
    throw Error("rescue is off");
  } else {
    lock.unlock();
    return store_.serve_rank(caller, request);
  }
  caller.send(Json::object());
}

Json Service::open(Line& line, pid_t pid) {
  const spec::JobSpec& job = submission_.job;
  Label& who = line.who;
  if (who.ranks < peers_.count()) {
    throw Error("it has {} of torch.distributed, and the job has {}", counted(who.ranks, "rank"),
                peers_.count());
  }
  const auto is_twin = [&](const Line& other) {
    return &other != &line && other.who.rank == who.rank && other.who.attempt == attempt_ &&
           other.pid != pid && look_up(other.pid);
  };
  if (std::ranges::any_of(lines_, is_twin)) {
    // Which of them comes first might change from one start to the next.
    given_up_ = true;
    store_.memory().clear();
    throw Error("another process of this rank is training at the same time");
  }
  const spec::PortRange& ports = submission_.job.ports;
  if (!remote_) remote_ = protocol::listen_anywhere(ports.first, ports.last);
  if (loops_ == 0) outbox_.emplace_back(protocol::Keeping{protocol::port_of(remote_.get())});
  wake();
  who.attempt = attempt_;
  if (std::exchange(loop_size_, who.ranks) != who.ranks || in_loop_.contains(who.rank))
    in_loop_.clear();
  if (in_loop_.empty()) ++loops_;
  in_loop_.insert(who.rank);
  who.loop = loops_ - 1;
  return {{"loop", who.loop},
          {"attempt", who.attempt},
          {"follows", who.loop == 0 ? 0 : runs_[who.loop - 1]},
          {"obstacle", given_up_ ? Json("it has been given up for this job") : Json()},
          {"every_steps", job.checkpoint.every_steps},
          {"every_seconds", job.checkpoint.every_seconds},
          {"grace", job.restart.grace.count()},
          {"accepts_changes", submission_.resume},
          {"request", request_text(job)},
          {"wants_standby",
           pid == pid_ && command_.own_group && allows_standby(job) && standby_.is_wanted()}};
}

void Service::serve_line(Connection& caller, const Json& request, pid_t pid) {
  std::unique_lock lock(mutex_);
  const auto line = lines_.insert(
      lines_.end(), {.who = request.get<Label>(), .pid = pid, .socket = caller.socket()});
  const std::shared_ptr<void> listed(nullptr, [&](void*) {
    if (!lock) lock.lock();
    lines_.erase(line);
    changed_.notify_all();
    wake();
  });
  const Json answer = open(*line, pid);
  lock.unlock();
  caller.send(answer);
  for (Partner partner;;) hear(*line, caller, partner);
}

void Service::hear(Line& line, Connection& caller, Partner& partner) {
  const Json message = caller.receive();
  if (message.contains("note")) {
    partner.send(peers_, line.who, store_.take_note(caller, message, line.who, true));
    if (message.at("progress").is_null()) return;
    const std::scoped_lock lock(mutex_);
    progress_ = progress_in(message["progress"]);
    return;
  }
  const std::string name = message.at("request");
  if (name == "quit" || (name == "ended" && message.at("early"))) store_.quit(line.who);
  const std::scoped_lock lock(mutex_);
  if (progress_) outbox_.emplace_back(*std::exchange(progress_, std::nullopt));
  const bool leads = line.who.rank == 0;
  if (name == "began") {
    line.keeping = true;
    next_progress_ = {};
    if (leads) {
      outbox_.emplace_back(protocol::LoopBegan{line.who.loop, message.at("step"),
                                               message.at("total"), message.at("from_disk")});
    }
  } else if (name == "notice") {
    outbox_.emplace_back(protocol::Notice{message.at("text")});
  } else if (name == "fail") {
    outbox_.emplace_back(protocol::Failed{message.at("text")});
  } else if (name == "parked") {
    line.parked = std::exchange(line.keeping, false);
  } else if (std::exchange(line.keeping, false) && leads) {
    outbox_.emplace_back(protocol::LoopEnded{});
  }
  changed_.notify_all();
  wake();
}

void Service::Partner::send(const Peers& peers, const Label& who, std::string note) {
  if (lost) return;
  try {
    if (!connection) {
      const std::optional<int> agent = peers.partner();
      if (!agent) return;
      connection = peers.call(*agent);
      connection->send(request_of("notes", who));
    }
    // Training does not wait for a node that has died.
    connection->set_deadline(Clock::now() + 5s);
    connection->send_text(std::move(note));
  } catch (const Error&) {
    lost = true;
  }
}

void Service::tell(protocol::Message message) {
  const std::scoped_lock lock(mutex_);
  outbox_.push_back(std::move(message));
  wake();
}

void Service::wake() const { ::eventfd_write(wake_.get(), 1); }

bool Service::is_keeping() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(lines_, &Line::keeping);
}

bool Service::is_parked() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(lines_, &Line::parked);
}

void Service::order(Order order) {
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  const char* const word = order == Order::stop ? "stop" : order == Order::halt ? "halt" : "go";
  const std::string text = dump_json({{"order", word}}) + '\n';
  for (Line& line : lines_) {
    if (order == Order::go ? std::exchange(line.parked, false) : line.keeping)
      ::send(line.socket, text.data(), text.size(), MSG_NOSIGNAL);
  }
  changed_.notify_all();
}

void Service::await_settled(const Connection& caller) {
  const spec::Restart& restart = submission_.job.restart;
  const auto began = Clock::now();
  std::unique_lock lock(mutex_);
  while (!stopped_ || std::ranges::any_of(lines_, &Line::keeping)) {
    if (caller.has_hung_up() || Clock::now() > began + (stopped_ ? restart.grace : restart.lease()))
      return;
    changed_.wait_for(lock, 100ms);
  }
}

void Service::save_stopped() {
  const std::scoped_lock lock(mutex_);
  if (peers_.own() == 0 && peers_.are_known())
    in_thread([this] { store_.have_saved(Store::Saving::at_stop); });
}

void Service::leave(bool succeeded) {
  standby_.end();
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  saving_ = peers_.are_known();
  if (!saving_) return;
  in_thread([this, succeeded] {
    store_.have_saved(succeeded ? Store::Saving::after_success : Store::Saving::last);
    const std::scoped_lock done(mutex_);
    saving_ = false;
    wake();
  });
}

bool Service::is_saving() const {
  const std::scoped_lock lock(mutex_);
  return saving_ || !outbox_.empty();
}

host::SpareMemory Service::spare_memory() {
  const spec::Role& role = submission_.job.roles.front();
  const auto limit = static_cast<uint64_t>(role.memory.value_or(spec::Mebibytes{0})) << 20;
  return host::spare_memory(limit * role.bundle, [this] {
    std::vector<pid_t> processes = descendants_of(::getpid());
    processes.push_back(standby_.pid());
    return host::memory_used_by(processes) + store_.memory().size();
  });
}

void Service::give_up_standby_unless(uint64_t spare_bytes) {
  const auto [available, total] = spare_memory();
  if (available < spare_bytes + total / standby_margin && standby_.end())
    tell(protocol::Notice{"memory is short, so a standby process has been ended"});
}

void Service::relieve_memory() {
  if (standby_.pid() != 0) return give_up_standby_unless(0);
  if (store_.memory().size() == 0) return;
  const auto [available, total] = spare_memory();
  if (available < total / least_margin && !store_.memory().drop_older_copies()) {
    store_.memory().drop_copies();
    tell(protocol::Notice{"memory is short, so a copy of the state has been dropped"});
  }
}

std::shared_ptr<Bytes> Service::reserve_memory(uint64_t bytes) {
  // The node's other agents ask at the same step, and must not count on the same room.
  const Fd turn = host::lock_on_node(path_.parent_path() / "rescue.lock");
  const auto fits = [&] {
    const auto [available, total] = spare_memory();
    return available >= bytes + total / copy_margin;
  };
  if (standby_.pid() != 0) give_up_standby_unless(bytes);
  if (!fits() && !(store_.memory().drop_older_copies() && fits())) {
    throw Error("it has {} MB, and only {} MB of memory are free", bytes / 1'000'000,
                spare_memory().available / 1'000'000);
  }
  std::shared_ptr<Bytes> memory = memory_of_size(bytes);
  if (::fallocate(memory->file.get(), 0, 0, static_cast<off_t>(bytes)) != 0)
    throw_errno("cannot set memory aside");
  return memory;
}

}  // namespace sgang::rank::rescue
