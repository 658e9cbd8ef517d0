#include "comm/core/timeline.h"

#include <fcntl.h>

#include <map>

#include "base/file.h"
#include "base/json.h"
#include "comm/core/relay.h"
#include "comm/core/signature.h"

namespace sgang::comm {
namespace {

class TraceFile {
 public:
  explicit TraceFile(const fs::path& path) : file_(open_file(path, O_WRONLY | O_CREAT | O_TRUNC)) {}
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile() { write_fully(file_.get(), unwritten_ + (empty_ ? "[]\n" : "\n]\n")); }

  // By the clock on the wall, so that the ranks' files line up.
  void add(MemberId member, const char* phase, std::string_view name, Json event = {}) {
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    event.update({{"name", name},
                  {"ph", phase},
                  {"cat", "comm"},
                  {"pid", member},
                  {"tid", 0},
                  {"ts", now / 1us}});
    unwritten_ += (std::exchange(empty_, false) ? "[\n" : ",\n") + dump_json(event);
    if (Clock::now() - written_ < 250ms) return;
    write_fully(file_.get(), std::exchange(unwritten_, {}));
    written_ = Clock::now();
  }

 private:
  Fd file_;
  std::string unwritten_;
  Clock::time_point written_;
  bool empty_ = true;
};

class Traced final : public Relay {
 public:
  Traced(std::unique_ptr<Communicator> inner, std::shared_ptr<TraceFile> file)
      : Relay(std::move(inner)), file_(std::move(file)), self_(generation().members[rank()]) {
    file_->add(self_.id, "M", "process_name", {{"args", {{"name", self_.name}}}});
    file_->add(self_.id, "i", fmt::format("generation {}", generation().number),
               {{"args", {{"ranks", size()}}}});
  }

  Ticket start(const Operation& operation) override {
    const Ticket ticket = inner().start(operation);
    verbs_[ticket] = operation.verb;
    file_->add(self_.id, "b", name_of(operation.verb),
               {{"id", id_of(ticket)}, {"args", {{"bytes", operation.buffer.bytes()}}}});
    return ticket;
  }

  void wait(Ticket ticket) override {
    file_->add(self_.id, "B", "wait");
    try {
      inner().wait(ticket);
    } catch (const Error& error) {
      file_->add(self_.id, "E", "wait", {{"args", {{"error", error.what()}}}});
      throw;
    }
    file_->add(self_.id, "E", "wait");
    if (const auto verb = verbs_.extract(ticket)) {
      file_->add(self_.id, "e", name_of(verb.mapped()), {{"id", id_of(ticket)}});
    }
  }

 private:
  std::string id_of(Ticket ticket) const {
    return fmt::format("{}.{}.{}", self_.id, generation().number, static_cast<uint64_t>(ticket));
  }

  std::shared_ptr<TraceFile> file_;
  Member self_;
  std::map<Ticket, Verb> verbs_;
};

}  // namespace

std::unique_ptr<Backend> with_timeline(std::unique_ptr<Backend> backend, const std::string& path) {
  return wrap_backend(std::move(backend), [file = std::make_shared<TraceFile>(path)](
                                              std::unique_ptr<Communicator> inner) {
    return std::make_unique<Traced>(std::move(inner), file);
  });
}

}  // namespace sgang::comm
