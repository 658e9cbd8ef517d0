#pragma once

// The default checkpoint directories, in `checkpoints` in the home. NAME is that of the first job
// to have the name, and the job of any other project or cluster gets NAME+DIGEST.

#include "launcher/job/submission.h"
#include "launcher/store/owner.h"

namespace sgang::provenance {

fs::path default_root();
// Whether `directory` is a default folder, or the directory of an array's task inside one.
bool is_default_place(const fs::path& directory);

// Points a job whose checkpoint.dir is NAME, or a task's directory in it, at its owner's folder.
// Throws InputError where the job may or may not be meant to continue from some checkpoints.
void choose_default_folder(spec::Submission& submission, const store::Owner& owner);
// Makes the folder that was chosen the owner's. False if another has taken it in the meantime.
bool claim_default_folder(const spec::JobSpec& job, const store::Owner& owner);
// Chooses a folder and claims it, and repeats that until the claim succeeds.
void take_default_folder(spec::Submission& submission, const store::Owner& owner);

std::optional<fs::path> default_folder_of(const std::string& name, const store::Owner& owner);
// The owner of a default folder, if it has one.
std::optional<store::Owner> owner_of_default_place(const fs::path& directory);
// Removes a default folder and frees its name, if the folder is empty.
void remove_default_place_if_empty(const fs::path& directory);
// Gives the folders of a project, and of those inside it, to where it is now.
// Returns how many there were.
size_t move_default_folders(const fs::path& old_project, const fs::path& new_project);

}  // namespace sgang::provenance
