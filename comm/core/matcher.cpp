#include "comm/core/matcher.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace sgang::comm {
namespace {

struct Difference {
  std::string one;
  std::string other;
};

std::optional<Difference> compare_tensors(const TensorSpec& one, const TensorSpec& other,
                                          bool rows_may_differ) {
  const auto differ = [&](const auto& describe) {
    return Difference{describe(one), describe(other)};
  };
  if (one.label != other.label || one.type != other.type)
    return differ([](const TensorSpec& each) { return "type " + each.label; });
  if (one.memory != other.memory) {
    return differ([](const TensorSpec& each) {
      return each.memory == Memory::host ? "a tensor on the CPU" : "a tensor on a GPU";
    });
  }
  const int skipped = rows_may_differ ? 1 : 0;
  if (std::equal(one.shape.begin() + skipped, one.shape.end(), other.shape.begin() + skipped,
                 other.shape.end())) {
    return std::nullopt;
  }
  return differ([](const TensorSpec& each) {
    return fmt::format("shape [{}]", fmt::join(each.shape, ", "));
  });
}

bool collects_rows(Collective collective) {
  return collective == Collective::allgather || collective == Collective::alltoall;
}

std::optional<Difference> compare_requests(const NamedRequest& one, const NamedRequest& other) {
  const auto differ = [&](const auto& describe) {
    return Difference{describe(one), describe(other)};
  };
  using Each = const NamedRequest&;
  if (one.collective != other.collective)
    return differ([](Each each) { return fmt::format("called {}", name_of(each.collective)); });
  if (one.combine != other.combine)
    return differ([](Each each) { return fmt::format("op {}", name_of(each.combine)); });
  if (one.root != other.root)
    return differ([](Each each) { return fmt::format("root {}", each.root); });
  if (one.prescale != other.prescale || one.postscale != other.postscale) {
    return differ([](Each each) {
      return fmt::format("scale factors {} and {}", each.prescale, each.postscale);
    });
  }
  if (one.tensors.size() != other.tensors.size())
    return differ([](Each each) { return fmt::format("a group of {}", each.tensors.size()); });
  for (size_t i = 0; i < one.tensors.size(); ++i) {
    if (auto found =
            compare_tensors(one.tensors[i], other.tensors[i], collects_rows(one.collective)))
      return found;
  }
  return std::nullopt;
}

std::string list_ranks(const std::vector<int>& ranks) {
  constexpr size_t most_named = 32;
  const size_t named = std::min(ranks.size(), most_named);
  return fmt::format("{} {}{}", ranks.size() == 1 ? "rank" : "ranks",
                     fmt::join(std::span(ranks).first(named), ", "),
                     named < ranks.size() ? fmt::format(" and {} more", ranks.size() - named) : "");
}

}  // namespace

void Matcher::add(int rank, NamedRequest request, Clock::time_point now) {
  if (request.collective == Collective::shutdown) {
    ++shutdowns_[rank];
    exceptions_ = true;
    return settle_all();
  }
  const auto [entry, is_new] = pending_.try_emplace(request.key);
  Pending& pending = entry->second;
  if (is_new) {
    pending.members = request.key.members(size_);
    pending.shutdowns = shutdowns_[rank];
    pending.since = pending.reported = now;
  }
  const bool joins = request.collective == Collective::join;
  pending.last = rank;
  pending.requests.insert_or_assign(rank, std::move(request));
  if (!joins) return settle(entry);
  joined_[rank] = exceptions_ = true;
  settle_all();
}

std::vector<int> Matcher::missing(const Pending& pending) const {
  const bool takes_stand_ins = !pending.is_join();
  std::vector<int> ranks;
  for (const int rank : pending.members) {
    if (!pending.requests.contains(rank) && !(takes_stand_ins && joined_[rank]))
      ranks.push_back(rank);
  }
  return ranks;
}

// A join ends last, since its ranks stand in until then.
void Matcher::settle_all() {
  for (const bool joins : {false, true}) {
    for (auto next = pending_.begin(); next != pending_.end();) {
      const auto entry = next++;
      if (entry->second.is_join() == joins) settle(entry);
    }
  }
}

void Matcher::settle(Table::iterator entry) {
  const Pending& pending = entry->second;
  if (!exceptions_ && pending.requests.size() < pending.members.size()) return;
  const std::vector<int> absent = missing(pending);
  const auto gone =
      std::ranges::find_if(absent, [&](int rank) { return shutdowns_[rank] > pending.shutdowns; });
  if (!absent.empty() && gone == absent.end()) return;

  const std::string error = absent.empty() ? find_error(pending)
                                           : fmt::format("{} cannot finish: rank {} has shut down",
                                                         entry->first.name, *gone);
  std::map<int, Match> matches;
  if (error.empty()) matches = matches_of(pending);
  for (const auto& [rank, request] : pending.requests) {
    if (!error.empty()) matches[rank] = {.key = entry->first, .error = error};
    if (request.collective == Collective::join) joined_[rank] = false;
  }
  ready_.push_back(std::move(matches));
  pending_.erase(entry);
}

std::string Matcher::find_error(const Pending& pending) {
  const auto& [first_rank, first] = *pending.requests.begin();
  for (const auto& [rank, request] : pending.requests) {
    if (const auto difference = compare_requests(first, request)) {
      return fmt::format("the ranks disagree on {}: rank {} has {}, and rank {} has {}",
                         first.key.name, first_rank, difference->one, rank, difference->other);
    }
  }
  if (pending.requests.size() == pending.members.size() ||
      first.collective == Collective::allreduce || first.collective == Collective::barrier) {
    return "";
  }
  std::vector<int> joined = pending.members;
  std::erase_if(joined, [&](int rank) { return pending.requests.contains(rank); });
  return fmt::format("{} cannot run after the join of {}, which stands in only for an allreduce",
                     first.key.name, list_ranks(joined));
}

std::map<int, Match> Matcher::matches_of(const Pending& pending) {
  const NamedRequest& first = pending.first();
  std::map<int, Match> matches;
  for (size_t place = 0; place < pending.members.size(); ++place) {
    const int rank = pending.members[place];
    Match& match = matches[rank] = {.key = first.key, .last_to_join = pending.last};
    if (!pending.requests.contains(rank)) match.stand_in = first;
    if (!collects_rows(first.collective)) continue;
    for (size_t tensor = 0; tensor < first.tensors.size(); ++tensor) {
      for (const int sender : pending.members) {
        const NamedRequest& request = pending.requests.at(sender);
        match.rows.push_back(first.collective == Collective::alltoall
                                 ? request.splits[place]
                                 : request.tensors[tensor].shape[0]);
      }
    }
  }
  return matches;
}

std::map<int, std::vector<Match>> Matcher::take(size_t most) {
  std::map<int, std::vector<Match>> taken;
  for (; most > 0 && !ready_.empty(); --most) {
    for (auto& [rank, match] : ready_.front()) taken[rank].push_back(std::move(match));
    ready_.pop_front();
  }
  return taken;
}

bool Matcher::needs(int rank) const {
  return std::ranges::any_of(pending_, [&](const auto& entry) {
    return entry.first.ranks.empty() || std::ranges::count(entry.first.ranks, rank) > 0;
  });
}

std::string Matcher::describe_wait(const Pending& pending, Clock::time_point now) const {
  return fmt::format("{} has waited {:.0f} s for {}", pending.first().key.name,
                     to_seconds(now - pending.since), list_ranks(missing(pending)));
}

std::vector<std::string> Matcher::overdue(Clock::time_point now, Clock::duration limit) const {
  std::vector<std::string> found;
  for (const auto& [key, pending] : pending_) {
    if (now - pending.since >= limit && !pending.is_join())
      found.push_back(describe_wait(pending, now));
  }
  return found;
}

std::vector<std::string> Matcher::stalls(Clock::time_point now, Clock::duration period) {
  std::vector<std::string> found;
  for (auto& [key, pending] : pending_) {
    if (now - pending.reported < period || pending.is_join()) continue;
    pending.reported = now;
    found.push_back(describe_wait(pending, now));
  }
  return found;
}

}  // namespace sgang::comm
