#include "launcher/rank/rescue/store.h"

#include <numeric>

#include "base/error.h"

namespace sgang::rank::rescue {

Json request_of(std::string_view name, const Label& label) {
  Json request = label;
  request["request"] = name;
  return request;
}

Store::Store(const spec::Submission& submission, fs::path checkpoint_directory, const Peers& peers,
             Host host)
    : peers_(peers),
      host_(std::move(host)),
      meetings_(peers.count()),
      checkpoints_(submission, std::move(checkpoint_directory), peers) {}

void Store::serve_agent(Connection& caller, const Json& request) {
  const std::string name = request.at("request");
  const auto who = request.get<Label>();
  if (name == "notes") {
    // They are safe in this node's buffers, and needed only once their own agent has gone.
    caller.read_in_batches();
    for (;;) take_note(caller, caller.receive(), who, false);
  } else if (name == "put") {
    const std::shared_ptr<Bytes> bytes = allocate(who);
    caller.send(Json::object());
    caller.receive_bytes(*bytes);
    memory_.add_copy(who, bytes);
    caller.receive();
    caller.send(Json::object());
  } else if (name == "get") {
    const auto choice = request.at("choice").get<Choice>();
    const SharedBytes bytes = request.at("part") == Json(PartKind::state)
                                  ? memory_.copy(choice, who.rank)
                                  : memory_.notes(choice, who.rank);
    caller.send({{"bytes", bytes->size}});
    caller.send_bytes(*bytes);
  } else if (name == "write") {
    caller.send(checkpoints_.write(request, memory_));
  } else if (name == "holdings") {
    if (request.at("settled")) host_.await_settled(caller);
    caller.send(memory_.holdings());
  } else if (name == "offer") {
    caller.send(offer(who, request.at("offer")));
  } else if (name == "meet") {
    caller.send(meet(caller, request));
  } else if (name == "quit") {
    meetings_.quit(who);
  } else if (name == "save") {
    const std::scoped_lock lock(saving_);
    if (!saved_last_)
      save(all_holdings(request.at("settled")), UINT64_MAX, request.at("only_if_asked"));
    saved_last_ |= request.at("last").get<bool>();
    caller.send({{"failure", failure_}});
  }
}

std::string Store::take_note(Connection& caller, const Json& header, Label who, bool own) {
  const Json& numbers = header.at("note");
  const NoteKind kind = numbers.at(0);
  who.mark = numbers.at(1);
  who.updates = numbers.at(2);
  const int pinned = numbers.at(3);
  std::string content = caller.receive_text(header.at("payload"));
  std::string onward;
  if (own) {
    onward = fmt::format("{{\"note\":[{},{},{},{}],\"payload\":{}}}\n{}", static_cast<int>(kind),
                         who.mark, who.updates, pinned, content.size(), content);
  }
  memory_.add_note(who, kind, pinned != 0, own, std::move(content));
  return onward;
}

void Store::serve_rank(Connection& caller, const Json& request) {
  const std::string name = request.at("request");
  if (name == "meet") {
    const auto seconds = request.at("seconds").get<double>();
    peers_.await(caller, Clock::now() + Duration(static_cast<int64_t>(1000 * seconds)));
    caller.send(ask_first(caller, request));
  } else if (name == "offer") {
    Offer found = known_offer(caller, request);
    found.choice.reset();
    caller.send(found);
  } else if (name == "fetch") {
    fetch(caller, request);
  } else if (name == "store") {
    take_copy(caller, request);
  } else if (name == "save") {
    caller.send({{"failure", have_saved(Saving::now)}});
  }
}

Json Store::ask_first(const Connection& caller, Json request) const {
  Connection first = peers_.call(0);
  first.depend_on(caller);
  request["agent"] = peers_.own();
  return first.ask(request);
}

Json Store::meet(const Connection& caller, const Json& request) {
  const auto seconds = request.at("seconds").get<double>();
  const auto wait = [&, began = Clock::now()] {
    if (seconds > 0 && to_seconds(Clock::now() - began) > seconds) return Meetings::Wait::too_long;
    return caller.has_hung_up() ? Meetings::Wait::abandoned : Meetings::Wait::goes_on;
  };
  const auto [least, most] = meetings_.meet(request.get<Label>(), request.at("agent"),
                                            request.at("topic"), request.at("values"), wait);
  return {{"least", least}, {"most", most}};
}

void Store::quit(const Label& who) const {
  try {
    peers_.call(0).send(request_of("quit", who));
  } catch (const Error&) {
    return;  // Then there are no meetings to wait at.
  }
}

// The same for every rank that asks.
Offer Store::offer(const Label& who, int number) {
  const std::scoped_lock lock(choosing_);
  auto& [loop, offers] = offers_;
  if (std::exchange(loop, {who.attempt, who.loop}) != Loop(who.attempt, who.loop)) {
    offers.clear();
    offers_have_disk_ = false;
    const std::vector<Holdings> held = all_holdings(false);
    if (who.loop > 0) {
      // The agents are about to drop them.
      const std::scoped_lock saving(saving_);
      save(held, who.loop, false);
    }
    if (const std::optional<Choice> choice = choose(held, who.loop)) {
      offers.push_back({.found = true,
                        .name = fmt::format("the rescued state of step {}", choice->copy.step),
                        .ranks = choice->copy.ranks,
                        .replicated = choice->copy.replicated,
                        .choice = choice});
    }
  }
  // A rescue from memory does not wait for the file system.
  if (std::cmp_greater_equal(number, offers.size()) && !offers_have_disk_) {
    std::ranges::move(checkpoints_.offers(who), std::back_inserter(offers));
    offers_have_disk_ = true;
  }
  return std::cmp_less(number, offers.size()) ? offers[number] : Offer{};
}

Offer Store::known_offer(const Connection& caller, const Json& request) {
  const auto who = request.get<Label>();
  const std::pair key(Loop(who.attempt, who.loop), request.at("offer").get<int>());
  std::unique_lock lock(mutex_);
  if (const auto known = known_offers_.find(key); known != known_offers_.end())
    return known->second;
  lock.unlock();
  Json question = request;
  question["request"] = "offer";
  auto found = ask_first(caller, question).get<Offer>();
  lock.lock();
  std::erase_if(known_offers_, [&](const auto& each) { return each.first.first != key.first; });
  return known_offers_[key] = std::move(found);
}

void Store::choose_offer(const Label& who, std::optional<int> number) {
  std::optional<Label> chosen;
  if (number) {
    const std::scoped_lock lock(mutex_);
    const Offer& found = known_offers_.at({{who.attempt, who.loop}, *number});
    if (found.choice) chosen = found.choice->copy;
  }
  memory_.begin(who.loop, who.attempt, chosen);
}

void Store::fetch(Connection& caller, const Json& request) {
  const Offer found = known_offer(caller, request);
  const PartKind kind = request.at("part");
  const int rank = request.at("of_rank");
  const auto give = [&](const SharedBytes& bytes) {
    caller.send(Json::object(), std::array{bytes->file.get()});
  };
  if (!found.choice) return give(checkpoints_.read(request.get<Label>(), found, kind, rank));

  const Choice& choice = *found.choice;
  const bool is_state = kind == PartKind::state;
  const std::vector<int>& holders = is_state ? choice.copies : choice.notes;
  int holder = holders.at(rank % holders.size());
  for (const int other : is_state&& choice.copy.replicated ? holders : std::vector<int>{}) {
    if (holder != peers_.own() && peers_.share_node(other, peers_.own())) holder = other;
  }
  if (holder == peers_.own())
    return give(is_state ? memory_.copy(choice, rank) : memory_.notes(choice, rank));
  Connection peer = peers_.call(holder);
  peer.depend_on(caller);
  const uint64_t size = peer.ask({{"request", "get"},
                                  {"choice", Choice{choice.copy, choice.mark}},
                                  {"part", kind},
                                  {"rank", rank}})
                            .at("bytes");
  const SharedBytes bytes = memory_of_size(size);
  peer.receive_bytes(*bytes);
  give(bytes);
}

std::shared_ptr<Bytes> Store::allocate(const Label& label) {
  const uint64_t size = label.bytes;
  // Memory that has been written before is several times as fast as new.
  std::shared_ptr<Bytes> bytes = memory_.make_room_for(label);
  if (bytes && size <= bytes->size + bytes->size / 16 &&
      ::ftruncate(bytes->file.get(), static_cast<off_t>(size)) == 0) {
    bytes->size = size;
    return bytes;
  }
  bytes.reset();
  return host_.reserve_memory(size);
}

void Store::take_copy(Connection& caller, const Json& request) {
  const auto label = request.get<Label>();
  const std::shared_ptr<Bytes> bytes = allocate(label);
  caller.send(Json::object(), std::array{bytes->file.get()});
  caller.receive();
  memory_.add_copy(label, bytes);
  const std::optional<int> partner = peers_.partner();
  if (request.at("share") && partner) {
    try {
      Connection peer = peers_.call(*partner);
      peer.depend_on(caller);
      peer.ask(request_of("put", label));
      peer.send_bytes(*bytes);
      peer.ask(Json::object());
    } catch (const Error& error) {
      return caller.send({{"unshared", error.what()}});
    }
  }
  caller.send(Json::object());
}

std::vector<Holdings> Store::all_holdings(bool settled) const {
  std::vector<int> agents(peers_.count());
  std::iota(agents.begin(), agents.end(), 0);
  std::vector<Holdings> held(agents.size());
  for_each_agent(agents, [&](int agent) {
    try {
      peers_.call(agent).ask({{"request", "holdings"}, {"settled", settled}}).get_to(held[agent]);
    } catch (const Error&) {
      return;  // Its partner may have what it had.
    }
  });
  return held;
}

void Store::save(const std::vector<Holdings>& held, uint64_t below_loop, bool only_if_asked) {
  std::set<uint64_t> loops;
  for (const Holdings& agent : held) {
    for (const Label& copy : agent.copies) {
      if (copy.loop < below_loop && (copy.asked || !only_if_asked)) loops.insert(copy.loop);
    }
  }
  for (const uint64_t loop : loops) {
    const std::optional<Choice> choice = choose(held, loop);
    try {
      if (choice && checkpoints_.save(*choice))
        host_.tell(protocol::Saved{choice->copy.step, loop});
      failure_.reset();
    } catch (const std::exception& error) {
      if (!std::exchange(failure_, error.what())) {
        host_.tell(protocol::Notice{fmt::format("the checkpoint of step {} is skipped: {}",
                                                choice->copy.step, error.what())});
      }
    }
  }
}

std::optional<std::string> Store::have_saved(Saving when) const {
  std::vector<int> unreachable;
  for (int agent = 0; agent < peers_.count(); ++agent) {
    const auto is_beside = [&](int other) { return peers_.share_node(agent, other); };
    if (!is_beside(peers_.own()) && std::ranges::any_of(unreachable, is_beside)) continue;
    try {
      return peers_.call(agent)
          .ask({{"request", "save"},
                {"settled", when != Saving::now},
                {"last", when >= Saving::last},
                {"only_if_asked", when == Saving::after_success}})
          .at("failure")
          .get<std::optional<std::string>>();
    } catch (const Error&) {
      unreachable.push_back(agent);
    }
  }
  return "no agent could be reached";
}

}  // namespace sgang::rank::rescue
