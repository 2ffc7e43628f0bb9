#!/usr/bin/env bash
# Installs what this machine lacks. Usage: setup.sh GROUP...
# On Debian and Ubuntu it uses apt, as root or through sudo, and otherwise unpacks the packages into
# .tools/. Elsewhere it says what to install.
set -euo pipefail
scripts="$(dirname "$0")"
source "$scripts/environment.sh"

groups="build mpi bench python python3.N nvcc12.N aarch64 lint sanitizers vendors vllm sglang ccache debootstrap pkg-config"

say() {
  echo "setup: $*" >&2
}

die() {
  say "$@"
  exit 1
}

missing=()
descriptions=()

# need PACKAGE DESCRIPTION PROBE...: probes ask for the thing itself, so that any source of it counts.
need() {
  if ! "${@:3}" &>/dev/null; then
    missing+=("$1")
    descriptions+=("$2")
  fi
}

probe() {
  missing=()
  descriptions=()
  case $1 in
    build)
      need g++ "a C++20 compiler: g++ 12 or clang 14, or newer" has "${CXX:-c++}"
      need cmake "CMake 3.22 or newer" has cmake
      need ninja-build "Ninja" has ninja
      need libgtest-dev "GoogleTest" find_installed include/gtest/gtest.h
      need libgmock-dev "GoogleMock" find_installed include/gmock/gmock.h
      need libcli11-dev "CLI11 2.1 or newer" find_installed include/CLI/CLI.hpp
      need nlohmann-json3-dev "nlohmann-json 3.9 or newer" find_installed include/nlohmann/json.hpp
      need python3 "Python 3" has python3
      ;;
    mpi)
      need openmpi-bin "Open MPI's launcher" has mpirun.openmpi
      need libopenmpi-dev "Open MPI's headers" find_installed "lib/$(uname -m)-linux-gnu/openmpi/include"
      need iproute2 "ip and tc, to make hosts of network namespaces" has ip
      need mpich "MPICH's launcher" has mpirun.mpich
      need libmpich-dev "MPICH's headers" find_installed "include/$(uname -m)-linux-gnu/mpich"
      ;;
    bench) need python3-pip "pip" python3 -m pip --version ;;
    aarch64)
      need g++-aarch64-linux-gnu "the cross compiler aarch64-linux-gnu-g++" has aarch64-linux-gnu-g++
      need qemu-user "the emulator qemu-aarch64" has qemu-aarch64
      need googletest "GoogleTest's sources in /usr/src/googletest" find_installed src/googletest
      ;;
    lint)
      need git "Git" has git
      need clang-format "clang-format" has clang-format
      if has apt-cache && apt-cache show "$fast_clang_tidy" &>/dev/null; then
        need "$fast_clang_tidy" "clang-tidy" has "$fast_clang_tidy"
      else
        need clang-tidy "clang-tidy" has "$(best_clang_tidy)"
      fi
      ;;
    python)
      need python3-venv "Python's venv module" python3 -c "import ensurepip"
      need python3-dev "Python's headers" python3 -c \
        "import sysconfig; open(sysconfig.get_path('include') + '/Python.h')"
      ;;
    sanitizers | fuzz)
      need clang "clang" has clang++
      need libclang-rt-dev "clang's sanitizers and libFuzzer" sh -c 'ls "$(clang++ -print-runtime-dir)"/*fuzzer*'
      ;;
    ccache | debootstrap | pkg-config) need "$1" "$1" has "$1" ;;
    *) die "'$1' is not a group of packages; choose from $groups" ;;
  esac
}

can_be_root() {
  ((EUID == 0)) && return
  has sudo || return
  # Asks for a password only if someone is there to type it.
  sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }
}

install_as_root() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  say "installing $*"
  # One unreachable source fails the update, though the others may have all that is needed.
  "${apt[@]}" update || say "some package lists could not be updated"
  "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

require() {
  probe "$1"
  ((${#missing[@]} > 0)) || return 0
  if ! has apt-get; then
    die "install the following with this system's package manager, then try again:" \
      "$(printf '\n  %s' "${descriptions[@]}")" \
      $'\nIf they lie outside /usr and /usr/local, add their prefix to PATH and CMAKE_PREFIX_PATH.'
  fi
  if can_be_root && install_as_root "${missing[@]}"; then return; fi
  "$scripts/unpack-packages.sh" "${missing[@]}" ||
    die "cannot get the packages; as root, run: apt-get install ${missing[*]}"
}

# offer GROUP WHAT: for packages that run only from the place that they were built for, and so cannot
# be unpacked into .tools/.
offer() {
  probe "$1"
  ((${#missing[@]} > 0)) || return 0
  if has apt-get && can_be_root && install_as_root "${missing[@]}"; then return; fi
  say "what needs $2 will be skipped; on Debian or Ubuntu, install: ${missing[*]}"
  return 1
}

install_python_packages() {
  local wanted="$scripts/python-requirements.txt" installed="$tools/venv/requirements.txt"
  cmp -s "$wanted" "$installed" && return
  say "installing torch, pytest and the Python linters into $tools/venv (about 5 GB)"
  python3 -m venv --clear "$tools/venv"
  local pip=("$tools/venv/bin/pip" install --quiet --disable-pip-version-check)
  # uv is five times as fast, but does not read pip's settings.
  { "${pip[@]}" uv && "$tools/venv/bin/uv" pip install --quiet --python "$tools/venv" -r "$wanted"; } ||
    "${pip[@]}" -r "$wanted"
  cp "$wanted" "$installed"
}

# install_engine NAME: into an environment of its own, since each engine pins another torch. The
# tests run its CUDA wheel on the CPU, so it comes without the packages of GPU kernels.
install_engine() {
  local wanted="$scripts/$1-requirements.txt" home="$tools/$1"
  cmp -s "$wanted" "$home/requirements.txt" && return
  say "installing $1 into $home (about 6 GB)"
  python3 -m venv --clear "$home"
  "$home/bin/pip" install --quiet --disable-pip-version-check uv
  "$home/bin/uv" pip install --quiet --python "$home" --excludes "$scripts/engine-excludes.txt" \
    -r "$wanted"
  cp "$wanted" "$home/requirements.txt"
}

# offer_wheels FOLDER WHAT PIP_ARGUMENT...: packages that are wanted for their headers and libraries.
offer_wheels() {
  say "installing $2 into $tools/$1"
  "$scripts/with-tools.sh" python3 -m pip install --quiet --disable-pip-version-check --no-deps \
    --upgrade --target "$tools/$1" "${@:3}" && return
  say "what needs $2 will be skipped"
  return 1
}

# The real NCCL and NVSHMEM, against which tests/vendor checks our declarations. No GPU is needed.
offer_vendor_libraries() {
  local wanted="$scripts/vendor-requirements.txt" installed="$tools/vendors/requirements.txt"
  cmp -s "$wanted" "$installed" && return
  if offer_wheels vendors "NCCL and NVSHMEM" -r "$wanted"; then cp "$wanted" "$installed"; fi
}

# The sources of the serving engines' kernels, which bench/gpu_peers compiles.
offer_gpu_peers() {
  local wanted="$scripts/gpu-peer-requirements.txt" installed="$tools/gpu-peers/requirements.txt"
  cmp -s "$wanted" "$installed" && return
  if offer_wheels gpu-peers "SGLang and FlashInfer" --only-binary=:all: --no-compile -r "$wanted"; then
    cp "$wanted" "$installed"
  fi
}

# The CUDA toolkit has it too.
offer_nvtx() {
  has nvcc || [[ -d $tools/nvtx/nvidia ]] || offer_wheels nvtx "NVTX's header" "nvidia-nvtx==13.*" || true
}

offer_open_mpi_5() {
  [[ -x $tools/openmpi5/bin/mpirun ]] && return
  if ! has micromamba; then
    say "Open MPI 5 will be skipped; it comes from conda-forge, so install micromamba"
    return
  fi
  say "installing Open MPI 5, UCX and UCC from conda-forge into $tools/openmpi5"
  micromamba create --yes --quiet --prefix "$tools/openmpi5" --override-channels \
    --channel conda-forge openmpi=5 ucx ucc >/dev/null || say "Open MPI 5 will be skipped"
}

# offer_python VERSION: for extensions that another machine will load.
offer_python() {
  find_python "$1" >/dev/null && return
  say "installing Python $1 from conda-forge into $tools/python$1"
  micromamba create --yes --quiet --prefix "$tools/python$1" --override-channels \
    --channel conda-forge "python=$1" >/dev/null ||
    say "what needs Python $1 will be skipped; it comes from conda-forge, through micromamba"
}

# offer_nvcc VERSION: the compiler and its headers, without conda's own g++.
offer_nvcc() {
  [[ -x $tools/nvcc$1/bin/nvcc ]] && return
  say "installing nvcc $1 from conda-forge into $tools/nvcc$1"
  micromamba create --yes --quiet --prefix "$tools/nvcc$1" --override-channels --no-deps \
    --channel conda-forge cuda-{nvcc-tools,nvvm-tools,nvvm-impl,crt-tools}="$1" \
    cuda-{nvcc-dev,crt-dev,cudart-dev,cccl}_linux-64="$1" >/dev/null ||
    say "what needs nvcc $1 will be skipped; it comes from conda-forge, through micromamba"
}

offer_matplotlib() {
  local check="import matplotlib; assert matplotlib.__version_info__ >= (3, 7)"
  PYTHONPATH=$tools/plotting python3 -c "$check" 2>/dev/null && return
  say "installing matplotlib into $tools/plotting"
  python3 -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --upgrade \
    --target "$tools/plotting" "matplotlib>=3.7" || say "the plots will be skipped"
}

# offer_sources NAME VERSION: the C++ of a source release. pip runs its setup.py, though only to learn
# the version. vLLM's needs torch and these tools for that, and must be told to look for no GPU.
offer_sources() {
  local folder="$tools/cpu-peers" pip=("$tools/venv/bin/pip" --quiet --disable-pip-version-check) scratch
  [[ -d $folder/$1-$2 ]] && return
  say "fetching the sources of $1 $2 into $folder"
  mkdir -p "$folder"
  scratch=$(mktemp -d -p "$folder")
  "${pip[@]}" install --no-deps --target "$scratch/tools" semantic-version setuptools-rust \
    "setuptools-scm==8.*" wheel &&
    PYTHONPATH=$scratch/tools VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$2 "${pip[@]}" download \
      --no-deps --no-binary "$1" --dest "$scratch" "$1==$2" "${@:3}" &&
    tar -xzf "$scratch/$1-$2.tar.gz" -C "$scratch" "$1-$2/csrc" &&
    mv "$scratch/$1-$2" "$folder" || say "$1 will be skipped"
  rm -rf "$scratch"
}

offer_cpu_peers() {
  [[ -f $tools/venv/requirements.txt ]] || return 0
  offer_sources vllm 0.36.0 --no-build-isolation
  offer_sources deepspeed 0.20.3
}

# The peers of `make bench` beyond Debian's MPIs, and what draws its plots. It runs without them.
offer_bench_tools() {
  offer_open_mpi_5
  offer_cpu_peers
  offer bench "pip (the plots, and NCCL)" || return 0
  offer_matplotlib
  [[ $(nvidia-smi --list-gpus 2>/dev/null) == GPU* ]] || return 0
  offer_vendor_libraries
  offer_gpu_peers
}

for group in "$@"; do
  case $group in
    pkg-config) offer pkg-config pkg-config || true ;;
    mpi) offer mpi MPI || true ;;
    python) if offer python "the Python package"; then install_python_packages; fi ;;
    python3.*) offer_python "${group#python}" ;;
    nvcc12.*) offer_nvcc "${group#nvcc}" ;;
    build) require build; offer_nvtx ;;
    vendors) offer_vendor_libraries ;;
    vllm | sglang) require python; install_engine "$group" ;;
    bench) offer_bench_tools ;;
    *) require "$group" ;;
  esac
done
