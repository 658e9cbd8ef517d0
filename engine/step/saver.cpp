#include "engine/step/saver.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::engine {
namespace {

void warn(uint64_t step, const Error& error) {
  log_line(fmt::format("warning: the checkpoint of step {} was not saved: {}", step, error.what()));
}

// Leaves the slices pointing at their copies.
void copy_into(Floats& snapshot, Saver::Contents& from) {
  std::vector<checkpoint::Slice>& slices = from.slices;
  size_t total = 0;
  for (const checkpoint::Slice& slice : slices) total += slice.values.size();
  snapshot.reserve(total);
  float* copy = snapshot.data();
  for (checkpoint::Slice& slice : slices) {
    from.copy(copy, slice.values.data(), slice.values.size_bytes());
    slice.values = {std::exchange(copy, copy + slice.values.size()), slice.values.size()};
  }
}

void require_sound(const Saver::Contents& contents) {
  for (const checkpoint::Slice& slice : contents.slices) {
    if (!contents.sound(slice)) throw Error("{} is not finite", slice.tensor.name);
  }
}

}  // namespace

Saver::Saver(const Config& config, comm::Membership& membership)
    : config_(config), membership_(membership) {}

checkpoint::Id Saver::id_at(uint64_t step) const {
  return {incarnation_, communicator_->generation().number, step};
}

void Saver::queue(std::function<bool()> job) {
  housekeeping_ = std::async(std::launch::async,
                             [earlier = std::move(housekeeping_), job = std::move(job)]() mutable {
                               if (earlier.valid()) earlier.get();
                               return job();
                             });
}

void Saver::begin_generation(comm::Communicator& communicator, uint64_t incarnation) {
  communicator_ = &communicator;
  incarnation_ = incarnation;
  manifest_.reset();
  if (communicator.rank() != 0 || config_.checkpoint.dir.empty()) return;
  queue([this, first = id_at(0)] {
    directory().abandon_before(first);
    return true;
  });
}

void Saver::start(const std::function<Contents()>& take, const checkpoint::Progress& progress) {
  const auto began = Clock::now();
  // An abandoned write may still be reading the snapshot.
  await_writing();
  const int rank = communicator_->rank();
  Contents taken = take();
  manifest_ = {unix_ms(), progress, config_.settings, std::move(taken.tensors), {}, config_.files};
  layout_ = taken.layout;
  std::promise<void> copied;
  copied_ = copied.get_future();
  auto write = [this, rank, path = directory().path_of(id_at(progress.step)),
                contents = std::move(taken), copied = std::move(copied)]() mutable {
    // Keeping the room spares the next copy its page faults. State is shared out to save memory.
    Floats borrowed;
    {
      // However this block is left, the promise goes with it and its waiter is freed.
      const std::promise<void> guard = std::move(copied);
      if (contents.copy) copy_into(contents.sparing ? borrowed : snapshot_, contents);
    }
    require_sound(contents);
    make_directories(path);
    return checkpoint::write_safetensors(path / checkpoint::Shard::file_name(rank),
                                         contents.slices);
  };
  shard_ = std::async(std::launch::async, std::move(write));
  paused_ = Clock::now() - began;
}

void Saver::await_copy() {
  if (!copied_.valid()) return;
  const auto began = Clock::now();
  std::exchange(copied_, {}).wait();
  paused_ += Clock::now() - began;
}

std::optional<uint64_t> Saver::pending() const {
  return manifest_ ? std::optional(manifest_->progress.step) : std::nullopt;
}

bool Saver::writing() const {
  return shard_.valid() && shard_.wait_for(0s) != std::future_status::ready;
}

bool Saver::finish(bool keep_previous) {
  if (!manifest_) return true;
  const checkpoint::Id id = id_at(manifest_->progress.step);
  const auto began = Clock::now();
  written_.assign(communicator_->size(), {});
  try {
    written_[communicator_->rank()] = {shard_.get(), true, layout_};
  } catch (const Error& error) {
    warn(id.step, error);
  }
  communicator_->run(
      {.verb = comm::Verb::allgather, .buffer = comm::Buffer::of(std::span(written_))});

  checkpoint::Manifest manifest = *std::move(manifest_);
  manifest_.reset();
  for (const Written& written : written_) manifest.shards.push_back(written.shard);
  const bool written = std::ranges::all_of(written_, &Written::ok);
  const bool fit = std::ranges::count(written_, layout_, &Written::layout) == std::ssize(written_);
  const bool whole = written && fit;
  if (communicator_->rank() != 0) return whole;
  if (written && !fit) warn(id.step, Error("the ranks' states have different tensors"));

  published();
  paused_ += Clock::now() - began;
  const size_t keep = std::max<size_t>(config_.checkpoint.keep, keep_previous ? 2 : 1);
  queue([this, id, whole, keep, paused = paused_, manifest = std::move(manifest)] {
    bool saved = false;
    try {
      if (whole) {
        directory().commit(id, manifest);
        saved = true;
        log_line(fmt::format("saved step {}; training paused {:.1f} ms", id.step,
                             1e3 * to_seconds(paused)));
        membership_.report(protocol::Saved{id.step});
        directory().prune(keep);
      }
    } catch (const InputError&) {
      throw;
    } catch (const Error& error) {
      if (!saved) warn(id.step, error);
    }
    // What a failed attempt wrote would only fill the disk further.
    directory().abandon_before({id.incarnation, id.generation, id.step + 1});
    return saved;
  });
  return whole;
}

bool Saver::published() { return !housekeeping_.valid() || housekeeping_.get(); }

}  // namespace sgang::engine
