#!/usr/bin/env bash
# Usage: launch/quickstart.sh [TEXT_FILE]
# Installs what is missing, builds shardwise, and trains a small GPT at stage 3 on two ranks for about a minute.
# It ends with a sample of what the model writes.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/packages.sh
source "$root/launch/packages.sh"

if (($# > 1)) || [[ ${1-} == -h || ${1-} == --help ]]; then
  echo "Usage: $0 [TEXT_FILE]    Without a file, it trains on Debian's fortunes."
  exit $(($# > 1 ? 2 : 0))
fi
settings=()
if (($# == 0)); then
  install_packages "${build_packages[@]}" fortunes
elif [[ -f $1 && -r $1 ]]; then
  install_packages "${build_packages[@]}"
  # An absolute path is never valid JSON, so --set takes it as text.
  settings=(--set "data.train=$(realpath --no-symlinks -- "$1")")
else
  echo "error: $1 is not a file that can be read." >&2
  exit 2
fi

configure "$root" "$root/build"
cmake --build "$root/build" --parallel "$(nproc)" --target shardwise

output=runs/quickstart
for ((number = 2; ; number++)); do
  [[ -e $output ]] || break
  output=runs/quickstart-$number
done
"$root/build/shardwise" train "$root/configs/quickstart.json" --ranks 2 --set "output_dir=$output" "${settings[@]}"

echo
echo "A sample, from: shardwise generate --model $output/final --prompt The --temperature 0.7"
"$root/build/shardwise" generate --model "$output/final" --prompt The --temperature 0.7
