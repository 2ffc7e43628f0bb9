#!/usr/bin/env bash
# Unpacks Debian packages, and what they need that this machine lacks, into .tools/. Needs no root.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

# The system's package lists may be stale or absent, and only root can refresh them.
apt=(apt-get -qq -o Debug::NoLocking=1 -o "Dir::State::Lists=$tools/apt/lists"
  -o "Dir::Cache=$tools/apt/cache")

# Prints the packages that installing the arguments would add.
resolve() {
  "${apt[@]}" install --simulate --no-install-recommends "$@" | awk '$1 == "Inst" { print $2 }'
}

# unpack FOLDER PACKAGE...
unpack() {
  local folder=$1 downloads="$tools/apt/downloads" archive
  shift
  (($# > 0)) || return 0
  rm -rf "$downloads"
  mkdir -p "$folder" "$downloads"
  (cd "$downloads" && "${apt[@]}" download "$@")
  for archive in "$downloads"/*.deb; do dpkg -x "$archive" "$folder"; done
  rm -rf "$downloads"
}

# g++ finds its headers, start files and linker scripts under one root, so it gets a complete one of
# its own. Only the programs that it runs, and their libraries, join the other packages.
unpack_compiler() {
  local everything programs
  everything=$(resolve -o Dir::State::status=/dev/null g++)
  programs=$(resolve g++ | awk '!/-dev$/')
  # shellcheck disable=SC2086 # Lists of package names.
  {
    unpack "$tools/compiler" $everything
    unpack "$tools/root" $programs
  }
  mkdir -p "$tools/bin"
  printf '#!/usr/bin/env bash\nexec %q --sysroot=%q "$@"\n' \
    "$tools/compiler/usr/bin/g++" "$tools/compiler" >"$tools/bin/g++"
  chmod +x "$tools/bin/g++"
  ln -sf g++ "$tools/bin/c++"
}

echo "setup: unpacking $* into $tools" >&2
mkdir -p "$tools/root" "$tools/apt/lists/partial" "$tools/apt/cache/archives/partial"
"${apt[@]}" update || echo "setup: some package lists could not be updated" >&2

others=()
for package in "$@"; do
  if [[ $package == g++ ]]; then unpack_compiler; else others+=("$package"); fi
done
packages=$(resolve "${others[@]}")
# shellcheck disable=SC2086 # A list of package names.
unpack "$tools/root" $packages
