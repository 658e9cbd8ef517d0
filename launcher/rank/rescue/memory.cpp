#include "launcher/rank/rescue/memory.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "base/error.h"
#include "base/file.h"

namespace sgang::rank::rescue {
namespace {

constexpr size_t copies_of_a_rank = 2;

bool is_same_state(const Label& one, const Label& other) {
  return std::tie(one.loop, one.attempt, one.updates) ==
         std::tie(other.loop, other.attempt, other.updates);
}

bool replaces(const Label& newer, const Label& older) {
  return newer.loop == older.loop && newer.replicated == older.replicated &&
         (newer.replicated || newer.rank == older.rank);
}

void append_note(std::string& text, NoteKind kind, const Label& label, std::string_view content) {
  const std::array<uint64_t, 4> header{static_cast<uint64_t>(kind), label.mark, label.updates,
                                       content.size()};
  text.append(reinterpret_cast<const char*>(header.data()), sizeof header).append(content);
}

}  // namespace

std::shared_ptr<Bytes> memory_of_size(uint64_t size) {
  // Growing past it would raise SIGXFSZ.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur)
    throw Error("it is larger than `ulimit -f` allows");
  Fd file(::memfd_create("sgang-rescue", MFD_CLOEXEC));
  if (!file || ::ftruncate(file.get(), static_cast<off_t>(size)) != 0)
    throw_errno("cannot set memory aside");
  return std::make_shared<Bytes>(Bytes{std::move(file), size});
}

void Memory::add_note(const Label& label, NoteKind kind, bool pinned, bool own,
                      std::string content) {
  const std::scoped_lock lock(mutex_);
  if (own) own_ranks_.insert(label.rank);
  Trail& trail = trails_[{label.loop, label.attempt, label.rank}];
  if (kind == NoteKind::beginning) {
    trail.beginning = std::make_shared<const std::string>(std::move(content));
    return;
  }
  trail.notes.push_back({label, kind, pinned, std::move(content), trail.beginning});
  if (kind != NoteKind::commit) return;
  // One more than the copies, since a commit comes before its copy.
  auto pins = std::ranges::count_if(trail.notes, &Note::pinned);
  std::erase_if(trail.notes, [&](const Note& note) {
    if (note.pinned && std::cmp_less_equal(pins--, copies_of_a_rank + 1)) return false;
    return note.label.mark + most_replayed_commits < label.mark;
  });
}

std::shared_ptr<Bytes> Memory::make_room_for(const Label& label) {
  const std::scoped_lock lock(mutex_);
  const auto is_older = [&](const Copy& copy) { return replaces(label, copy.label); };
  if (std::cmp_less(std::ranges::count_if(copies_, is_older), copies_of_a_rank)) return nullptr;
  const auto oldest = std::ranges::find_if(copies_, is_older);
  std::shared_ptr<Bytes> bytes = std::move(oldest->bytes);
  copies_.erase(oldest);
  return bytes.use_count() == 1 ? bytes : nullptr;
}

void Memory::add_copy(const Label& label, std::shared_ptr<Bytes> bytes) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(copies_, [&](const Copy& copy) {
    return replaces(label, copy.label) && is_same_state(label, copy.label) &&
           copy.label.mark == label.mark;
  });
  copies_.push_back({label, std::move(bytes)});
}

bool Memory::drop_older_copies() {
  const std::scoped_lock lock(mutex_);
  std::vector<Copy> newest;
  for (Copy& copy : std::views::reverse(copies_)) {
    const auto is_newer = [&](const Copy& other) { return replaces(other.label, copy.label); };
    if (std::ranges::none_of(newest, is_newer)) newest.insert(newest.begin(), std::move(copy));
  }
  return std::exchange(copies_, newest).size() > newest.size();
}

void Memory::drop_copies() {
  const std::scoped_lock lock(mutex_);
  copies_.clear();
}

uint64_t Memory::size() const {
  const std::scoped_lock lock(mutex_);
  uint64_t total = 0;
  for (const Copy& copy : copies_) total += copy.bytes->size;
  return total;
}

Holdings Memory::holdings() const {
  const std::scoped_lock lock(mutex_);
  Holdings held{.own_ranks = own_ranks_};
  for (const Copy& copy : copies_) held.copies.push_back(copy.label);
  for (const auto& [key, trail] : trails_) {
    for (const Note& note : trail.notes) {
      if (note.kind == NoteKind::commit) held.commits.push_back(note.label);
    }
  }
  return held;
}

SharedBytes Memory::copy(const Choice& choice, int rank) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [label, bytes] : std::views::reverse(copies_)) {
    if (is_same_state(label, choice.copy) && label.replicated == choice.copy.replicated &&
        (label.replicated ? label.mark == choice.copy.mark : label.rank == rank)) {
      return bytes;
    }
  }
  throw Error("the copy of rank {} is no longer there", rank);
}

SharedBytes Memory::notes(const Choice& choice, int rank) const {
  std::string text;
  const std::scoped_lock lock(mutex_);
  const auto trail = trails_.find({choice.copy.loop, choice.copy.attempt, rank});
  if (trail == trails_.end()) throw Error("the notes of rank {} are no longer there", rank);
  for (const Note& note : trail->second.notes) {
    const Label& at = note.label;
    const bool is_first = text.empty();
    if (is_first ? note.kind != NoteKind::commit || at.mark != choice.mark
                 : at.mark > choice.copy.mark + 1 || at.updates > choice.copy.updates) {
      continue;
    }
    if (is_first && note.beginning) append_note(text, NoteKind::beginning, at, *note.beginning);
    append_note(text, note.kind, at, note.content);
  }
  if (text.empty()) throw Error("the notes of rank {} are no longer there", rank);
  const std::shared_ptr<Bytes> bytes = memory_of_size(text.size());
  if (!write_fully(bytes->file.get(), text)) throw_errno("cannot copy the notes");
  return bytes;
}

void Memory::begin(uint64_t loop, int attempt, const std::optional<Label>& chosen) {
  const std::scoped_lock lock(mutex_);
  // A later loop's state is of use when the script gets there again.
  const auto is_past = [&](uint64_t of_loop, int of_attempt) {
    return of_loop < loop || (of_loop == loop && of_attempt < attempt);
  };
  std::erase_if(copies_, [&](const Copy& copy) {
    return is_past(copy.label.loop, copy.label.attempt) &&
           !(chosen && is_same_state(*chosen, copy.label));
  });
  std::erase_if(trails_, [&](const auto& trail) {
    const auto [of_loop, of_attempt, rank] = trail.first;
    return is_past(of_loop, of_attempt) &&
           !(chosen && of_loop == loop && of_attempt == chosen->attempt);
  });
}

void Memory::clear() {
  const std::scoped_lock lock(mutex_);
  copies_.clear();
  trails_.clear();
}

}  // namespace sgang::rank::rescue
