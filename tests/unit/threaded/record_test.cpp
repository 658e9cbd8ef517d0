#include "../support/support.h"
#include "launcher/jobfile/job_file.h"
#include "launcher/queue/observer.h"
#include "launcher/store/log_spool.h"
#include "launcher/store/logs.h"
#include "launcher/store/output.h"
#include "launcher/supervisor/journal.h"

namespace sgang::test {

TEST_CASE("the journal and the ranks' output end up in the record") {
  const TemporaryDirectory home;
  ::setenv("SGANG_HOME", home.path().c_str(), 1);
  spec::Submission submission{
      spec::parse_job("{name: a, command: x}", "job.yaml", "/", {{}, "/c"}).job};
  const store::Record record = store::Record::create(submission, {.foreground = true});
  CHECK(queue::observe(record).state == store::State::Pending);
  record.save(store::Request{.replicas = 3});
  {
    supervisor::Inbox inbox;
    supervisor::Journal journal(record, {1}, 1, {}, inbox);
    std::vector<supervisor::Event> events;
    const auto await = [&]<typename Kind>(const Kind&) {
      for (;;) {
        const auto found = std::ranges::find_if(
            events, [](const auto& event) { return std::holds_alternative<Kind>(event); });
        if (found != events.end()) {
          Kind event = std::get<Kind>(*found);
          events.erase(found);
          return event;
        }
        pollfd interest = inbox.interest();
        REQUIRE(::poll(&interest, 1, 30'000) == 1);
        for (supervisor::Event& event : inbox.take()) events.push_back(std::move(event));
      }
    };
    journal.log("first");
    for (uint64_t step = 1; step <= 100; ++step) journal.publish({.step = step}, {}, step == 100);
    CHECK(await(supervisor::event::Flushed{}).written);
    CHECK(record.status().step == 100);
    CHECK(await(supervisor::event::RequestRead{}).request.replicas == 3);

    write_file(record.succession(1), "");
    journal.publish({}, {}, true);
    CHECK(!await(supervisor::event::Flushed{}).written);
    CHECK(record.status().step == 100);
    journal.read_request();
    await(supervisor::event::Superseded{});
  }
  {
    store::Output output(store::log_path(record, "worker-0", 1), false);
    const pid_t child = process::spawn({.arguments = {"sh", "-c", "seq 20000; printf unfinished"},
                                        .descriptors = output.descriptors()});
    output.handed_over();
    CHECK(process::wait_for(child).ok());
    CHECK(output.last_lines().size() == 10);
  }
  store::flush_spool();
  std::vector<std::string> lines;
  store::LogReader(record).read([&](const store::LogLine& line) {
    lines.push_back(fmt::format("{} {}", line.source, line.text));
  });
  REQUIRE(lines.size() == 20'002);
  CHECK(lines[0] == "sgang first");
  CHECK(lines[12'345] == "worker-0 12345");
  CHECK(lines.back() == "worker-0 unfinished");
}

}  // namespace sgang::test
