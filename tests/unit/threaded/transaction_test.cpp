// What a rank does on entering a generation in which rank 0 is another member than before.

#include "engine/step/transaction.h"

#include <future>

#include "../../comm/unconnected.h"
#include "../support/support.h"

namespace sgang::test {
namespace {

struct Listening final : comm::Membership {
  comm::Communicator* join(const std::string&) override { return nullptr; }
  void leave() override {}
  bool supervised() const override { return true; }
  bool stop_requested() const override { return false; }
  bool regroup_requested() const override { return false; }
  void report(const protocol::Message& message) override {
    if (std::holds_alternative<protocol::Saved>(message)) on_saved();
  }

  std::function<void()> on_saved;
};

struct OneValue final : engine::Transaction {
  using Transaction::advance;
  using Transaction::saver_;
  using Transaction::time_to_save;
  using Transaction::Transaction;

  engine::StateSummary& summary() override { return own; }
  const engine::StateSummary& summary() const override { return own; }
  bool replicated() const override { return true; }
  bool reconcile(comm::Communicator&) override {
    if (on_reconcile) on_reconcile();
    engine::share_requests({own, peer}, own);
    return false;
  }
  engine::Saver::Contents contents() override {
    return {.tensors = {tensor},
            .slices = {{tensor, 0, value}},
            .sound = [](const checkpoint::Slice&) { return true; }};
  }

  engine::StateSummary own;
  engine::StateSummary peer;
  std::function<void()> on_reconcile;
  checkpoint::Tensor tensor{"weights/one", {1}};
  std::array<float, 1> value{};
};

}  // namespace

TEST_CASE("a new rank 0 goes on with the survivors' interval between checkpoints") {
  const engine::Config config{.checkpoint = {.every_seconds = 600}};
  Listening membership;
  OneValue run(config, membership);
  Unconnected first(1, 0);
  run.enter(first);
  CHECK(!run.time_to_save());
  run.peer.since_save = 601s;
  Unconnected second(2, 0);
  run.enter(second);
  CHECK(run.time_to_save());
}

TEST_CASE("a rank that is no longer rank 0 finishes publishing before it meets the new one") {
  const TemporaryDirectory directory;
  const engine::Config config{.checkpoint = {.dir = directory.path(), .every_steps = 1}};
  std::promise<void> met;
  std::atomic<bool> met_while_publishing = false;
  Listening membership;
  // Publishing lasts long enough for a rank that does not wait for it to get ahead.
  membership.on_saved = [&] {
    met_while_publishing = met.get_future().wait_for(200ms) == std::future_status::ready;
  };
  OneValue run(config, membership);
  Unconnected as_rank_zero(1, 0);
  run.enter(as_rank_zero);
  run.advance({.step = 1});
  CHECK(membership.step() == 1);
  run.keep_saving();
  REQUIRE(run.saver_.finish());

  run.on_reconcile = [&] { met.set_value(); };
  Unconnected as_rank_one(2, 1);
  run.enter(as_rank_one);
  REQUIRE(run.saver_.published());
  CHECK(!met_while_publishing);
  CHECK(checkpoint::Directory(directory.path()).committed().size() == 1);
}

}  // namespace sgang::test
