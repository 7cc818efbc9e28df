# The compiler and every library, for a cluster without root. docs/getting-started.md has the commands.
name: shardwise
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cxx-compiler
  - c-compiler
  - cmake>=3.22
  - ninja
  - openmpi>=5
  - onednn>=3=omp*
  - libhwloc
  - libhwy
  - xxhash
  - fmt
  - nlohmann_json
  - cli11
  - yaml-cpp
  - pcre2
  - libutf8proc
  - libiconv
  - zlib
  - zstd
  - jinja2
  - catch2>=3
