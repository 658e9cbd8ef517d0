#pragma once

#include "launcher/jobfile/keys/keys.h"

namespace sgang::spec {

// The keys for secrets, volumes, code, images and TensorBoard, the roles' own among them.
std::vector<Key> resource_keys();

// A site file's `image`: how images run, with no `uri`.
void read_image_defaults(const Field& field, const std::string& directory, Image& image);

}  // namespace sgang::spec
