# shellcheck shell=bash
# Sourced by the other scripts: makes visible what setup.sh has put in .tools/.

tools="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.tools"

if [[ -d $tools/root ]]; then
  multiarch="$(uname -m)-linux-gnu"
  libraries="$tools/root/usr/lib/$multiarch:$tools/root/lib/$multiarch:$tools/root/usr/lib"
  export PATH="$tools/bin:$tools/root/usr/bin:$PATH"
  export LD_LIBRARY_PATH="$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
  export CMAKE_PREFIX_PATH="$tools/root/usr${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}"
fi

has() {
  command -v "$1" >/dev/null
}

# From version 22 on, clang-tidy leaves system headers alone, which makes it three times as fast.
fast_clang_tidy=clang-tidy-22

best_clang_tidy() {
  if has "$fast_clang_tidy"; then echo "$fast_clang_tidy"; else echo clang-tidy; fi
}

# Prints the Python of a version such as 3.12: the tests' own, or the one that setup.sh has fetched.
find_python() {
  local python
  for python in "$tools"/{venv,"python$1"}/bin/"python$1"; do
    [[ -x $python ]] && echo "$python" && return
  done
  return 1
}

# Prints where a path such as include/gtest lies, among the prefixes that CMake searches.
find_installed() {
  local prefix prefixes
  IFS=: read -ra prefixes <<<"${CMAKE_PREFIX_PATH:-}:/usr/local:/usr"
  for prefix in "${prefixes[@]}"; do
    if [[ -n $prefix && -e $prefix/$1 ]]; then
      echo "$prefix/$1"
      return
    fi
  done
  return 1
}
