#pragma once

#include <string>

#include "base/file.h"

namespace sgang::store {

// Where records go: $SGANG_HOME, or else the site's `home`, or else ~/.sgang.
fs::path home();

// The store reads no site file. The program that does gives it the way to look up the site's
// `home`, which is called only if $SGANG_HOME is not set, and returns an empty text for none.
void set_site_home(std::string (*look_up)());

}  // namespace sgang::store
