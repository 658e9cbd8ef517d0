#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "base/fd.h"
#include "launcher/rank/rescue/holdings.h"

namespace sgang::rank::rescue {

// A file in memory, or on disk.
struct Bytes {
  Fd file;
  uint64_t size = 0;
};
using SharedBytes = std::shared_ptr<const Bytes>;

// Throws Error.
std::shared_ptr<Bytes> memory_of_size(uint64_t size);

// The Python package has the same numbers.
enum class NoteKind : uint8_t {
  beginning,  // of the loop, and of its loaders' passes; it holds for the commits that follow
  commit,
  backward,
};

// The copies and notes that an agent holds, for its own ranks and for its partner's. They outlive
// the programs, and end with the agent. Any thread may call it.
class Memory {
 public:
  // A pinned commit goes with a copy, and stays as long as that does.
  void add_note(const Label& label, NoteKind kind, bool pinned, bool own, std::string content);
  // Drops the older of a rank's two copies, and returns its memory if nobody is reading that.
  std::shared_ptr<Bytes> make_room_for(const Label& label);
  void add_copy(const Label& label, std::shared_ptr<Bytes> bytes);
  // False if there was none. The newest of each rank is never among them.
  bool drop_older_copies();
  void drop_copies();
  uint64_t size() const;

  Holdings holdings() const;
  // These throw Error if it is not here.
  SharedBytes copy(const Choice& choice, int rank) const;
  SharedBytes notes(const Choice& choice, int rank) const;

  // An attempt goes on from `chosen`, or from nothing that is here. Drops all that is of no more
  // use.
  void begin(uint64_t loop, int attempt, const std::optional<Label>& chosen);
  void clear();

 private:
  struct Copy {
    Label label;
    std::shared_ptr<Bytes> bytes;
  };
  struct Note {
    Label label;
    NoteKind kind = NoteKind::commit;
    bool pinned = false;
    std::string content;
    std::shared_ptr<const std::string> beginning;
  };
  struct Trail {
    std::deque<Note> notes;
    std::shared_ptr<const std::string> beginning;
  };
  using TrailKey = std::tuple<uint64_t, int, int>;  // loop, attempt and rank

  mutable std::mutex mutex_;
  std::vector<Copy> copies_;  // oldest first
  std::map<TrailKey, Trail> trails_;
  std::set<int> own_ranks_;
};

}  // namespace sgang::rank::rescue
