# shellcheck shell=bash
# Sourced by the scripts that install and build: the Debian and Ubuntu packages, and how to get the missing ones.

# shellcheck disable=SC2034  # used by the scripts that source this
build_packages=(
  g++ cmake ninja-build libopenmpi-dev openmpi-bin libdnnl-dev libhwy-dev libxxhash-dev libfmt-dev
  nlohmann-json3-dev libcli11-dev libpcre2-dev libutf8proc-dev libhwloc-dev zlib1g-dev libzstd-dev python3-jinja2
  libyaml-cpp-dev
)
# shellcheck disable=SC2034
emulator_packages=(clang-19 libboost-context-dev)
# shellcheck disable=SC2034
sanitizer_packages=(clang-19 libclang-rt-19-dev libomp-19-dev)

install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu, so nothing is installed. The equivalents of these must be there: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "error: these packages are missing, and there is no sudo. As root, run: apt-get install ${missing[*]}" >&2
      return 1
    fi
    as_root=(sudo)
  fi
  echo "Installing with apt-get: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${missing[@]}" \
    >/dev/null
}

has_nvcc() { command -v nvcc >/dev/null || [[ -x /usr/local/cuda/bin/nvcc ]]; }

# install_cudnn BUILD. Takes cuDNN's frontend from PyPI, and cuDNN too if the host has none, and puts them where CMake
# looks. Without PyPI, the build goes on and has no cuDNN.
install_cudnn() {
  local wheels=(nvidia-cudnn-frontend==1.35.1) nvcc
  [[ ! -e $1/cudnn/include/cudnn_frontend.h ]] || return 0
  nvcc=$(PATH=$PATH:/usr/local/cuda/bin command -v nvcc)
  if [[ ! -e ${nvcc%/bin/nvcc}/include/cudnn_backend.h ]] && ! compgen -G '/usr/include/*/cudnn_backend.h' >/dev/null; then
    wheels+=("nvidia-cudnn-cu$("$nvcc" --version | sed -nE 's/.*release ([0-9]+).*/\1/p')==9.19.*")
  fi
  install_packages python3-pip
  python3 -m pip install --quiet --no-deps --no-compile --root-user-action ignore --disable-pip-version-check \
    --target "$1/cudnn" "${wheels[@]}" || echo "cuDNN's headers could not be fetched."
}

# configure SOURCE BUILD [CMAKE OPTIONS]. A build folder that exists keeps its generator.
configure() {
  local generator=()
  if [[ ! -e $2/CMakeCache.txt ]] && command -v ninja >/dev/null; then generator=(-G Ninja); fi
  cmake -S "$1" -B "$2" "${generator[@]}" --log-level=WARNING "${@:3}"
}

# They save Clang a sixth of its time.
use_huge_pages() { export GLIBC_TUNABLES=glibc.malloc.hugetlb=1; }

# Open MPI refuses root, which is who a container's user is, unless both are set.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
