#pragma once

// What a job brings along to its nodes: secrets, volumes, code and an image.

#include <optional>
#include <string>
#include <vector>

#include "base/enum_names.h"
#include "launcher/job/units.h"

namespace sgang::spec {

// Says where a value is to be found. That is all that is ever written out.
struct Secret {
  std::string variable;
  std::string file;
  // Given in place, as by a manifest. It stands in for `variable`.
  std::optional<std::string> value;
  std::string origin;  // the file that holds that value

  bool empty() const { return variable.empty() && file.empty(); }
};
using SecretVariables = std::vector<std::pair<std::string, Secret>>;

struct Login {
  Secret username;
  Secret password;
};

struct Bucket {
  std::string path;  // BUCKET or BUCKET/PREFIX
  std::string endpoint;
  std::string region;
  std::string provider;  // as rclone names it
  Secret access_key;
  Secret secret_key;
};

struct VolumeFile {
  std::string name;
  std::string content;
  Secret secret;  // in place of the content
};

struct Volume {
  enum class Source : uint8_t { unresolved, path, nfs, bucket, scratch, files };

  std::string name;
  std::string mount;
  bool read_only = false;
  std::string sub_path;

  Source source = Source::unresolved;  // a name that no site file knows
  std::string path;
  std::string nfs;  // SERVER:/EXPORT
  Bucket bucket;
  std::vector<VolumeFile> files;
  unsigned mode = 0644;  // of the files
};
SGANG_ENUM_NAMES(Volume::Source, "", "path", "nfs", "bucket", "scratch", "files")

// "/nfs/set", "s3://bucket/prefix"
std::string describe_source(const Volume& volume);

struct Code {
  enum class Source : uint8_t { folder, git, rsync };
  static constexpr Mebibytes default_limit{100};

  Source source = Source::folder;
  std::string from;
  std::string ref;
  std::string mount;  // a relative one starts at the workdir; empty to start the ranks in the code
  bool keep_name = false;  // rsync copies a directory itself, and not only what is in it
  Mebibytes limit = default_limit;
  Login login;
};
SGANG_ENUM_NAMES(Code::Source, "folder", "git", "rsync")

struct Image {
  std::string uri;       // a path, or SCHEME://...; empty for no image
  std::string runtime;   // empty for whichever the cluster has
  std::string fallback;  // "host" to run without it where there is no runtime
  std::vector<std::string> args;
  bool own_workdir = false;
  bool writable = false;
  Login login;

  bool empty() const { return uri.empty(); }
  bool is_path() const { return uri.starts_with('/') || uri.starts_with('$'); }
};

struct TensorBoard {
  std::string logdir;  // as the ranks see it; empty for the default
  bool is_public = false;
};

}  // namespace sgang::spec
