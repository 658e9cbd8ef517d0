#include "launcher/job/resources.h"

#include "base/text.h"

namespace sgang::spec {

std::string describe_source(const Volume& volume) {
  using Source = Volume::Source;
  switch (volume.source) {
    case Source::path:
      return volume.path;
    case Source::nfs:
      return volume.nfs;
    case Source::bucket:
      return "s3://" + volume.bucket.path;
    case Source::scratch:
      return "an empty directory";
    case Source::files:
      return counted(volume.files.size(), "file");
    case Source::unresolved:
      break;
  }
  return volume.name;
}

}  // namespace sgang::spec
