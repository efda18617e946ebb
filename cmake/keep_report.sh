#!/bin/sh
# Runs a compiler command and keeps what it prints in OBJECT.report, for tests/ptxas to read. The
# report is as fresh as the object in an incremental build, and ccache repeats it on a hit.
previous=
for argument; do
  [ "$previous" = -o ] && report=$argument.report
  previous=$argument
done
[ -n "${report-}" ] || exec "$@"
"$@" >"$report" 2>&1
status=$?
cat "$report" >&2
exit $status
