#pragma once

// The table of keys, for people and for editors.

#include <string>

namespace sgang::spec {

// In Markdown.
std::string key_reference();
// A JSON Schema. It knows the keys and their shapes, and leaves the values to `sgang validate`.
std::string job_schema();

}  // namespace sgang::spec
