#!/usr/bin/env bash
# Packs shardwise, its libraries and a one-host mpirun into an archive that runs wherever it is unpacked.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/packages.sh
source "$root/launch/packages.sh"

usage() {
  cat <<END
Usage: $0 [--tests] [--emulated] [--build DIR] FILE.tar.gz

  --tests      add tests/gpu/check.sh and the programs that it runs
  --emulated   pack the GPU emulator in place of the CUDA module, to rehearse that check
  --build DIR  pack this finished build, instead of installing what is missing and building in build/
END
  exit "$1"
}
fail() {
  echo "error: $*" >&2
  exit 2
}

with_tests=false emulated=false build='' archive=''
while (($# > 0)); do
  case $1 in
    --tests) with_tests=true ;;
    --emulated) emulated=true ;;
    --build)
      (($# > 1)) || usage 2 >&2
      build=$2
      shift
      ;;
    -h | --help) usage 0 ;;
    -*) usage 2 >&2 ;;
    *)
      [[ -z $archive ]] || usage 2 >&2
      archive=$1
      ;;
  esac
  shift
done
[[ $archive == *.tar.gz ]] || usage 2 >&2
[[ -d $(dirname -- "$archive") ]] || fail "the folder of $archive does not exist."

# The build's programs, by their place in the bundle.
declare -A programs=([bin/shardwise]=shardwise)
if $emulated; then programs[bin/shardwise]=shardwise-emulated; fi
if $with_tests; then
  programs+=([libexec/e2e_tests]=tests/e2e_tests [libexec/kernels_tests]=tests/kernels_tests
    [libexec/gpu_profile]=tests/gpu_profile [libexec/with_loopback]=tests/with_loopback)
  if $emulated; then
    programs+=([libexec/kernels_tests]=tests/emulated_kernels_tests [libexec/gpu_profile]=tests/emulated_gpu_profile)
  fi
fi

if [[ -z $build ]]; then
  build=$root/build
  options=()
  install_packages "${build_packages[@]}" patchelf
  if $with_tests; then install_packages catch2 && options+=(-DSHARDWISE_TESTS=ON -DSHARDWISE_CUDA=ON); fi
  if $emulated; then install_packages "${emulator_packages[@]}"; fi
  if has_nvcc; then install_cudnn "$build"; fi
  configure "$root" "$build" "${options[@]}"
  cmake --build "$build" --parallel "$(nproc)" --target "${programs[@]##*/}"
fi
for program in "${programs[@]}"; do [[ -x $build/$program ]] || fail "$build/$program has not been built."; done
command -v patchelf >/dev/null || fail "a bundle needs patchelf."
mpi_version=$(mpirun --version | sed -n 1p)
[[ $mpi_version == *' 4.'* ]] ||
  fail "a bundle needs Open MPI 4, as in Debian 12 and Ubuntu 24.04, but this host has $mpi_version."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
bundle=$scratch/shardwise
mkdir -p "$bundle"/{bin,etc,libexec,lib/{shardwise,openmpi,pmix},share/{shardwise,doc/shardwise}}

# add_binary SOURCE PLACE copies a program or a library, and then every library that it needs and a host may lack.
add_binary() {
  local name path
  install -m 755 "$1" "$bundle/$2"
  if [[ $1 == "$build"/* ]]; then strip "$bundle/$2"; fi
  # Unlike a RUNPATH, an RPATH wins over a cluster's LD_LIBRARY_PATH, which may name another MPI.
  patchelf --force-rpath --set-rpath "\$ORIGIN/$(realpath --relative-to="$(dirname "$bundle/$2")" "$bundle/lib")" "$bundle/$2"
  while read -r name _ path _; do
    case $name in
      libc.so* | libm.so* | libdl.so* | librt.so* | libpthread.so* | libresolv.so* | libstdc++.so* | libgcc_s.so*) continue ;;
      libcu* | libnccl*) continue ;;
    esac
    [[ -e $path ]] || fail "$1 needs $name, which this host lacks."
    [[ ! -e $bundle/lib/$name ]] || continue
    add_binary "$path" "lib/$name"
  done < <(ldd "$1" | grep ' => ')
}

# Of the packages that the libraries came from, where dpkg knows them.
add_copyrights() {
  local libraries=("$bundle"/lib/*.so*) package
  while IFS=: read -r package _; do
    [[ -e /usr/share/doc/$package/copyright ]] || continue
    install -D -m 644 "/usr/share/doc/$package/copyright" "$bundle/share/doc/$package/copyright"
  done < <(dpkg-query --search "${libraries[@]/#"$bundle/lib"/*}" 2>/dev/null)
}

add_shardwise() {
  local place
  for place in "${!programs[@]}"; do add_binary "$build/${programs[$place]}" "$place"; done
  if [[ -e $build/libshardwise_cuda.so ]]; then
    $emulated || add_binary "$build/libshardwise_cuda.so" lib/shardwise/libshardwise_cuda.so
  else
    echo "warning: this build has no CUDA module, so the bundle trains on CPUs only." >&2
  fi
  cp -r "$root/configs" "$bundle/share/shardwise"
  cp -r "$root"/{README.md,CHANGELOG.md,LICENSE,docs} "$bundle/share/doc/shardwise"
  if $with_tests; then
    mkdir "$bundle/tests"
    cp -r "$root"/tests/{gpu,fixtures} "$bundle/tests"
    cp "$root"/tests/python/bridge/{model_types,tiny_models}.py "$bundle/tests/gpu"
  fi
}

mpi_folder() { ompi_info --parsable --path "$1" | cut -d: -f3-; }

# Only the plug-ins for one host: shared memory between the ranks, and no remote shell, UCX, libfabric, PSM or verbs.
add_mpirun() {
  local plugins pmix plugin
  plugins=$(mpi_folder pkglibdir)
  add_binary "$(command -v mpirun)" libexec/mpirun
  for plugin in "$plugins"/mca_{allocator,bml,errmgr,filem,grpcomm,iof,odls,oob,regx,rmaps,rml,routed,rtc,shmem,state}_*.so \
    "$plugins"/mca_{btl_{self,vader},coll_{basic,libnbc,self,tuned},ess_{hnp,pmi},plm_isolated,pml_ob1}.so \
    "$plugins"/mca_{pmix_*[0-9]x,reachable_weighted,schizo_{ompi,orte}}.so; do
    add_binary "$plugin" "lib/openmpi/${plugin##*/}"
  done
  cp -rL "$(mpi_folder pkgdatadir)" "$bundle/share/openmpi"

  pmix=$(ldd "$plugins"/mca_pmix_*[0-9]x.so | awk '/libpmix/ { print $3 }')
  if [[ -n $pmix ]]; then
    pmix=$(dirname "$(realpath "$pmix")")
    for plugin in "$pmix"/pmix/*.so; do add_binary "$plugin" "lib/pmix/${plugin##*/}"; done
    cp -rL "$pmix/../share/pmix" "$bundle/share/pmix"
  fi

  cat >"$bundle/bin/mpirun" <<'END'
#!/bin/sh
# Open MPI's mpirun for one host, told where this bundle has been unpacked.
self=$(readlink -f "$0")
bundle=${self%/bin/mpirun}
export OPAL_PREFIX="$bundle" OPAL_LIBDIR="$bundle/lib" OPAL_PKGLIBDIR="$bundle/lib/openmpi"
export OPAL_PKGDATADIR="$bundle/share/openmpi" OPAL_SYSCONFDIR="$bundle/etc"
export PMIX_PKGLIBDIR="$bundle/lib/pmix" PMIX_PKGDATADIR="$bundle/share/pmix"
export HWLOC_PLUGINS_PATH="$bundle/lib/hwloc"
exec "$bundle/libexec/mpirun" "$@"
END
  chmod +x "$bundle/bin/mpirun"
}

add_shardwise
add_mpirun
add_copyrights
tar --create --gzip --file "$scratch/bundle.tar.gz" --directory "$scratch" --owner=0 --group=0 --exclude=__pycache__ shardwise
mv -- "$scratch/bundle.tar.gz" "$archive"
echo "Wrote $archive ($((($(stat --format=%s -- "$archive") >> 20) + 1)) MiB). Unpack it anywhere, and put its shardwise/bin on the PATH."
