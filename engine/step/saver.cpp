#include "engine/step/saver.h"

#include <algorithm>
#include <thread>

#include "base/text.h"

namespace sgang::engine {
namespace {

void warn(uint64_t step, std::string_view cause) {
  log_line(fmt::format("warning: the checkpoint of step {} was not saved: {}", step, cause));
}

// What cannot be removed now is only in the way, and a later sweep finds it.
void tidy_up(const std::function<void()>& remove) {
  try {
    remove();
  } catch (const InputError&) {
    throw;
  } catch (const Error&) {
    return;
  }
}

bool is_full_disk(const std::exception& error) {
  const std::string_view text = error.what();
  return text.ends_with(errno_text(ENOSPC)) || text.ends_with(errno_text(EDQUOT));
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
  if (!contents.frozen.not_finite.empty())
    throw Error("{} is not finite", contents.frozen.not_finite);
}

}  // namespace

Saver::Saver(const Config& config, comm::Membership& membership)
    : config_(config), membership_(membership), frozen_(config.checkpoint.dir) {}

checkpoint::Id Saver::id_at(uint64_t step, checkpoint::Phase phase) const {
  return {incarnation_, communicator_->generation().number, step, phase};
}

void Saver::queue(std::function<bool()> job) {
  housekeeping_ = std::async(std::launch::async, [this, earlier = std::move(housekeeping_),
                                                  job = std::move(job)]() mutable {
    if (earlier.valid()) earlier.get();
    const std::scoped_lock lock(directory_mutex_);
    return job();
  });
}

void Saver::begin_generation(comm::Communicator& communicator, uint64_t incarnation) {
  communicator_ = &communicator;
  incarnation_ = incarnation;
  manifest_.reset();
  pending_frozen_ = {};
  frozen_.begin_generation();
  if (config_.checkpoint.dir.empty()) return;
  // A node that does not share it would take that for an outage, and delay the right message.
  if (std::error_code ignored; communicator.generation().number == 1)
    fs::create_directories(config_.checkpoint.dir, ignored);
  if (communicator.rank() != 0) return;
  queue([this, first = id_at(0)] {
    tidy_up([&] { directory().abandon_before(first); });
    return true;
  });
}

checkpoint::Manifest Saver::manifest_of(const Contents& contents,
                                        const checkpoint::Progress& progress) const {
  return {.created_ms = unix_ms(),
          .progress = progress,
          .settings = config_.settings,
          .tensors = contents.tensors,
          .files = config_.files,
          .frozen = contents.frozen.tensors,
          .aliases = contents.aliases};
}

void Saver::persist(Need need, const std::function<void()>& work) const {
  // The next periodic save waits for this one, and training with it. That is worth while once in an
  // outage, and not for a full disk, which seldom empties itself.
  const bool patient = need == Need::needed || [this] {
    const std::scoped_lock lock(failures_mutex_);
    return failures_.count() == 0;
  }();
  const auto attempt = [&] {
    try {
      work();
    } catch (const Error& error) {
      if (need == Need::periodic && is_full_disk(error)) throw Unreachable("{}", error.what());
      throw;
    }
  };
  try {
    outlast_outage(attempt, patient ? longest_outage() : 0ms);
  } catch (const Unreachable& error) {
    if (!std::string_view(error.what()).ends_with(errno_text(ENOENT))) throw;
    // The directory has not come back, so someone has removed it.
    make_directories(config_.checkpoint.dir);
    outlast_outage(work, 0ms);
  }
}

checkpoint::Shard Saver::write(const fs::path& checkpoint, int rank, const Contents& contents,
                               Need need) {
  require_sound(contents);
  checkpoint::Shard shard;
  persist(need, [&] {
    refresh_if_missing(config_.checkpoint.dir);
    make_subdirectory(checkpoint);
    frozen_.write(contents.frozen, checkpoint);
    shard = checkpoint::write_safetensors(checkpoint / checkpoint::Shard::file_name(rank),
                                          contents.slices);
  });
  return shard;
}

void Saver::start(const std::function<Contents()>& take, const checkpoint::Progress& progress,
                  Need need) {
  const auto began = started_ = Clock::now();
  need_ = need;
  // An abandoned write may still be reading the snapshot.
  await_writing();
  const int rank = communicator_->rank();
  Contents taken = take();
  manifest_ = manifest_of(taken, progress);
  pending_frozen_ = {.files = taken.frozen.files};
  layout_ = taken.layout;
  std::promise<void> copied;
  copied_ = copied.get_future();
  auto work = [this, rank, need, path = directory().path_of(id_at(progress.step)),
               contents = std::move(taken), copied = std::move(copied)]() mutable {
    // Keeping the room spares the next copy its page faults. State is shared out to save memory.
    Floats borrowed;
    {
      // However this block is left, the promise goes with it and its waiter is freed.
      const std::promise<void> guard = std::move(copied);
      if (contents.copy) copy_into(contents.sparing ? borrowed : snapshot_, contents);
    }
    return write(path, rank, contents, need);
  };
  shard_ = std::async(std::launch::async, std::move(work));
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

Saver::Written Saver::await_own_shard() {
  try {
    return {shard_.get(), true, layout_};
  } catch (const Error& error) {
    warn(manifest_->progress.step, error.what());
    Written none;
    // Its end says the most.
    const std::string_view cause = error.what();
    cause.copy(none.cause.data(), none.cause.size() - 1,
               cause.size() - std::min(cause.size(), none.cause.size() - 1));
    return none;
  }
}

bool Saver::finish(Keep keep) {
  if (!manifest_) return true;
  const auto began = Clock::now();
  written_.assign(communicator_->size(), {});
  written_[communicator_->rank()] = await_own_shard();
  communicator_->run(
      {.verb = comm::Verb::allgather, .buffer = comm::Buffer::of(std::span(written_))});
  if (communicator_->rank() == 0) published();
  paused_ += Clock::now() - began;
  return publish_pending(keep);
}

void Saver::finish_through_files() {
  if (!manifest_ || !shard_.valid()) return;
  const fs::path path = directory().path_of(id_at(manifest_->progress.step));
  const auto receipt = [&](size_t rank) { return path / fmt::format(".written-{}", rank); };
  const auto began = Clock::now();
  const Written own = await_own_shard();
  // A peer's shard may take as long again as this one did.
  const auto deadline = Clock::now() + (Clock::now() - began) + 10s;
  const auto await = [&](const fs::path& file) {
    for (; Clock::now() < deadline; std::this_thread::sleep_for(10ms)) {
      if (std::ranges::binary_search(list_directory(path), file.filename().native())) return true;
    }
    return false;
  };
  if (!own.ok) return;
  if (communicator_->rank() != 0) {
    manifest_.reset();
    replace_file(receipt(communicator_->rank()),
                 fmt::format("{} {} {}", own.shard.bytes, own.shard.checksum, own.layout),
                 Durability::synced);
    // The first rank to exit ends the job, rank 0's work included.
    await("manifest.json");
    return;
  }
  written_.assign(communicator_->size(), own);
  for (size_t rank = 1; rank < written_.size(); ++rank) {
    if (!await(receipt(rank))) return;
    std::vector<uint64_t> numbers;
    for (const std::string& word : split(read_file(receipt(rank)), ' '))
      numbers.push_back(to_number<uint64_t>(word).value_or(0));
    written_[rank] = {{numbers.at(0), numbers.at(1)}, true, numbers.at(2)};
    fs::remove(receipt(rank));
  }
  publish_pending(Keep::as_configured);
  published();
}

void Saver::discard() {
  if (!manifest_) return;
  await_writing();
  manifest_.reset();
}

bool Saver::publish_pending(Keep keep) {
  const checkpoint::Id id = id_at(manifest_->progress.step);
  checkpoint::Manifest manifest = *std::move(manifest_);
  manifest_.reset();
  for (const Written& written : written_) manifest.shards.push_back(written.shard);
  std::string cause;
  if (const auto bad = std::ranges::find(written_, false, &Written::ok); bad != written_.end()) {
    cause = bad->cause.data();
  } else if (std::ranges::count(written_, layout_, &Written::layout) != std::ssize(written_)) {
    cause = "the ranks' states have different tensors";
    if (communicator_->rank() == 0) warn(id.step, cause);
  }
  const bool whole = cause.empty();
  if (!whole) failed(started_, cause);
  if (communicator_->rank() != 0) {
    const std::scoped_lock lock(failures_mutex_);
    if (whole) failures_.clear();
    return whole;
  }

  queue([this, id, whole, keep, need = need_, began = started_, paused = paused_,
         manifest = std::move(manifest), frozen = std::exchange(pending_frozen_, {})] {
    try {
      if (whole) return publish(id, manifest, frozen, keep, need, paused), true;
    } catch (const InputError&) {
      throw;
    } catch (const Error& error) {
      warn(id.step, error.what());
      failed(began, error.what());
    }
    // What a failed attempt wrote would only fill the disk further.
    tidy_up([&] { directory().abandon(id); });
    return false;
  });
  return whole;
}

void Saver::publish(const checkpoint::Id& id, const checkpoint::Manifest& manifest,
                    const FrozenStore::Snapshot& frozen, Keep keep, Need need,
                    Clock::duration paused) {
  persist(need, [&] { directory().commit(id, manifest); });
  log_line(
      fmt::format("saved step {}; training paused {:.1f} ms", id.step, 1e3 * to_seconds(paused)));
  {
    const std::scoped_lock lock(failures_mutex_);
    failures_.clear();
  }
  // An early checkpoint may have overtaken this one.
  newest_ = std::max(newest_, id);
  if (newest_ == id) membership_.report(protocol::Saved{id.step});
  const size_t least = keep == Keep::all ? SIZE_MAX : keep == Keep::previous ? 2 : 1;
  // Inside a step its loss is not known yet, which is what vouches for the step before.
  const uint64_t unproven = id.phase == checkpoint::Phase::in_step ? 2 : 0;
  tidy_up([&] {
    const bool swept =
        retention_.published(directory(), id, std::max<size_t>(config_.checkpoint.keep, least),
                             id.step - std::min(id.step, unproven));
    frozen_.published(frozen, swept);
  });
}

bool Saver::save_alone(const checkpoint::Id& id, const checkpoint::Progress& progress,
                       const Contents& contents, Keep keep, Clock::duration paused) {
  const std::scoped_lock lock(directory_mutex_);
  try {
    checkpoint::Manifest manifest = manifest_of(contents, progress);
    manifest.shards = {write(directory().path_of(id), 0, contents, Need::needed)};
    publish(id, manifest, contents.frozen, keep, Need::needed, paused);
    return true;
  } catch (const Error& error) {
    warn(id.step, error.what());
  }
  tidy_up([&] { directory().abandon(id); });
  return false;
}

void Saver::failed(Clock::time_point began, const std::string& cause) {
  const std::scoped_lock lock(failures_mutex_);
  failures_.add(began);
  failure_ = cause;
}

std::string Saver::failure() const {
  const std::scoped_lock lock(failures_mutex_);
  return failure_;
}

std::optional<int> Saver::too_many_failures() const {
  const std::scoped_lock lock(failures_mutex_);
  const bool too_many = communicator_->rank() == 0 && failures_.too_many(Clock::now());
  return too_many ? std::optional(failures_.count()) : std::nullopt;
}

bool Saver::published() { return !housekeeping_.valid() || housekeeping_.get(); }

}  // namespace sgang::engine
