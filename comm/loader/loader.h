#pragma once

#include <cstddef>
#include <span>

// The portable build links neither UCX nor PMIx. It takes the site's copy, which was built for the
// site's drivers and its Slurm, if the dynamic loader finds one that fits, and else the bundled
// one.
namespace sgang::comm {

// A function that sgang calls. cmake/WriteStubs.cmake makes the tables of these.
struct Import {
  void* address = nullptr;
  const char* name = nullptr;
};

// These fill in the addresses. They run before main, so if no copy can be used they do not throw:
// the first call to one of the functions does.
void load_ucx(std::span<Import> imports);
void load_pmix(std::span<Import> imports);

}  // namespace sgang::comm
