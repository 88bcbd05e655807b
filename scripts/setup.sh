# Shared by the scripts here and .ci/run: installs what is missing, and builds.
# Python packages go into .venv, made with $PYTHON if that is set.

set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$ROOT"
export VIRTUAL_ENV=$ROOT/.venv
# pip is told to compile nothing, so without this every process would parse PyTorch's sources anew.
unset PYTHONDONTWRITEBYTECODE

BUILD_PACKAGES=(
  ca-certificates ccache clang-22 cmake libcli11-dev libdlpack-dev libeigen3-dev libmd-dev
  libmlir-22-dev libzstd-dev lld-22 llvm-22-dev mlir-22-tools ninja-build nlohmann-json3-dev
  python3-dev python3-venv zlib1g-dev
)
TEST_PACKAGES=(g++ libbenchmark-dev libgmock-dev libgtest-dev llvm-22-tools)
LINT_PACKAGES=(clang-format-22 clang-tidy-22 git libclang-22-dev)

say() { printf '\n== %s\n' "$*"; }
fail() { printf '%s\n' "$@" >&2; exit 1; }

is_debian_12() {
  [[ -r /etc/os-release ]] && (. /etc/os-release && [[ $ID == debian && ${VERSION_ID-} == 12 ]])
}

need_system_packages() {
  if ! is_debian_12; then
    say "This is not Debian 12, so no system package is installed. These, or their like, are needed:"
    echo "$*"
    return
  fi
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "As root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "Installing with apt-get: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Python 3.12 comes first, from pyenv too, as its wheel also serves every later release.
make_venv() {
  local python=${PYTHON-}
  [[ $python ]] ||
    python=$(PYENV_VERSION=3.12 python3.12 -c 'import ensurepip, sys; print(sys.executable)' \
      2>/dev/null) || python=python3
  say "Making .venv with $python"
  "$python" -m venv "$VIRTUAL_ENV"
}

# Takes the name of a file in requirements/.
need_python_packages() {
  local stamp=$VIRTUAL_ENV/$1.installed wanted
  [[ -x $VIRTUAL_ENV/bin/pip ]] || make_venv
  export PATH=$VIRTUAL_ENV/bin:$PATH
  wanted=$(cat requirements/*.txt tests/gpusim/requirements.txt | sha256sum)
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  say "Installing into .venv with pip: requirements/$1.txt"
  grep -v '^#' "requirements/$1.txt" | paste -sd ' '
  pip install --quiet --no-compile -r "requirements/$1.txt"
  echo "$wanted" >"$stamp"
}

# The optional ONNX Runtime library needs a header that neither Debian 12 nor pip has.
want_onnxruntime_headers() {
  [[ -z ${ONNXRUNTIME_ROOT-} ]] && command -v micromamba >/dev/null || return 0
  export ONNXRUNTIME_ROOT=$VIRTUAL_ENV/onnxruntime
  [[ -d $ONNXRUNTIME_ROOT/include ]] && return
  say "Installing into .venv with micromamba: onnxruntime-cpp"
  micromamba create --quiet --yes --no-deps --prefix "$ONNXRUNTIME_ROOT" --channel conda-forge \
    'onnxruntime-cpp[version=">=1.18",build=*cpu]'
}

# Takes CMake options. A new tree leaves the tests out, as they need more packages.
configure() {
  [[ -f build/CMakeCache.txt ]] || set -- -DATTNC_BUILD_TESTS=OFF "$@"
  say "Building in build/"
  cmake -S . -B build -G Ninja --log-level=NOTICE -DPython_EXECUTABLE="$VIRTUAL_ENV/bin/python" "$@"
}

build() { cmake --build build --parallel "$(nproc)" "$@"; }
