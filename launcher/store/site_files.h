#pragma once

#include "launcher/jobfile/site.h"

namespace sgang::store {

// From those of these files that exist, each overriding the ones before: /etc/sgang/site.yaml, the
// same under the installation's prefix, $SGANG_SITE, and the user's own. They are read once.
const spec::Site& site();

// $SGANG_HOME, or else the site's `home`, or else ~/.sgang.
fs::path home();

}  // namespace sgang::store
