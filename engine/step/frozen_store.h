#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "engine/checkpoint/directory.h"

namespace sgang::engine {

// What rank 0 knows of the frozen tensors in a checkpoint directory. It goes by their content, so
// one that has changed is copied and written again, and one that has not is only read.
class FrozenStore {
 public:
  struct File;
  // The frozen tensors of one checkpoint. While it lives, their files stay.
  struct Snapshot {
    std::vector<checkpoint::Frozen> tensors;
    std::vector<std::shared_ptr<File>> files;
    std::string not_finite;  // the name of a weight that has a NaN, if any has
  };
  // The content of the tensor at that index, which lasts until the next call.
  using Source = std::function<std::string_view(size_t)>;
  enum class Check : uint8_t { nothing, files_exist };

  // `directory` must outlast it.
  explicit FrozenStore(const std::string& directory) : directory_(directory) {}

  // These two are for one thread, and the rest for any.

  // Another rank may have been saving.
  void begin_generation() { has_looked_ = false; }
  // Of `tensors` it needs the names, shapes and types.
  Snapshot take(std::vector<checkpoint::Frozen> tensors, const Source& source, Check check);

  // Writes the files that are new, and links the others into the checkpoint.
  void write(const Snapshot& snapshot, const fs::path& checkpoint);
  // This snapshot's checkpoint is published. A `sweep` removes the files that nothing needs.
  void published(const Snapshot& snapshot, bool sweep);

 private:
  struct Place {
    std::weak_ptr<File> file;
    uint64_t offset = 0;
    bool has_nan = false;
  };

  std::shared_ptr<File> new_file();
  void learn_from_newest_checkpoint();
  void forget_missing_files();

  const std::string& directory_;
  bool has_looked_ = false;
  std::map<std::string, Place> places_;            // by fingerprint
  std::map<std::string, std::string> last_taken_;  // each tensor's fingerprint, by name
  std::vector<std::shared_ptr<File>> taken_;

  std::mutex disk_mutex_;  // held while files are written or removed
  std::mutex mutex_;       // guards the next two, and the files' names
  std::vector<std::weak_ptr<File>> files_;
  std::vector<std::shared_ptr<File>> published_;
};

}  // namespace sgang::engine
