#pragma once

#include <poll.h>

#include <list>
#include <thread>

#include "launcher/host/spare_memory.h"
#include "launcher/rank/rescue/standby.h"
#include "launcher/rank/rescue/store.h"

namespace sgang::rank::rescue {

// An agent's part in rescue. It outlives the agent's programs. Each caller gets a thread, so the
// agent's own loop never waits for a copy or for the file system.
//
// A rank calls at a named socket. Its first request, `open`, makes that connection the *line* of
// one loop. There it sends its notes, `began`, `notice`, `fail`, `quit`, `parked` and `ended`,
// which have no answer, and gets the orders `stop`, `halt` and `go`. Each other request has a
// connection of its own: `choose`, `give up`, `standby`, and those of the Store.
class Service {
 public:
  // Throws Error.
  Service(spec::Submission submission, const protocol::Place& place, const fs::path& scratch,
          const std::string& secret);
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  ~Service();

  const fs::path& socket_path() const { return path_; }
  // Starts the program of that attempt, from the standby if there is one.
  pid_t start(const process::Command& command, int attempt);
  // It is then nearer to its end than a new process would be.
  bool standby_is_importing() const { return standby_.is_importing(); }
  void set_stores(std::vector<protocol::Endpoint> stores) { peers_.set(std::move(stores)); }

  // Call it often, and at once when one of interests() is ready. Returns what the supervisor is to
  // be told.
  std::vector<protocol::Message> tend(Clock::time_point now);
  std::vector<pollfd> interests() const;

  // Lines for the rank's log.
  std::vector<std::string> take_log();

  // Whether a loop has state that it has yet to hand over.
  bool is_keeping() const;
  // A loop has handed over its state, and waits to be killed or to go on.
  bool is_parked() const;
  // For a stop the ranks first agree on a step. After a death they cannot.
  enum class Order : uint8_t { stop, halt, go };
  void order(Order order);
  void save_stopped();
  // The program is gone for good. Writes the last checkpoint with the other agents.
  void leave(bool succeeded);
  bool is_saving() const;

 private:
  struct Line {
    Label who;
    pid_t pid = 0;
    int socket = -1;
    bool keeping = false;
    bool parked = false;
  };
  // Where a line's notes go on to.
  struct Partner {
    std::optional<Connection> connection;
    bool lost = false;

    void send(const Peers& peers, const Label& who, std::string note);
  };

  // These two need `mutex_` to be held.
  void in_thread(std::function<void()> work);
  void accept_from(const Fd& listener, bool local);

  void serve_remote(Connection& caller);
  void serve_local(Connection& caller);
  void serve_line(Connection& caller, const Json& request, pid_t pid);
  Json open(Line& line, pid_t pid);
  void hear(Line& line, Connection& caller, Partner& partner);
  void tell(protocol::Message message);
  void wake() const;
  void await_settled(const Connection& caller);
  std::shared_ptr<Bytes> reserve_memory(uint64_t bytes);
  void relieve_memory();
  host::SpareMemory spare_memory();
  void give_up_standby_unless(uint64_t spare_bytes);

  spec::Submission submission_;
  fs::path path_;
  Fd closing_;
  Fd wake_;
  Fd local_;
  Fd remote_;  // from the first `open` on
  Peers peers_;
  Store store_;
  Standby standby_;
  Clock::time_point next_memory_check_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  int threads_ = 0;
  int strangers_ = 0;  // callers who have yet to show that they are agents
  std::list<Line> lines_;
  std::vector<protocol::Message> outbox_;
  std::vector<std::string> log_;
  std::optional<protocol::Stepped> progress_;
  Clock::time_point next_progress_;
  bool given_up_ = false;
  bool stopped_ = false;  // no loop will hand over anything that it has not been ordered to
  bool saving_ = false;

  // Of the present program.
  process::Command command_;
  pid_t pid_ = 0;
  int attempt_ = 0;
  uint64_t loops_ = 0;
  // Of the last of them.
  int loop_size_ = 0;
  std::set<int> in_loop_;
  std::map<uint64_t, uint64_t> runs_;  // the number that tells each loop's run from any other
};

}  // namespace sgang::rank::rescue
