#!/usr/bin/env bash
# Builds the aarch64 wheel with gcc 11, and uses it under qemu-user with Debian's arm64 Python and the real aarch64
# wheels. `make test-arm` runs it. It needs the packages that .ci/run installs, and writes only under build/arm.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
arm=$PWD/build/arm
root=$arm/root
torch=2.8.0  # its aarch64 wheel has no CUDA
mkdir -p "$arm"/apt/{lists,archives}/partial "$root"

if [ ! -e "$root/usr/bin/python3.11" ]; then
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
        -o Dir::State="$arm/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$arm/apt")
    "${apt[@]}" update
    "${apt[@]}" -o APT::Update::Post-Invoke= install --download-only --no-install-recommends -y \
        python3.11 libpython3.11-dev libstdc++6
    for package in "$arm"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
fi

# The product starts sys.executable for its own processes, so that has to be the wrapper.
cat > "$root/usr/bin/python" <<WRAPPER
#!/bin/sh
exec qemu-aarch64 -L "$root" -0 "\$0" "$root/usr/bin/python3.11" "\$@"
WRAPPER
chmod +x "$root/usr/bin/python"

_PYTHON_HOST_PLATFORM=linux-aarch64 SETUPTOOLS_EXT_SUFFIX=.cpython-311-aarch64-linux-gnu.so \
    .venv/bin/pip wheel --quiet --no-deps --wheel-dir "$arm" -Cbuild-dir="$arm/module" . \
    -Ccmake.define.CMAKE_SYSTEM_NAME=Linux -Ccmake.define.CMAKE_SYSTEM_PROCESSOR=aarch64 \
    -Ccmake.define.CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++-11 -Ccmake.define.HM_WERROR=ON \
    -Ccmake.define.CMAKE_CXX_FLAGS="-isystem $root/usr/include/python3.11 -idirafter $root/usr/include"

# pip would choose dependencies by this machine's architecture.
.venv/bin/pip install --quiet uv
install=(.venv/bin/uv pip install --quiet --python .venv --python-platform aarch64-manylinux_2_31 --compile-bytecode)
packages=$root/usr/local/lib/python3.11/dist-packages
"${install[@]}" --target "$packages" --reinstall-package hetero-moe "$arm"/hetero_moe-*_aarch64.whl torch==$torch 'numpy<2'
"${install[@]}" --target "$arm/torch-npu" --no-deps torch-npu==$torch

CC=aarch64-linux-gnu-gcc-11 STANDIN_TORCH_NPU=$arm/torch-npu PYTHONPATH=$checkout \
    .venv/bin/python -m tests.on_arm "$root/usr/bin/python"
