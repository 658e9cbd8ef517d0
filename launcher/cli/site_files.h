#pragma once

#include "launcher/jobfile/site.h"

namespace sgang::cli {

// From those of these files that exist, each overriding the ones before: /etc/sgang/site.yaml, the
// same under the installation's prefix, $SGANG_SITE, and the user's own. They are read once.
const spec::Site& site();

// Its `home`, expanded. Empty if it has none.
std::string site_home();

}  // namespace sgang::cli
