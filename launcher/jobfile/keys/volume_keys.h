#pragma once

#include "base/json.h"
#include "launcher/job/resources.h"
#include "launcher/jobfile/field.h"

namespace sgang::spec {

std::vector<Volume> read_volumes(const Field& field, const std::string& directory);
Json write_volumes(const std::vector<Volume>& volumes);
Json write_volume(const Volume& volume);

// An entry of a site file's `volumes`: a source under a name, with no mount.
Volume read_named_volume(const Field& entry, const std::string& directory);

// An absolute path with no "..", in its shortest form.
std::string read_mount(const Field& field);

}  // namespace sgang::spec
