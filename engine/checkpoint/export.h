#pragma once

#include "base/file.h"
#include "engine/checkpoint/manifest.h"

namespace sgang::checkpoint {

// Whether a manifest's file may have that name: one that stays inside an export's folder.
bool is_export_name(const std::string& name);

// Writes only the weights, under all of the model's names. Equal weights give equal bytes. True if
// the checkpoint has files that go with them, which a folder would get.
bool export_weights(const fs::path& checkpoint, const Manifest& manifest, const fs::path& out);
// Writes a folder for the model's library: the weights as the manifest's plan arranges them, or
// else as model.safetensors, and the manifest's files. Throws InputError, having written nothing,
// if that would not be the model that was trained.
void export_folder(const fs::path& checkpoint, const Manifest& manifest, const fs::path& out);

}  // namespace sgang::checkpoint
