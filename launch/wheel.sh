#!/usr/bin/env bash
# Usage: launch/wheel.sh FOLDER [CMAKE OPTIONS]
# On Debian or Ubuntu: installs what is missing, and builds a wheel for python3 that needs no system package. The wheel
# needs a glibc and a libstdc++ as new as this host's. Where there is nvcc, it has the CUDA module.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/packages.sh
source "$root/launch/packages.sh"
if (($# == 0)) || [[ $1 == -* ]]; then
  echo "Usage: $0 FOLDER [CMAKE OPTIONS]" >&2
  exit 2
fi

build=$root/build-wheel
options=("${@:2}")
install_packages "${build_packages[@]}" python3-dev python3-venv
[[ -x $build/tools/bin/pip ]] || python3 -m venv "$build/tools"
"$build/tools/bin/pip" install --quiet --disable-pip-version-check auditwheel 'nanobind<4' patchelf scikit-build-core wheel
if has_nvcc && [[ ${options[*]} != *SHARDWISE_CUDA=OFF* ]]; then install_cudnn "$build"; fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PATH=$build/tools/bin:$PATH
pip wheel --disable-pip-version-check --no-build-isolation --no-deps --wheel-dir "$scratch" \
  "--config-settings=build-dir=$build" "${options[@]/#-D/--config-settings=cmake.define.}" "$root"
# MPI is chosen at import, and NVIDIA's libraries have wheels of their own. All other libraries go into this one.
auditwheel repair --exclude libmpi.so.40 --exclude 'libcu*' --exclude 'libnccl*' --wheel-dir "$scratch/whole" "$scratch"/*.whl

# Those libraries' licences go with them.
wheel unpack --dest "$scratch/unpacked" "$scratch"/whole/*.whl
licences=$(echo "$scratch"/unpacked/*/*.dist-info)/licenses
for library in "$scratch"/unpacked/*/shardwise.libs/*; do
  name=$(basename "$library" | sed -E 's/-[0-9a-f]{8}\.so/.so/')
  package=$(dpkg-query --search "*/$name" | sed -n '1s/:.*//p')
  install -D -m 644 "/usr/share/doc/$package/copyright" "$licences/$package/copyright"
done
mkdir -p -- "$1"
wheel pack --dest-dir "$1" "$scratch"/unpacked/*
