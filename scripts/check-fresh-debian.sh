#!/usr/bin/env bash
# Runs the README's two commands on this checkout's HEAD, in a Debian root that has only git and make.
# Usage, as root: [JOBS=N] [SUITE=bookworm] [MIRROR=URL] check-fresh-debian.sh ROOT
# A ROOT that an earlier run left is used again: that is quick, but does not test the set-up.
set -euo pipefail

root="$(realpath -m "${1:?name a folder for the root; it will take about 8 GB}")"
source_dir="$(realpath "$(dirname "$0")/..")"

# As the first process of new namespaces, whose end takes every mount and process with it.
if (($$ != 1)); then exec unshare --mount --pid --fork --kill-child --mount-proc "$0" "$root"; fi

# The root reaches the package registries as this machine does.
copy_network_settings() {
  local path
  for path in /etc/{hosts,resolv.conf,pip.conf} /usr/local/share/ca-certificates; do
    if [[ -e $path ]]; then cp --recursive --dereference --parents "$path" "$root"; fi
  done
  apt-config dump | sed -n '/^Acquire::.*\(Proxy\|Check-\)/p' >"$root/etc/apt/apt.conf.d/99host"
}

inside() {
  local kept
  mapfile -t kept < <(env | grep -iE '^(JOBS|SSL_CERT_FILE|(PIP|UV)_INDEX_URL|(https?|no)_proxy)=')
  env -i HOME=/root PATH=/usr/sbin:/usr/bin "${kept[@]}" chroot "$root" "$@"
}

if [[ ! -d $root/symmem/.git ]]; then
  if [[ -n $(ls -A "$root" 2>/dev/null) ]]; then
    echo "$root is neither empty nor the root of an earlier run; name another folder" >&2
    exit 2
  fi
  "$source_dir/scripts/setup.sh" debootstrap
  debootstrap --variant=minbase --include=git,make "${SUITE:-bookworm}" "$root" ${MIRROR:+"$MIRROR"} |
    tail -n 1
  copy_network_settings
fi

mount --bind "$root" "$root"
mount --types proc proc "$root/proc"
mount --rbind /dev "$root/dev"
mount --rbind /sys "$root/sys"

git -C "$source_dir" bundle create --quiet "$root/symmem.bundle" HEAD
inside sh -ec '
  test -d /symmem || git -c advice.detachedHead=false clone --quiet /symmem.bundle /symmem
  cd /symmem
  git fetch --quiet /symmem.bundle
  git checkout --quiet --detach FETCH_HEAD
  make run
  make test'
echo "make run and make test passed in $root, after $SECONDS s"
