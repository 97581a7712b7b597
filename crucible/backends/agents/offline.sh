#!/bin/sh
# Run a Claude Code shell command in a nested sandbox that has no network access.
exec "$CRUCIBLE_BWRAP" --dev-bind / / --unshare-user --unshare-net --die-with-parent -- "${SHELL:-bash}" -c "$1"
