#pragma once

// The files of one command line, as jobs. Any of them may hold what another's job refers to.

#include "base/file.h"
#include "launcher/import/kubernetes/catalog.h"
#include "launcher/jobfile/job_file.h"

namespace sgang::import {

struct Draft {
  Node tree;           // a job file's
  fs::path directory;  // where its relative paths start
  bool translated = false;
  std::string error;  // in place of all these
};

class Documents {
 public:
  // `read` is its content, if that has been read already, as a pipe can be only once.
  void add_file(const std::string& path, const std::optional<spec::SourceFile>& read = {});
  void add_job(Draft job) { documents_.push_back(std::move(job)); }

  // Each job, in the order given, with `overrides` applied. A file or a job that is wrong gives
  // a draft with its error, so that all are reported.
  std::vector<Draft> jobs(const Words& overrides, Warnings& warnings) const;
  // As Catalog::claims(). Throws InputError.
  Node claims(Warnings& warnings) const;

 private:
  Catalog read_catalog(Warnings& warnings) const;
  void add_documents(const std::string& path, const spec::SourceFile& source);

  std::vector<Draft> documents_;
};

// Takes the secrets' values out of a translated job, and returns the variables that must then
// supply them.
Words remove_secret_values(Node& tree);

}  // namespace sgang::import
