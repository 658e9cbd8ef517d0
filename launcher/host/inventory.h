#pragma once

// What a copy of a bucket was like when it was made, to tell what has changed on either side since.
// It works on any node that shares the copy.

#include "launcher/host/rclone.h"

namespace sgang::host {

// By their paths from the directory.
struct Contents {
  std::vector<std::string> files;
  std::map<std::string, std::string> links;  // and their targets
};
Contents contents_of(const fs::path& directory);

class Inventory {
 public:
  // Reads each of the files. `objects` is what the bucket held just before it was copied.
  static void write(const fs::path& path, const fs::path& directory, const Contents& contents,
                    const Objects& objects);

  Inventory(const fs::path& path, fs::path directory);

  // The files that are new, or have another content or time of modification, and likewise links.
  Contents changes() const;
  bool has_same_content(const std::string& name) const;
  // The files below `part` that are gone, and whose content one of `changed` has under their name.
  std::vector<std::string> moved(const fs::path& part,
                                 const std::vector<std::string>& changed) const;

  // Whether the bucket had that object when the copy was made. It must be listed by `time()`.
  bool had(const std::string& key, const Object& object) const;
  Remote::Time time() const { return time_; }

 private:
  struct File {
    std::string stamp;
    std::string identity;
    std::string content;
  };

  bool is_as_listed(const std::string& name) const;

  fs::path directory_;
  std::map<std::string, File> files_;
  std::map<std::string, std::string> links_;
  Objects objects_;
  Remote::Time time_ = Remote::Time::uploaded;
};

}  // namespace sgang::host
