#pragma once

// A bucket's objects, through rclone. An object is known by its key below the bucket's prefix.

#include <set>

#include "launcher/job/job_spec.h"
#include "launcher/process/process.h"

namespace sgang::host {

struct Object {
  uint64_t size = 0;
  std::string time;  // in UTC, as 2030-01-31 23:59:59
  std::string md5;   // empty if the server does not know it

  bool is_same_as(const Object& other) const;
};
using Objects = std::map<std::string, Object>;

// rclone keeps a link as an object that holds its target, and whose key ends in this.
inline constexpr std::string_view link_suffix = ".rclonelink";

// Its functions throw Error.
class Remote {
 public:
  // When an object was written, or when its file was last modified.
  enum class Time : uint8_t { uploaded, modified };

  Remote(const spec::Bucket& bucket, const process::Environment& environment);

  // `parts` are the files and directories to take, or none for all.
  Objects list_to_download(const std::vector<std::string>& parts) const;
  void download(const std::vector<std::string>& parts, const fs::path& directory) const;

  Objects list_to_upload(const std::vector<std::string>& parts, Time time) const;
  // Those of the keys whose objects have the content of the files of that name in `directory`.
  std::set<std::string> matching(const fs::path& directory,
                                 const std::vector<std::string>& keys) const;
  // `prefix` is empty, or ends in a slash.
  void upload(const fs::path& directory, const std::vector<std::string>& keys,
              const std::string& prefix = "") const;
  void remove(const std::vector<std::string>& keys) const;

 private:
  process::Command command(std::vector<std::string> words, process::Environment defaults) const;
  Objects list(const std::vector<std::string>& parts, Time time, const char* retries,
               const std::string& what) const;

  std::string path_;  // as rclone takes it
  std::string url_;
  std::string program_;
  process::Environment variables_;
  std::vector<std::string> hidden_;
};

}  // namespace sgang::host
