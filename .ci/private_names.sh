#!/usr/bin/env bash
# Reads the names of source files from its input. It fails if a private function shares its name with a function in
# another file of the same library. A unity build would make the two overloads, and a call could reach the wrong one.
set -euo pipefail
ctags -L - -x --kinds-c++=f --_xformat='%N %F %{scopeKind} %{scope}' | awk '
  $3 != "namespace" { next }
  {
    private = sub(/::__anon[0-9a-f]+$/, "", $4)
    name = $4 "::" $1 " in " substr($2, 1, index($2, "/"))
    if (!seen[name, $2]++) { count[name]++; files[name] = files[name] " " $2 }
    if (private) is_private[name] = 1
  }
  END {
    for (name in is_private) if (count[name] > 1) { print "error: rename " name ", which is defined in" files[name]; failed = 1 }
    exit failed
  }'
