#!/usr/bin/env bash
# Usage: tests/packages.sh deb|clone|conda|pip
# Gets shardwise in one of the ways that docs/getting-started.md gives, and trains with it outside the checkout.
# `deb` packs build/, and needs root to install the package, which it removes again. `conda` needs micromamba.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/packages.sh
source "$root/launch/packages.sh"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

within=()
prefix=$scratch/prefix
case ${1-} in
  deb)
    install_packages dpkg-dev file
    cpack --config "$root/build/CPackConfig.cmake" -B .
    dpkg-deb --field shardwise_*.deb Depends
    apt-get install --yes ./shardwise_*.deb
    trap 'apt-get remove --yes shardwise; rm -rf "$scratch"' EXIT
    prefix=/usr
    ;;
  clone | conda)
    git clone --quiet "file://$root" source
    if [[ $1 == conda ]]; then
      micromamba create --quiet --yes --prefix "$scratch/env" --file source/environment.yml
      within=(micromamba run --prefix "$scratch/env")
    fi
    "${within[@]}" cmake -S source -B build -G Ninja -DSHARDWISE_CUDA=OFF "-DCMAKE_INSTALL_PREFIX=$prefix" --log-level=WARNING
    "${within[@]}" cmake --build build --parallel "$(nproc)" --target install >build.log || { tail -40 build.log && false; }
    rm -rf source build
    ;;
  pip)
    python3 -m venv "$prefix"
    "$prefix/bin/pip" install --quiet "git+file://$root" --config-settings=cmake.define.SHARDWISE_CUDA=OFF
    "$prefix/bin/shardwise" --version
    "$prefix/bin/shardwise" train quickstart --ranks 2 --set "data.train=$root/LICENSE" --set max_steps=20
    exit
    ;;
  *)
    echo "Usage: $0 deb|clone|conda|pip" >&2
    exit 2
    ;;
esac

"${within[@]}" "$prefix/bin/shardwise" --version
"${within[@]}" "$prefix/bin/shardwise" train --ranks 2 \
  "$prefix/share/shardwise/configs/quickstart.json" --set "data.train=$prefix/share/doc/shardwise/LICENSE" --set max_steps=20
"${within[@]}" "$prefix/share/shardwise/examples/own_model/run.sh" "$prefix"
