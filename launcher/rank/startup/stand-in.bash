#!/bin/bash -p
# stand-in.sh under bash, which passes exported functions on. With -p it reads no BASH_ENV.
# shellcheck source=launcher/rank/startup/stand-in.sh
source "${0%/*}/.stand-in.sh"
