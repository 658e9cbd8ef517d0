#include "launcher/rank/rescue/checkpoints.h"

#include <atomic>
#include <future>
#include <ranges>

#include "base/outage.h"
#include "base/text.h"
#include "engine/checkpoint/directory.h"

namespace sgang::rank::rescue {
namespace {

using checkpoint::Part;
using Wanted = std::vector<std::pair<PartKind, int>>;  // with the rank

constexpr size_t most_calls_at_once = 256;

std::string file_of(PartKind kind, int rank) {
  return kind == PartKind::state ? fmt::format("state-{:05}.safetensors", rank)
                                 : fmt::format("notes-{:05}.bin", rank);
}

Offer offer_of(const checkpoint::Entry& entry, const std::string& submission) {
  Offer offer{.found = true,
              .name = "the checkpoint " + entry.path.native(),
              .from_disk = true,
              .folder = entry.id.name()};
  try {
    checkpoint::Manifest manifest = checkpoint::await_manifest(entry.path);
    if (manifest.parts.empty()) offer.problem = "the engine or sgang.Run has written it";
    offer.own_submission = manifest.settings["submission"] == submission;
    offer.ranks = to_number<int>(manifest.settings["ranks"]).value_or(1);
    offer.replicated = manifest.settings["replicated"] == "true";
  } catch (const checkpoint::Damaged& damage) {
    offer.problem = damage.what();
  }
  return offer;
}

// The script's own checkpoints must still fit.
void require_space(const fs::path& directory, uint64_t bytes, bool asked) {
  std::error_code unknown;
  const uint64_t free = fs::space(directory, unknown).available;
  if (!unknown && free < (asked ? bytes : 2 * bytes))
    throw Error("it has {} MB, and only {} MB are free in {}", bytes / 1'000'000, free / 1'000'000,
                directory.native());
}

// A run that was passed over, as for a mistyped setting, stays until this one has come as far.
void remove_all_but(const checkpoint::Directory& directory, const checkpoint::Id& newest) {
  const std::vector<checkpoint::Entry> entries = directory.committed();
  checkpoint::Id furthest = newest;
  for (const checkpoint::Entry& entry : entries) {
    if (entry.id.step > furthest.step) furthest = entry.id;
  }
  for (const checkpoint::Entry& entry : entries) {
    if (entry.id < newest && entry.id != furthest) directory.remove(entry.id);
  }
}

}  // namespace

void for_each_agent(const std::vector<int>& agents, const std::function<void(int)>& work) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers;
  while (workers.size() < std::min(agents.size(), most_calls_at_once)) {
    workers.push_back(std::async(std::launch::async, [&] {
      for (size_t at = next++; at < agents.size(); at = next++) work(agents[at]);
    }));
  }
  for (const std::future<void>& worker : workers) worker.wait();
  for (std::future<void>& worker : workers) worker.get();
}

fs::path Checkpoints::directory_of(const Label& label) const {
  if (directory_.empty())
    throw Error("checkpoint.dir is in a volume that each rank has its own of");
  const fs::path first = label.asked ? directory_ : directory_ / checkpoint::rescue_folder;
  return label.loop == 0 ? first : first / fmt::format("loop-{}", label.loop + 1);
}

std::vector<Offer> Checkpoints::offers(const Label& who) const {
  std::vector<Offer> found;
  if (directory_.empty()) return found;
  const auto entries = outlast_outage([&] {
    require_reachable(directory_);
    return checkpoint::Directory(directory_of(who)).committed();
  });
  for (const checkpoint::Entry& entry : std::views::reverse(entries)) {
    Offer offer = offer_of(entry, submission_.id);
    if (who.asked || offer.own_submission || !submission_.fresh) found.push_back(std::move(offer));
  }
  return found;
}

SharedBytes Checkpoints::read(const Label& who, const Offer& offer, PartKind kind, int rank) const {
  if (!offer.problem.empty()) throw Error("{}", offer.problem);
  const fs::path folder = directory_of(who) / offer.folder;
  const std::string file = file_of(kind, kind == PartKind::state && offer.replicated ? 0 : rank);
  const checkpoint::Manifest manifest = checkpoint::await_manifest(folder);
  const auto part = std::ranges::find(manifest.parts, file, &Part::file);
  if (part == manifest.parts.end()) throw Error("it has no {}", file);
  Fd opened = outlast_outage([&] { return checkpoint::open_part(folder, *part); });
  return std::make_shared<const Bytes>(Bytes{std::move(opened), part->bytes});
}

Json Checkpoints::write(const Json& request, const Memory& memory) const {
  const auto choice = request.at("choice").get<Choice>();
  std::vector<std::pair<std::string, SharedBytes>> files;
  // All at once, since the ranks go on and their notes are dropped.
  for (const auto& [kind, rank] : request.at("parts").get<Wanted>()) {
    files.emplace_back(file_of(kind, rank), kind == PartKind::state ? memory.copy(choice, rank)
                                                                    : memory.notes(choice, rank));
  }
  const fs::path folder = directory_of(choice.copy) / request.at("folder").get<std::string>();
  refresh_if_missing(folder);
  Json parts = Json::array();
  for (const auto& [name, bytes] : files) {
    const Part part = checkpoint::write_part(folder / name, bytes->file.get(), bytes->size);
    parts.push_back({part.file, part.bytes, part.checksum});
  }
  return {{"parts", parts}};
}

std::vector<Part> Checkpoints::have_written(const Choice& choice, const std::string& folder) const {
  std::map<int, Wanted> wanted;
  for (int rank = 0; rank < choice.copy.ranks; ++rank) {
    wanted[choice.notes[rank]].emplace_back(PartKind::notes, rank);
    if (rank == 0 || !choice.copy.replicated)
      wanted[choice.copies[rank]].emplace_back(PartKind::state, rank);
  }
  std::vector<int> agents;
  for (const auto& [agent, parts] : wanted) agents.push_back(agent);
  std::mutex mutex;
  std::vector<Part> parts;
  for_each_agent(agents, [&](int agent) {
    const Json answer = peers_.call(agent).ask({{"request", "write"},
                                                {"choice", Choice{choice.copy, choice.mark}},
                                                {"folder", folder},
                                                {"parts", wanted.at(agent)}});
    const std::scoped_lock lock(mutex);
    for (const Json& part : answer.at("parts")) parts.push_back({part[0], part[1], part[2]});
  });
  std::ranges::sort(parts, {}, &Part::file);
  return parts;
}

bool Checkpoints::save(const Choice& choice) {
  const Label& label = choice.copy;
  const auto progress = [](const Label& one) {
    return std::tie(one.attempt, one.updates, one.mark);
  };
  if (const auto last = saved_.find(label.loop);
      last != saved_.end() && progress(last->second) >= progress(label)) {
    return false;
  }
  const checkpoint::Directory directory(directory_of(label));
  require_reachable(directory_);
  require_space(directory_, label.bytes * (label.replicated ? 1 : label.ranks), label.asked);
  uint64_t& incarnation = incarnations_[label.loop];
  if (incarnation == 0) incarnation = directory.claim("", 0);
  const checkpoint::Id id{incarnation, ++saves_, label.step,
                          label.in_step ? checkpoint::Phase::in_step : checkpoint::Phase::regular};
  try {
    make_directories(directory.path_of(id));
    directory.commit(id, {.created_ms = unix_ms(),
                          .progress = {.step = label.step, .updates = label.updates},
                          .settings = {{"submission", submission_.id},
                                       {"ranks", std::to_string(label.ranks)},
                                       {"replicated", label.replicated ? "true" : "false"}},
                          .parts = have_written(choice, id.name())});
  } catch (const Error&) {
    directory.abandon(id);
    throw;
  }
  saved_[label.loop] = label;
  if (label.asked) {
    directory.prune(submission_.job.checkpoint.keep);
  } else {
    remove_all_but(directory, id);
  }
  directory.abandon_before(id);
  return true;
}

}  // namespace sgang::rank::rescue
