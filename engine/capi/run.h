#pragma once

#include "engine/capi/metrics.h"
#include "engine/capi/state.h"
#include "engine/capi/sum.h"
#include "engine/step/early_saver.h"
#include "engine/step/transaction.h"

namespace sgang::capi {

// The engine's transaction, over state that a program owns.
class Run final : engine::Transaction {
 public:
  struct Program {
    std::function<void(State&)> save;
    std::function<void(const State&)> load;
  };

  // `config` must outlast it, and may change until join().
  Run(Group& group, engine::Config& config, Program program);
  ~Run() override;

  Group& group() const { return group_; }
  void set(std::string_view key, const std::string& value);
  // The result lasts until the next call.
  const std::string& get(std::string_view key);
  sgang_status join();
  sgang_progress where() const;
  void seek(uint64_t epoch, uint64_t offset);

  sgang_status begin();
  void reduce(Sum& sum, const std::optional<comm::Buffer>& shared);
  void commit(uint64_t samples, double loss, double lr);

  void pause(bool in_step, uint64_t samples);
  void unpause() { early_.cancel(); }
  sgang_status complete();
  // Has a pause in this process save at once. Safe in a signal handler.
  static void note_stop();

  void report(std::string_view name, double value) {
    metrics_.figure(progress().step, name, value);
  }
  sgang_status finish();
  void conclude();
  // Only the first reason counts.
  void fail(const std::string& reason);

 private:
  engine::StateSummary& summary() override { return own_; }
  const engine::StateSummary& summary() const override { return own_; }
  bool replicated() const override { return true; }
  bool reconcile(comm::Communicator& communicator) override;
  engine::Saver::Contents contents() override;
  engine::Saver::Contents copy_share(State& state, size_t parts, size_t index,
                                     engine::FrozenStore::Check check);

  bool saves() const { return !config_.checkpoint.dir.empty(); }
  void require_running() const;
  // Runs `work` in this generation. If that has ended, or does, enters the next.
  sgang_status or_regroup(const std::function<sgang_status()>& work);
  void interrupted(const comm::Broken& broken);
  void enter_generation();
  sgang_status regroup();
  void describe(State& state);
  void exchange_summaries();
  void catch_up();
  void load_alone();
  void load(const char* source, checkpoint::Settings stored = {});
  // A collective, since each rank may have given a loss of its own. Gives up a pending checkpoint
  // that a bad loss has followed. False if the last step's loss was bad.
  bool agree_on_losses();
  void save_now(Occasion occasion);
  Clock::time_point when_due(const checkpoint::Id& id) const;
  void send_to(int peer);
  void receive_from(int peer);

  Group& group_;
  engine::Config& settings_;
  Program program_;
  Metrics metrics_;
  engine::StateSummary own_;
  std::optional<std::string> broken_;  // why this generation ended
  bool first_in_process_ = false;
  bool joined_ = false;
  bool reduced_ = false;
  bool concluded_ = false;
  bool went_back_ = false;
  bool failed_ = false;
  bool half_entered_ = false;  // the state may be part loaded, and is not to be used or saved
  bool program_checks_shapes_ = false;
  std::string answer_;
  // While the program loads.
  std::string source_;
  checkpoint::Settings stored_;

  // A loss is bad if it is not finite.
  bool bad_loss_after_pending_ = false;
  State saved_{group_};

  State paused_{group_};
  bool reduced_since_pause_ = false;
  checkpoint::Id resumed_from_;
  engine::EarlySaver early_;

  // What operations use, which must outlast a broken generation.
  std::vector<engine::StateSummary> summaries_;
  std::array<int32_t, 2> bad_losses_{};
  State passed_{group_};
  bool packed_ = false;
  std::string listing_;
  uint64_t listing_size_ = 0;
};

}  // namespace sgang::capi
