#pragma once

#include <dlfcn.h>

#include "base/error.h"

namespace sgang::comm {

// A library that is loaded at run time, and for good: these leave threads and handlers behind.
class SharedObject {
 public:
  SharedObject(const char* name, int flags, const char* advice)
      : name_(name), handle_(::dlopen(name, RTLD_NOW | flags)) {
    if (handle_ == nullptr) throw InputError("cannot load {}: {}; {}", name, ::dlerror(), advice);
  }

  template <typename Pointer>
  Pointer find(const char* symbol) const {
    void* const found = ::dlsym(handle_, symbol);
    if (found == nullptr) throw InputError("{} is too old: it has no {}", name_, symbol);
    return reinterpret_cast<Pointer>(found);
  }

 private:
  const char* name_;
  void* handle_;
};

}  // namespace sgang::comm

// A member that is the library's function of that name, in a struct that has a SharedObject
// `object`. NOLINTNEXTLINE(bugprone-macro-parentheses): it is a declaration
#define SGANG_IMPORT(name) decltype(&::name) name = object.find<decltype(&::name)>(#name)
