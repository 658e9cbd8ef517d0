// ZeRO. Each rank updates an even share of every unit. Stage 1 shares out the optimizer's state,
// stage 2 the gradients too, and stage 3 the weights as well.

#include <algorithm>
#include <map>
#include <set>

#include "engine/strategy/strategy.h"
#include "engine/strategy/sums.h"

namespace sgang::engine {
namespace {

class Zero final : public Strategy {
 public:
  Zero(const TrainConfig& train, const std::vector<Unit>& units, Processors processors)
      : Strategy(train, units, processors.model,
                 train.offload ? processors.host : processors.model),
        whole_weights_(train.strategy != StrategyKind::zero3),
        // A sum over a rank's own passes would depend on how many ranks there are.
        whole_gradients_(train.strategy == StrategyKind::zero1 && !train.reproducible) {}

  std::span<const TensorView> acquire(size_t unit, Direction direction) override {
    const std::span<const TensorView> views = Strategy::acquire(unit, direction);
    if (!whole_weights_) in_use_.insert(unit);
    // The next unit's weights arrive while this one computes.
    for (size_t next = unit; !whole_weights_;) {
      next += direction == Direction::forward ? 1 : -1;
      if (next >= layout().unit_count()) break;
      for (const Layout::Address& address : layout().addresses(next)) fetch(address.unit);
      if (!layout().addresses(next).empty()) break;
    }
    return views;
  }

  void release(size_t unit) override {
    communicator().poll();
    if (in_use_.erase(unit) == 0) return;
    for (const Layout::Address& address : layout().addresses(unit)) {
      const auto shares_it = [&](size_t other) {
        return std::ranges::count(layout().addresses(other), address.unit, &Layout::Address::unit) >
               0;
      };
      if (std::ranges::none_of(in_use_, shares_it)) fetched_.give_back(address.unit);
    }
  }

  void commit(const Update& update) override {
    Strategy::commit(update);
    stale_ = true;
  }

  std::vector<Share> begin_evaluation(size_t samples, size_t most) override {
    refresh();
    return whole_weights_ ? Strategy::begin_evaluation(samples, most) : in_step(samples, most);
  }

 private:
  bool offloaded() const { return &portion().compute() != &compute(); }
  size_t count_of(size_t unit) const { return layout().unit_place(unit).count; }
  Share own_run(size_t unit) const {
    const Share mine = own_share(count_of(unit));
    return {layout().unit_place(unit).first + mine.first, mine.count};
  }

  bool arrange() override {
    arriving_.clear();
    in_use_.clear();
    leaving_.clear();
    travelling_.reset();
    fetched_.give_back_all();
    written_.give_back_all();
    stale_ = true;
    const std::pair position(communicator().rank(), communicator().size());
    if (std::exchange(position_, position) == position) return true;
    std::vector<Share> runs;
    for (size_t unit = 0; unit < layout().unit_count(); ++unit) runs.push_back(own_run(unit));
    shard_.resize(0);
    on_host_.clear();
    if (whole_weights_) weights_.reserve(layout().size());
    portion().assign(runs, offloaded() ? nullptr : weights_.data());
    if (!whole_gradients_) shard_.resize(portion().size());
    return false;
  }

  // Weights.

  // Starts to put a unit together, of which this rank has its own run.
  void gather(size_t unit, float* into) {
    const Share mine = own_share(count_of(unit));
    if (into + mine.first != portion().weights(unit)) {
      compute().copy(into + mine.first, portion().weights(unit), mine.count * sizeof(float));
    }
    arriving_[unit] = communicator().start({comm::Verb::allgather, buffer(into, count_of(unit))});
  }

  // Not in commit(), which must not fail.
  void refresh() {
    if (!std::exchange(stale_, false) || !whole_weights_) return;
    for (size_t unit = 0; unit < layout().unit_count(); ++unit) {
      if (count_of(unit) > 0) gather(unit, weights_.data() + layout().unit_place(unit).first);
    }
  }

  void fetch(size_t unit) {
    if (!fetched_.holds(unit)) gather(unit, fetched_.take(unit, count_of(unit)));
  }

  const float* weights_of(size_t unit) override {
    if (!whole_weights_) fetch(unit);
    if (const auto ticket = arriving_.extract(unit)) communicator().wait(ticket.mapped());
    return whole_weights_ ? weights_.data() + layout().unit_place(unit).first
                          : fetched_.take(unit, count_of(unit));
  }

  // Gradients.

  // As many passes on every rank.
  std::vector<Share> in_step(size_t samples, size_t most) const {
    return cut_into_passes(own_share(samples), most, divide_up(samples, communicator().size()));
  }

  std::vector<Share> plan(size_t samples) override {
    refresh();
    if (whole_gradients_) {
      std::vector<Share> passes = cut_into_passes(own_share(samples), config().micro_batch);
      gradients_.begin(passes.size());
      for (size_t unit = layout().unit_count(); passes.empty() && unit-- > 0;) scatter_whole(unit);
      return passes;
    }
    if (!config().reproducible) {
      std::vector<Share> passes = in_step(samples, config().micro_batch);
      terms_ = passes.size();
      return passes;
    }
    // The shards are dealt round, so that each pass brings the next few in the tree's order.
    terms_ = std::min<size_t>(config().shards, samples);
    std::vector<Share> passes;
    for (size_t first = 0; first < terms_; first += communicator().size()) {
      const size_t shard = first + communicator().rank();
      passes.push_back(shard < terms_ ? share_of(samples, config().shards, shard) : Share{});
    }
    return passes;
  }

  float* gradients_of(size_t unit) override {
    if (whole_gradients_) return gradients_.room_for(unit);
    // A tied unit is written first in one pass, and may be the last of the one before. A
    // processor that computes moves little meanwhile, which is not worth a second unit's room.
    if (travelling_ && (travelling_->first == unit || compute().device() == nullptr)) collect();
    return written(unit);
  }
  float* written(size_t unit) { return written_.take(unit, count_of(unit)); }

  void take_gradient(size_t unit) override {
    if (whole_gradients_) {
      if (gradients_.add(unit)) scatter_whole(unit);
    } else if (count_of(unit) > 0) {
      // On a GPU, one unit travels while the next is computed.
      collect();
      if (idle()) compute().run(cuda::Zero{count_of(unit), written(unit)});
      travelling_ = {unit, pass()};
      config().reproducible ? exchange(unit) : scatter(unit, written(unit));
    }
    communicator().poll();
  }

  void scatter(size_t unit, float* values) {
    if (count_of(unit) == 0) return;
    leaving_.push_back(
        communicator().start({comm::Verb::reduce_scatter, buffer(values, count_of(unit))}));
  }
  void scatter_whole(size_t unit) {
    scatter(unit, gradients_.sum() + layout().unit_place(unit).first);
  }

  // How many ranks had a shard in a pass.
  int senders_in(size_t number) const {
    const size_t size = communicator().size();
    return static_cast<int>(std::min(size, terms_ - number * size));
  }

  // Each rank's part of the unit goes to it as it is, to be added there.
  void exchange(size_t unit) {
    comm::Communicator& ranks = communicator();
    const size_t mine = own_share(count_of(unit)).count;
    const int senders = senders_in(pass());
    received_.reserve(mine * ranks.size());
    for (int peer = 0; peer < ranks.size(); ++peer) {
      if (peer == ranks.rank()) continue;
      const Share theirs = share_of(count_of(unit), ranks.size(), peer);
      const auto start = [&](comm::Verb verb, float* values, size_t count) {
        leaving_.push_back(
            ranks.start({.verb = verb, .buffer = buffer(values, count), .peer = peer}));
      };
      if (peer < senders) start(comm::Verb::receive, received_.data() + peer * mine, mine);
      if (ranks.rank() < senders)
        start(comm::Verb::send, written(unit) + theirs.first, theirs.count);
    }
  }

  void collect() {
    for (const comm::Ticket ticket : std::exchange(leaving_, {})) communicator().wait(ticket);
    if (!travelling_) return;
    const auto [unit, number] = *std::exchange(travelling_, {});
    const Share mine = own_share(count_of(unit));
    const float* const own = written(unit) + mine.first;
    if (!config().reproducible) shard_.add(number, terms_, portion().packed(unit), own);
    for (int peer = 0; config().reproducible && peer < senders_in(number); ++peer) {
      shard_.add(number * communicator().size() + peer, terms_, portion().packed(unit),
                 peer == communicator().rank() ? own : received_.data() + peer * mine.count);
    }
    written_.give_back(unit);
  }

  void finish_reducing() override {
    collect();
    for (const auto& [unit, ticket] : std::exchange(arriving_, {})) communicator().wait(ticket);
    fetched_.give_back_all();
    if (!offloaded()) return;
    on_host_.reserve(portion().size());
    for (size_t unit = 0; unit < layout().unit_count(); ++unit) {
      const auto [first, count] = portion().packed(unit);
      const float* const from =
          whole_gradients_ ? gradients_.sum() + own_run(unit).first : shard_.sum() + first;
      compute().copy(on_host_.data() + first, from, count * sizeof(float));
    }
  }

  Portion::Gradients reduced() const override {
    if (offloaded()) return {on_host_.data(), false};
    return {whole_gradients_ ? gradients_.sum() : shard_.sum(), whole_gradients_};
  }

  void combine(std::span<int64_t> values, comm::Reduction reduction) override {
    communicator().run({comm::Verb::allreduce, comm::Buffer::of(values), reduction});
  }

  const bool whole_weights_;
  const bool whole_gradients_;
  std::pair<int, int> position_;  // the rank and size that the portion is for

  cuda::Array<float> weights_{compute()};
  bool stale_ = true;  // the other ranks' runs in weights_ are
  UnitBuffers fetched_{compute()};
  std::set<size_t> in_use_;
  std::map<size_t, comm::Ticket> arriving_;

  Accumulator gradients_{layout(), compute()};
  UnitBuffers written_{compute()};
  std::optional<std::pair<size_t, size_t>> travelling_;  // a unit and its pass
  std::vector<comm::Ticket> leaving_;
  cuda::Array<float> received_{compute()};
  size_t terms_ = 0;
  RunningSum shard_{compute(), config().reproducible};
  cuda::Array<float> on_host_{portion().compute()};
};

}  // namespace

std::unique_ptr<Strategy> make_zero(const TrainConfig& config, const std::vector<Unit>& units,
                                    Processors processors) {
  return std::make_unique<Zero>(config, units, processors);
}

}  // namespace sgang::engine
