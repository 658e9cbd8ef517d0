#include "comm/protocol/member_list.h"

#include <algorithm>

#include "base/error.h"

namespace sgang::protocol {
namespace {

int64_t length_of(const MemberRun& run) { return int64_t{run.blocks} * run.block_size; }

int host_of_block(const MemberRun& run, int block) {
  return run.host + (run.cycle > 0 ? block % run.cycle : block);
}

bool follows(const MemberRun& run, int slot, MemberId id) {
  return slot == run.slot + length_of(run) && id == run.id + static_cast<MemberId>(length_of(run));
}

// Adds a run of one block, as part of the last run if it continues that run's pattern.
void append_block(std::vector<MemberRun>& runs, const MemberRun& block) {
  if (!runs.empty()) {
    MemberRun& run = runs.back();
    if (follows(run, block.slot, block.id) && block.block_size == run.block_size) {
      if (run.cycle == 0 && block.host == run.host) run.cycle = run.blocks;
      if (block.host == host_of_block(run, run.blocks)) {
        ++run.blocks;
        return;
      }
    }
  }
  runs.push_back(block);
}

void append_slot(std::vector<SlotRange>& ranges, int slot) {
  if (ranges.empty() || ranges.back().first + ranges.back().count != slot)
    ranges.push_back({slot, 0});
  ++ranges.back().count;
}

std::vector<ListedMember> expand(const std::vector<MemberRun>& runs, int64_t slots, int most) {
  std::vector<ListedMember> members;
  for (const MemberRun& run : runs) {
    const bool in_order = run.slot > (members.empty() ? -1 : members.back().slot);
    if (!in_order || run.blocks < 1 || run.block_size < 1 || run.slot + length_of(run) > slots ||
        std::ssize(members) + length_of(run) > most) {
      throw Error("a generation lists slots that its job does not have");
    }
    for (int i = 0; i < length_of(run); ++i) {
      members.push_back({run.slot + i, run.id + static_cast<MemberId>(i),
                         host_of_block(run, i / run.block_size)});
    }
  }
  return members;
}

}  // namespace

std::vector<ListedMember> in_rank_order(std::span<const ListedMember> by_slot, int first_server) {
  const auto count_below = [&](int slot) {
    return static_cast<size_t>(std::ranges::lower_bound(by_slot, slot, {}, &ListedMember::slot) -
                               by_slot.begin());
  };
  const size_t workers = count_below(first_server);
  const size_t in_place = count_below(static_cast<int>(by_slot.size()));
  constexpr int hole = -1;
  std::vector<ListedMember> by_rank(by_slot.size(), {.slot = hole});
  for (const ListedMember& member : by_slot.first(in_place)) by_rank[member.slot] = member;
  if (workers > 0 && workers <= in_place && by_rank[0].slot == hole)
    std::swap(by_rank[0], by_rank[by_slot[workers - 1].slot]);

  size_t next_worker = workers;
  size_t next_server = std::max(workers, in_place);
  for (ListedMember& place : by_rank) {
    if (place.slot == hole) place = by_slot[next_worker > in_place ? --next_worker : next_server++];
  }
  return by_rank;
}

Difference difference_between(std::span<const ListedMember> before,
                              std::span<const ListedMember> after) {
  Difference difference;
  std::optional<MemberRun> block;
  auto old = before.begin();
  for (const ListedMember& member : after) {
    for (; old != before.end() && old->slot < member.slot; ++old)
      append_slot(difference.removed, old->slot);
    if (old != before.end() && old->slot == member.slot) {
      const bool unchanged = *old == member;
      ++old;
      if (unchanged) continue;
    }
    if (block && follows(*block, member.slot, member.id) && member.host == block->host) {
      ++block->block_size;
      continue;
    }
    if (block) append_block(difference.added, *block);
    block = {.slot = member.slot, .id = member.id, .host = member.host};
  }
  if (block) append_block(difference.added, *block);
  for (; old != before.end(); ++old) append_slot(difference.removed, old->slot);
  return difference;
}

void MemberList::apply(const Issue& issue) {
  const Difference& difference = issue.difference;
  const bool whole = difference.base == 0;
  if (!whole && difference.base != generation_) {
    throw Error("generation {} came as its difference from {}, but the last one here is {}",
                issue.generation, difference.base, generation_);
  }
  int64_t slots = 0;
  for (const RoleSize& role : whole ? difference.roles : roles_) slots += role.count;
  const std::vector<ListedMember> added = expand(difference.added, slots, issue.size);

  std::vector<ListedMember> next;
  next.reserve(by_slot_.size() + added.size());
  auto removed = difference.removed.begin();
  auto fresh = added.begin();
  for (const ListedMember& member : std::span(by_slot_).first(whole ? 0 : by_slot_.size())) {
    while (fresh != added.end() && fresh->slot <= member.slot) next.push_back(*fresh++);
    while (removed != difference.removed.end() &&
           int64_t{removed->first} + removed->count <= member.slot)
      ++removed;
    const bool replaced = !next.empty() && next.back().slot == member.slot;
    const bool gone = removed != difference.removed.end() && removed->first <= member.slot;
    if (!replaced && !gone) next.push_back(member);
  }
  next.insert(next.end(), fresh, added.end());
  if (std::ssize(next) != issue.size || issue.rank < 0 || issue.rank >= issue.size) {
    throw Error("generation {} lists {} members, but came for rank {} of {}", issue.generation,
                next.size(), issue.rank, issue.size);
  }

  generation_ = issue.generation;
  if (whole) roles_ = difference.roles;
  by_slot_ = std::move(next);
  by_rank_ = in_rank_order(by_slot_, difference.first_server);
}

std::string MemberList::name_of(int slot) const {
  int index = slot;
  for (const RoleSize& role : roles_) {
    if (index < role.count) return fmt::format("{}-{}", role.name, index);
    index -= role.count;
  }
  throw Error("the job has no slot {}", slot);
}

}  // namespace sgang::protocol
