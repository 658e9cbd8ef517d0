#pragma once

// A job array has a record for each task, named NAME_INDEX. They share a stamp.

#include "launcher/slurm/client.h"
#include "launcher/store/record.h"

namespace sgang::queue {

// The jobs that a submission stands for: an array's tasks, or else itself.
std::vector<spec::Submission> tasks_of(const spec::Submission& submission);

// Makes the records, and hands Slurm one job for them. A failure leaves none behind.
std::vector<store::Record> submit(const spec::Submission& submission);

// The record for a task, from the path that the array's script was given.
store::Record task_record(const fs::path& array, uint32_t index);

// The tasks' records of each array of that name, by its stamp.
std::map<std::string, std::vector<store::Record>> arrays_named(const std::string& name);

// Removes the scripts of the arrays that have no task's record left.
void forget_empty_arrays();

}  // namespace sgang::queue
