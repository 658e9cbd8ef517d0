// Where a volume's data is, in the words of each driver.

#include "base/file.h"
#include "base/text.h"
#include "launcher/import/kubernetes/catalog.h"
#include "launcher/job/expand.h"

namespace sgang::import {
namespace {

constexpr std::string_view mounted_already = "the nodes have the storage mounted already";
constexpr std::string_view built_in_drivers =
    "awsElasticBlockStore azureDisk azureFile cephfs cinder fc gcePersistentDisk glusterfs iscsi "
    "portworxVolume rbd vsphereVolume";

Node host_storage(Object volume) {
  const Field path = volume.require("path");
  if (path.text().empty()) path.expected("a path");
  volume.finish({ignored("type fsType", "the path must be on the nodes already")});
  Node source = map_at(volume.where());
  put(source, "path", place_of(path), spec::escape_variables(path.text()));
  return source;
}

Node nfs_storage(Object& options, const char* path_key) {
  Node source = map_at(options.where());
  const Field server = options.require("server");
  const fs::path path = fs::path("/") / options.text(path_key) / options.text("subDir");
  put(source, "nfs", place_of(server), server.text() + ":" + path.native());
  if (options.is_true("readOnly")) put(source, "read_only", options.where(), true);
  return source;
}

Node bucket_storage(Object& options, const char* bucket_key, Object secret,
                    const std::string& owner, Catalog& catalog) {
  Node source = map_at(options.where());
  const Field bucket = options.require(bucket_key);
  const fs::path prefix = fs::path(options.text("path")).relative_path();
  put(source, "bucket", place_of(bucket),
      prefix.empty() ? bucket.text() : bucket.text() + "/" + prefix.native());
  if (const auto url = options.take("url")) put(source, "endpoint", url->node());
  const auto name = secret.take("name");
  secret.finish({ignored("namespace")});
  for (const auto& [theirs, ours] : {std::pair("akId", "access_key"), {"akSecret", "secret_key"}}) {
    if (const auto value = options.take(theirs)) {
      put(source, ours, catalog.secret_of(owner, ours, value->node()));
    } else if (name) {
      put(source, ours, catalog.secret_key(name->node(), theirs, options.warnings()));
    }
  }
  return source;
}

// A flexVolume or a csi.
Node driven_storage(Object volume, bool csi, const std::string& owner, Catalog& catalog) {
  const Field driver = volume.require("driver");
  const std::string name = driver.text();
  Object options = volume.object(csi ? "volumeAttributes" : "options");
  Node source;
  if (is_one_of("alicloud/nas nasplugin.csi.alibabacloud.com nfs.csi.k8s.io", name)) {
    source = nfs_storage(options, name.starts_with("nfs") ? "share" : "path");
    options.finish({ignored("*", mounted_already)});
  } else if (is_one_of("alicloud/oss ossplugin.csi.alibabacloud.com s3.csi.aws.com", name)) {
    source =
        bucket_storage(options, name.starts_with("s3") ? "bucketName" : "bucket",
                       volume.object(csi ? "nodePublishSecretRef" : "secretRef"), owner, catalog);
    options.finish({ignored("*", "a bucket is copied in and out, and not mounted")});
  } else {
    volume.warnings().add(
        place_of(driver),
        fmt::format("sgang has no driver {}, so the site file must name the volume", quote(name)));
    return map_at(volume.where());
  }
  if (volume.is_true("readOnly")) put(source, "read_only", volume.where(), true);
  volume.finish({ignored("*")});
  return source;
}

}  // namespace

Node read_storage(Object& volume, const std::string& name, Catalog& catalog) {
  Warnings& warnings = volume.warnings();
  for (const char* key : {"hostPath", "local"}) {
    if (const auto field = volume.take(key)) return host_storage({*field, warnings});
  }
  if (const auto field = volume.take("nfs")) {
    Object options(*field, warnings);
    options.require("path");
    Node source = nfs_storage(options, "path");
    options.finish();
    return source;
  }
  for (const bool csi : {false, true}) {
    if (const auto field = volume.take(csi ? "csi" : "flexVolume")) {
      return driven_storage({*field, warnings}, csi, name, catalog);
    }
  }
  for (const std::string& key : split(built_in_drivers, ' ')) {
    const auto field = volume.take(key);
    if (!field) continue;
    warnings.add(
        field->node().key_location,
        fmt::format("sgang has no driver {}, so the site file must name the volume", quote(key)));
    Node source = map_at(volume.where());
    if (Object(*field, warnings).is_true("readOnly"))
      put(source, "read_only", volume.where(), true);
    return source;
  }
  return {};
}

}  // namespace sgang::import
