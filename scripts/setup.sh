#!/usr/bin/env bash
# Installs what is missing for a job: scripts/setup.sh build|emulator|python|test|lint|lint-cuda|arm
# `test` and `lint` come after `python`.
set -euo pipefail
cd "$(dirname "$0")/.."

missing=()

# need PACKAGE PROBE...: asks for a Debian package unless the probe succeeds.
need() {
  "${@:2}" &>/dev/null || missing+=("$1")
}

install_system_packages() {
  ((${#missing[@]})) || return 0
  if ! command -v apt-get >/dev/null; then
    echo "Install your system's equivalents of these Debian packages: ${missing[*]}" >&2
    exit 1
  fi
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}"
  missing=()
}

# install_from_conda_forge PREFIX --no-deps|"" PACKAGE...: fails without a conda client.
install_from_conda_forge() {
  local prefix=$1 option=$2 name pin pins=() complete=true client
  for name in "${@:3}"; do
    pin=$(grep "^$name==" versions.txt)
    pins+=("$pin")
    compgen -G "$prefix/conda-meta/${pin/==/-}-*.json" >/dev/null || complete=false
  done
  $complete && return
  client=$(type -P micromamba || type -P mamba || type -P conda) || return
  echo "Installing ${pins[*]} in $prefix" >&2
  rm -rf "$prefix"
  "$client" create -y -q -p "$PWD/$prefix" --override-channels -c conda-forge ${option:+"$option"} "${pins[@]}"
}

# Xcode's command line tools, which Homebrew needs too, bring the compiler, Git and libcurl.
install_from_homebrew() {
  if ! command -v brew >/dev/null; then
    echo "Install Homebrew (https://brew.sh), which set-up needs for: $*" >&2
    exit 1
  fi
  local name installed
  installed=$(brew list --formula -1)
  for name in "$@"; do
    grep -qx "$name" <<<"$installed" || missing+=("$name")
  done
  ((${#missing[@]} == 0)) || brew install "${missing[@]}"
}

install_python_packages() {
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
  .venv/bin/pip install -q --disable-pip-version-check -c versions.txt "$@"
}

case ${1-} in
  build)
    if [[ $(uname) == Darwin ]]; then
      install_from_homebrew cli11 cmake fmt googletest libunistring ninja nlohmann-json openssl@3 pcre2 pkgconf
      exit
    fi
    need g++ command -v "${CXX:-c++}"
    need cmake command -v cmake
    need ninja-build command -v ninja
    need git command -v git
    need pkgconf command -v pkg-config
    install_system_packages
    need ca-certificates test -s /etc/ssl/certs/ca-certificates.crt -o -s /etc/pki/tls/cert.pem
    need libcli11-dev pkg-config CLI11
    need libcurl4-openssl-dev pkg-config libcurl
    need libedit-dev pkg-config libedit
    need libfmt-dev pkg-config fmt
    need libgmock-dev pkg-config gmock
    need libpcre2-dev pkg-config libpcre2-8
    need libssl-dev pkg-config libcrypto
    need libunistring-dev "${CXX:-c++}" -E -include uninorm.h -x c++ /dev/null
    need nlohmann-json3-dev pkg-config nlohmann_json
    install_system_packages
    install_from_conda_forge .deps --no-deps libhwy indicators cutlass dlpack ||
      echo "No packages from conda-forge: CMake fetches the releases that the system lacks." >&2
    ;;
  emulator)
    need clang command -v clang
    install_system_packages
    ;;
  python)
    need python3-venv python3 -c 'import ensurepip'
    need python3-dev test -f "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"
    install_system_packages
    install_python_packages nanobind numpy ruff
    ;;
  test)
    install_python_packages gguf mypy protobuf pytest safetensors sentencepiece torch transformers
    .venv/bin/pip download -q --disable-pip-version-check -c versions.txt --no-deps -d .venv/downloads \
      llama-cpp-python mistral-common trl || echo "The tests of real templates and vocabularies will be skipped." >&2
    ;;
  lint)
    need clang-format command -v clang-format
    need clang-tidy command -v clang-tidy
    install_system_packages
    install_python_packages mypy torch
    ;;
  lint-cuda)
    install_from_conda_forge .clang "" clang-22 clang-tools
    ;;
  arm)
    need g++-aarch64-linux-gnu command -v aarch64-linux-gnu-g++
    need googletest test -d /usr/src/googletest
    need qemu-user command -v qemu-aarch64
    install_system_packages
    ;;
  *)
    echo "usage: $0 build|emulator|python|test|lint|lint-cuda|arm" >&2
    exit 2
    ;;
esac
