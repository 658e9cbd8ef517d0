#include <sys/stat.h>

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "engine/checkpoint/export.h"
#include "engine/checkpoint/parts.h"
#include "engine/checkpoint/reader.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/table.h"
#include "launcher/host/tool.h"

namespace sgang::cli {
namespace {

using checkpoint::Commitment;
using checkpoint::Entry;

std::vector<Entry> entries_of_first_loop(const checkpoint::Directory& directory) {
  for (const checkpoint::Directory& loop : directory.later_loops())
    log_line("note: a later loop of the script has its checkpoints in " + loop.path().native());
  return directory.entries();
}

// DIR is a job's checkpoint directory, or one checkpoint in it.
std::vector<Entry> entries_in(const std::string& directory) {
  refresh_if_missing(directory);
  if (!fs::is_directory(directory)) throw InputError("{} is not a directory", directory);
  if (!checkpoint::is_committed(directory)) {
    const checkpoint::Directory own(directory);
    const checkpoint::Directory rescued(own.path() / checkpoint::rescue_folder);
    return entries_of_first_loop(
        own.committed().empty() && fs::is_directory(rescued.path()) ? rescued : own);
  }
  const auto id = checkpoint::Id::parse(fs::canonical(directory).filename().native());
  // A copy may have any name.
  return {{id ? *id : checkpoint::Id{.step = checkpoint::read_manifest(directory).progress.step},
           directory, Commitment::committed}};
}

std::vector<Entry> committed_in(const std::string& directory) {
  std::vector<Entry> entries = entries_in(directory);
  std::erase_if(entries,
                [](const Entry& entry) { return entry.commitment != Commitment::committed; });
  if (entries.empty()) throw Error("there is no checkpoint in {}", directory);
  return entries;
}

// Those in files, which other checkpoints may share.
uint64_t frozen_bytes(const checkpoint::Manifest& manifest) {
  std::map<std::string, uint64_t> sizes;
  for (const checkpoint::Frozen& tensor : manifest.frozen) {
    if (!tensor.file.empty()) sizes[tensor.fingerprint] = tensor.bytes;
  }
  uint64_t total = 0;
  for (const auto& [fingerprint, bytes] : sizes) total += bytes;
  return total;
}

// So that what is written from now on is closed to whoever cannot read the checkpoint.
void mask_as_private_as(const fs::path& checkpoint, const checkpoint::Manifest& manifest,
                        const fs::path& out) {
  const fs::path real = fs::canonical(checkpoint);
  const auto mode = [](const fs::path& path) {
    return static_cast<mode_t>(fs::status(path).permissions());
  };
  mode_t enter = mode(real) & mode(real.parent_path());
  // A folder that holds both the checkpoint and the copy restricts them alike.
  const fs::path copy = fs::weakly_canonical(fs::absolute(out));
  for (fs::path above = real.parent_path();
       above.has_relative_path() && !host::lies_in(copy, above); above = above.parent_path()) {
    enter &= mode(above);
  }
  const mode_t read = mode(real / (manifest.parts.empty() ? checkpoint::Shard::file_name(0)
                                                          : manifest.parts.front().file));
  mode_t mask = ::umask(0);
  if ((enter & S_IXGRP) == 0 || (read & S_IRGRP) == 0) mask |= S_IRWXG;
  if ((enter & S_IXOTH) == 0 || (read & S_IROTH) == 0) mask |= S_IRWXO;
  ::umask(mask);
}

std::string megabytes(uint64_t bytes) {
  return fmt::format("{:.1f}", static_cast<double>(bytes) / 1e6);
}

}  // namespace

int list_checkpoints(const std::string& directory, bool json) {
  Json list = Json::array();
  Table table{{"STEP", "STATE", "SAVED (UTC)", "MB", "SHARDS", "PATH"}};
  for (const Entry& entry : entries_in(directory)) {
    if (entry.commitment == Commitment::unfinished) continue;
    const char* state = entry.commitment == Commitment::late ? "superseded" : "committed";
    checkpoint::Manifest manifest;
    try {
      manifest = checkpoint::read_manifest(entry.path);
    } catch (const Error&) {
      if (!checkpoint::is_committed(entry.path)) continue;  // A running job has just removed it.
      state = "unreadable";
    }
    uint64_t bytes = 0;
    for (const checkpoint::Shard& shard : manifest.shards) bytes += shard.bytes;
    size_t shards = manifest.shards.size();
    for (const checkpoint::Part& part : manifest.parts) {
      bytes += part.bytes;
      shards += is_state_file(part) ? 1 : 0;
    }
    const uint64_t frozen = frozen_bytes(manifest);
    const bool dated = manifest.created_ms != 0;
    list.push_back({{"step", entry.id.step},
                    {"state", state},
                    {"saved", dated ? Json(format_utc(manifest.created_ms)) : Json()},
                    {"bytes", bytes},
                    {"frozen_bytes", frozen},
                    {"shards", shards},
                    {"path", entry.path.native()}});
    table.push_back({std::to_string(entry.id.step), state,
                     dated ? short_time(manifest.created_ms) : "-",
                     megabytes(bytes) + (frozen == 0 ? "" : " + " + megabytes(frozen) + " frozen"),
                     std::to_string(shards), entry.path});
  }
  if (json) {
    fmt::print("{}\n", dump_json(list, 2));
  } else {
    print_table(table);
  }
  return 0;
}

int verify_checkpoints(const std::string& directory) {
  int status = 0;
  for (const Entry& entry : committed_in(directory)) {
    try {
      checkpoint::verify(entry.path);
      fmt::print("{}: ok\n", entry.path.native());
    } catch (const Error& error) {
      if (!checkpoint::is_committed(entry.path)) continue;  // A running job has just removed it.
      const bool damaged = dynamic_cast<const checkpoint::Damaged*>(&error) != nullptr;
      fmt::print("{}: {}: {}\n", entry.path.native(), damaged ? "damaged" : "unreadable",
                 error.what());
      status = exit_failure;
    }
  }
  return status;
}

int export_checkpoint(const std::string& directory, const std::string& out,
                      std::optional<uint64_t> step) {
  std::vector<Entry> entries = committed_in(directory);
  std::vector<std::string> steps;
  for (const Entry& entry : entries) steps.push_back(std::to_string(entry.id.step));
  if (step) std::erase_if(entries, [&](const Entry& entry) { return entry.id.step != *step; });
  if (entries.empty()) {
    throw InputError("{} has no checkpoint of step {}, only of {}", directory, step.value_or(0),
                     join(steps, ", "));
  }
  checkpoint::use_newest(entries, [&](const Entry& entry, const checkpoint::Manifest& manifest) {
    mask_as_private_as(entry.path, manifest, out);
    const bool folder = out.ends_with('/') || fs::is_directory(out);
    if (folder) checkpoint::export_folder(entry.path, manifest, out);
    const bool files_left = !folder && checkpoint::export_weights(entry.path, manifest, out);
    fmt::print("exported the weights of step {} to {}\n", entry.id.step, out);
    if (files_left)
      log_line("note: for a folder with the files that go with them, end the name with /");
    else if (!folder && !out.ends_with(".safetensors"))
      log_line("note: whatever its name, the file is in the safetensors format");
  });
  return 0;
}

}  // namespace sgang::cli
