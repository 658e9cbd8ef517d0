#include "comm/ucx/stall.h"

#include <bit>
#include <numeric>

#include "base/text.h"

namespace sgang::comm::ucx {

StallWatch::StallWatch(Links& links, const Generation& generation, int rank,
                       const UcxOptions& options)
    : links_(links),
      generation_(generation),
      rank_(rank),
      patience_(options.stall_warning),
      report_(options.report ? options.report : log_line) {}

void StallWatch::tick(uint64_t number, Signature signature, Clock::duration waited) {
  const int size = links_.topology().size();
  const int turn = static_cast<int>(std::bit_width(static_cast<unsigned>(rank_)));
  if (number > settled_ && waited > patience_ + turn * patience_ / 8) {
    settled_ = asked_ = number;
    asked_after_ = waited;
    started_.assign(size, 0);
    std::vector<int> everyone(size);
    std::iota(everyone.begin(), everyone.end(), 0);
    links_.look_up(everyone);
    for (const int peer : everyone) {
      if (peer != rank_) links_.tell(peer, {.kind = Note::Kind::question, .ours = number});
    }
  }
  if (number != asked_ || waited < asked_after_ + patience_ / 4) return;
  asked_ = 0;

  constexpr size_t most_named = 32;
  std::vector<std::string> missing;
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank_ && started_[peer] < number) missing.push_back(generation_.members[peer].name);
  }
  if (missing.empty()) return;
  if (const size_t all = missing.size(); all > most_named) {
    missing.resize(most_named);
    missing.push_back(fmt::format("and {} more", all - most_named));
  }
  report_(fmt::format("warning: {} has waited {:.0f} s for {}", describe(signature),
                      to_seconds(waited), join(missing, ", ")));
}

void StallWatch::hear(const Note& note, uint64_t started) {
  if (note.kind == Note::Kind::question) {
    settled_ = std::max(settled_, note.ours);
    links_.look_up({note.sender});
    links_.tell(note.sender, {.kind = Note::Kind::answer, .ours = started});
  } else if (!started_.empty()) {
    started_.at(note.sender) = note.ours;
  }
}

}  // namespace sgang::comm::ucx
