#include "launcher/supervisor/core/roster.h"

#include <algorithm>

#include "base/error.h"
#include "engine/config/config.h"

namespace sgang::supervisor {

using protocol::ListedMember;

Roster::Roster(std::vector<protocol::RoleSize> roles, uint64_t last_generation,
               size_t addresses_at_once)
    : roles_(std::move(roles)),
      addresses_at_once_(addresses_at_once),
      generation_(last_generation) {
  for (const protocol::RoleSize& role : roles_) slots_ += role.count;
  first_server_ = slots_;
  if (!roles_.empty() && roles_.back().name == engine::server_role)
    first_server_ -= roles_.back().count;
}

const Roster::Entry* Roster::find(MemberId id) const {
  const auto member = members_.find(id);
  return member != members_.end() ? &member->second : nullptr;
}

bool Roster::has_joined(MemberId id) const {
  const Entry* const entry = find(id);
  return entry != nullptr && entry->joined;
}

bool Roster::has_state(MemberId id) const {
  const Entry* const entry = find(id);
  return entry != nullptr && entry->has_state;
}

bool Roster::waiting(MemberId id) const {
  const Entry* const entry = find(id);
  return entry != nullptr && entry->phase == Phase::waiting;
}

void Roster::count(const Entry& entry, int sign) {
  const auto add = [sign](size_t& total, bool applies) {
    if (applies) total = sign > 0 ? total + 1 : total - 1;
  };
  const bool waits = entry.phase == Phase::waiting;
  add(counts_.inside, entry.inside());
  add(counts_.working, entry.phase == Phase::working);
  add(counts_.aborting, entry.phase == Phase::aborting);
  add(counts_.waiting, waits);
  add(counts_.waiting_newcomers, waits && !entry.joined);
  add(counts_.waiting_with_state, waits && entry.has_state);
  add(counts_.waiting_servers, waits && entry.slot >= first_server_);
  add(counts_.waiting_in_slot_zero, waits && entry.slot == 0);
  add(counts_.joined, entry.joined);
  add(counts_.joined_retiring, entry.joined && entry.retiring);
  add(counts_.with_state, entry.has_state);
  add(counts_.staying_with_state, entry.has_state && !entry.retiring);
}

template <typename Change>
void Roster::update(Entry& entry, Change change) {
  count(entry, -1);
  change(entry);
  count(entry, +1);
}

void Roster::insert(MemberId id, Entry entry) {
  // A new entry is counted nowhere.
  update(members_[id], [&](Entry& old) { old = std::move(entry); });
}

void Roster::erase(Members::iterator member) {
  count(member->second, -1);
  members_.erase(member);
}

void Roster::add(MemberId id, int slot) { insert(id, {.slot = slot}); }

uint64_t Roster::assume_generation() {
  for (auto& [id, entry] : members_) {
    update(entry, [](Entry& e) {
      e.phase = Phase::working;
      e.joined = true;
      e.has_list = false;
    });
    if (entry.retiring) retiring_.push_back(id);
  }
  return ++generation_;
}

void Roster::adopt(MemberId id, int slot, bool has_state) {
  insert(id, {.slot = slot, .phase = Phase::working, .joined = true, .has_state = has_state});
}

void Roster::learn(const protocol::Addresses& known) {
  if (known.generation != generation_ || issued_ == generation_) return;
  for (const auto& [rank, bytes] : known.addresses) {
    if (rank < 0 || std::cmp_greater_equal(rank, slots_)) continue;
    addresses_.resize(slots_);
    addresses_[rank] = bytes;
    if (bytes.empty()) continue;
    while (const auto waiting = unanswered_.extract(rank))
      fetch(waiting.mapped().first, waiting.mapped().second);
  }
}

void Roster::ready(MemberId id, const protocol::Ready& ready) {
  const auto member = members_.find(id);
  if (member == members_.end()) return post(id, -1, protocol::Dismiss{});
  Entry& entry = member->second;
  const bool was_inside = entry.inside();
  update(entry, [](Entry& e) { e.phase = Phase::waiting; });
  entry.address = ready.address;
  entry.host_key = ready.host;
  // Without a cause it left at a step boundary that all agreed on, and the rest will follow.
  if (was_inside && !ready.cause.empty()) {
    broken_ = true;
    abort(0, ready.cause);
  }
  if (closed_ || (entry.retiring && !entry.joined)) dismiss(member);
  advance();
}

void Roster::fetch(MemberId id, const protocol::Fetch& fetch) {
  const Entry* const entry = find(id);
  // An Abort ends the wait for an address, so one that has been sent is answer enough.
  if (entry == nullptr || fetch.generation != generation_ || entry->phase == Phase::aborting)
    return;
  protocol::Addresses answer{.generation = generation_};
  for (const int rank : fetch.ranks) {
    if (rank >= 0 && std::cmp_less(rank, addresses_.size()) && !addresses_[rank].empty()) {
      answer.addresses.push_back({rank, addresses_[rank]});
    } else if (issued_ != generation_) {
      unanswered_.emplace(rank, std::pair(id, fetch));
      return;
    }
  }
  post(id, entry->slot, std::move(answer));
}

void Roster::lose(MemberId id, const std::string& reason) {
  const auto member = members_.find(id);
  if (member == members_.end()) return;
  const bool had_joined = member->second.joined;
  erase(member);
  // One that has left may still owe its peers the last messages of the step.
  if (had_joined) abort(id, reason);
  broken_ |= had_joined;
  advance();
}

void Roster::retire(MemberId id) {
  const auto member = members_.find(id);
  if (member == members_.end() || member->second.retiring) return;
  Entry& entry = member->second;
  update(entry, [](Entry& e) { e.retiring = true; });
  retiring_.push_back(id);
  if (entry.phase == Phase::waiting && !entry.joined) dismiss(member);
  advance();
}

void Roster::confirm(MemberId id) {
  const auto member = members_.find(id);
  if (member == members_.end()) return;
  update(member->second, [](Entry& e) { e.has_state = true; });
  advance();
}

void Roster::set_quorum(Quorum quorum) {
  quorum_ = quorum;
  advance();
}

void Roster::close() {
  closed_ = true;
  for (auto next = members_.begin(); counts_.waiting > 0;) {
    const auto member = next++;
    if (member->second.phase == Phase::waiting) dismiss(member);
  }
}

void Roster::post(MemberId to, int slot, protocol::Message message) {
  outgoing_.push_back({to, slot, std::make_shared<const protocol::Message>(std::move(message))});
}

void Roster::dismiss(Members::iterator member) {
  post(member->first, member->second.slot, protocol::Dismiss{});
  erase(member);
}

// One that is still starting is dismissed when it says Ready.
void Roster::dismiss_retiring() {
  for (const MemberId id : retiring_) {
    const auto member = members_.find(id);
    if (member != members_.end() && member->second.retiring &&
        member->second.phase == Phase::waiting) {
      dismiss(member);
    }
  }
  retiring_.clear();
}

void Roster::abort(MemberId lost, const std::string& reason) {
  if (counts_.inside == counts_.aborting) return;
  broken_ = true;
  const auto message =
      std::make_shared<const protocol::Message>(protocol::Abort{generation_, lost, reason});
  for (auto& [id, entry] : members_) {
    if (!entry.inside() || entry.phase == Phase::aborting) continue;
    update(entry, [](Entry& e) { e.phase = Phase::aborting; });
    outgoing_.push_back({id, entry.slot, message});
  }
}

void Roster::regroup() {
  if (counts_.working == 0) return;
  const auto message = std::make_shared<const protocol::Message>(protocol::Regroup{generation_});
  for (auto& [id, entry] : members_) {
    if (entry.phase != Phase::working) continue;
    update(entry, [](Entry& e) { e.phase = Phase::regrouping; });
    outgoing_.push_back({id, entry.slot, message});
  }
}

void Roster::advance() {
  if (closed_) return;
  // The last holders of the state stay for one more generation, to hand it on.
  const bool state_stays = counts_.staying_with_state > 0;
  if (counts_.inside > 0) {
    if (counts_.waiting_newcomers > 0 || (state_stays && counts_.joined_retiring > 0)) regroup();
    return;
  }
  if (state_stays && !broken_) dismiss_retiring();
  if (has_quorum()) issue();
}

bool Roster::has_quorum() const {
  return counts_.waiting >= std::max<size_t>(quorum_.members, 1) &&
         // Fewer servers would each need more memory than they were given.
         std::cmp_greater_equal(counts_.waiting_servers, quorum_.servers) &&
         (!quorum_.rank_zero || counts_.waiting_in_slot_zero > 0);
}

// Hosts are numbered in the order of their slots, which makes the usual layouts one run. A host
// keeps its number, so that its members are no part of the next difference.
std::vector<ListedMember> Roster::list_waiting() {
  std::vector<ListedMember> list;
  list.reserve(counts_.waiting);
  for (const auto& [id, entry] : members_) {
    if (entry.phase == Phase::waiting) list.push_back({entry.slot, id});
  }
  std::ranges::sort(list, {}, &ListedMember::slot);
  if (const auto twin = std::ranges::adjacent_find(list, {}, &ListedMember::slot);
      twin != list.end()) {
    throw Error("two members are waiting in slot {}", twin->slot);
  }
  for (ListedMember& member : list) {
    const auto [host, is_new] = hosts_.try_emplace(members_[member.id].host_key);
    host->second = {.number = is_new ? next_host_++ : host->second.number,
                    .last_used = generation_};
    member.host = host->second.number;
  }
  std::erase_if(hosts_, [this](const auto& host) { return host.second.last_used != generation_; });
  return list;
}

// Returns each rank's next on its host, or -1. Each host's first is in its `lowest_rank`.
std::vector<int> Roster::link_ranks_by_host(const std::vector<ListedMember>& by_rank) {
  std::vector<int> next(by_rank.size(), -1);
  for (int rank = static_cast<int>(by_rank.size()) - 1; rank >= 0; --rank) {
    const uint64_t key = members_[by_rank[rank].id].host_key;
    if (key != 0) next[rank] = std::exchange(hosts_[key].lowest_rank, rank);
  }
  return next;
}

// All of them if they are few. Otherwise rank 0's, the ring neighbours' and those of the same host.
std::vector<protocol::Address> Roster::addresses_for(int rank, int first_on_host,
                                                     const std::vector<int>& next_on_host) const {
  const int size = static_cast<int>(addresses_.size());
  std::vector<protocol::Address> addresses;
  if (addresses_.size() <= addresses_at_once_) {
    addresses.reserve(addresses_.size());
    for (int peer = 0; peer < size; ++peer) addresses.push_back({peer, addresses_[peer]});
    return addresses;
  }
  addresses.push_back({0, addresses_[0]});
  const auto has_room = [&] { return addresses.size() < addresses_at_once_; };
  for (const int peer : {rank + 1, (rank + size - 1) % size}) {
    if (has_room() && peer > 0 && peer < size) addresses.push_back({peer, addresses_[peer]});
  }
  const auto neighbours = std::ssize(addresses);
  for (int peer = first_on_host; peer >= 0 && has_room(); peer = next_on_host[peer]) {
    const auto end = addresses.begin() + neighbours;
    if (peer != rank &&
        std::ranges::find(addresses.begin(), end, peer, &protocol::Address::rank) == end) {
      addresses.push_back({peer, addresses_[peer]});
    }
  }
  return addresses;
}

void Roster::issue() {
  ++generation_;
  broken_ = false;
  std::vector<ListedMember> by_slot = list_waiting();
  const std::vector<ListedMember> by_rank = protocol::in_rank_order(by_slot, first_server_);
  const std::vector<int> next_on_host = link_ranks_by_host(by_rank);

  protocol::Difference from_last = protocol::difference_between(listed_, by_slot);
  from_last.base = issued_;
  protocol::Difference whole = protocol::difference_between({}, by_slot);
  whole.roles = roles_;
  from_last.first_server = whole.first_server = first_server_;

  issued_ = generation_;
  listed_ = std::move(by_slot);
  addresses_.clear();
  unanswered_.clear();
  for (const ListedMember& member : by_rank)
    addresses_.push_back(std::exchange(members_[member.id].address, {}));

  const int size = static_cast<int>(by_rank.size());
  outgoing_.reserve(outgoing_.size() + by_rank.size());
  for (int rank = 0; rank < size; ++rank) {
    Entry& entry = members_[by_rank[rank].id];
    post(by_rank[rank].id, entry.slot,
         protocol::Issue{generation_, rank, size, entry.has_list ? from_last : whole,
                         addresses_for(rank, hosts_[entry.host_key].lowest_rank, next_on_host)});
    update(entry, [](Entry& e) {
      e.phase = Phase::working;
      e.joined = e.has_list = true;
    });
  }
}

}  // namespace sgang::supervisor
