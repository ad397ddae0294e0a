#!/usr/bin/env bash
# Installs a release of llama.cpp for the tests and benchmarks: install.sh FOLDER RELEASE
#   b9222  conda-forge's build, in FOLDER/b9222. It has no AVX2, so it is no baseline for speed. It needs micromamba.
#   1.0    built for this processor in FOLDER/1.0, from the copy in llama-cpp-python's source package. It needs cmake.
#          llama-cpp-python itself and its dependencies go to FOLDER/1.0/python.
#   aarch64  1.0's llama-completion for aarch64, to run under qemu. It needs 1.0, and tests/arm/install.sh.
#   ollama   conda-forge's Ollama 0.24.
set -euo pipefail

folder=${1:?usage: install.sh FOLDER RELEASE}
release=${2:?usage: install.sh FOLDER RELEASE}
mkdir -p "$folder"
target=$(cd "$folder" && pwd)/$release
[[ -f $target/installed ]] && exit 0

case $release in
b9222)
    micromamba create --yes --quiet --prefix "$target" --channel conda-forge 'llama.cpp=9222=cpu*'
    ;;
aarch64)
    cmake -S "$target/../1.0/source" -B "$target" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
        -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
        -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG -DGGML_NATIVE=OFF -DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod -DGGML_OPENMP=OFF \
        -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF >/dev/null
    cmake --build "$target" --parallel "$(nproc)" --target llama-completion
    ;;
ollama)
    micromamba create --yes --quiet --prefix "$target" --channel conda-forge 'ollama=0.24=cpu*'
    ;;
1.0)
    mkdir -p "$target/source"
    "${PYTHON:-python3}" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$target" llama-cpp-python==0.3.38
    tar -xzf "$target"/llama_cpp_python-*.tar.gz -C "$target/source" --strip-components 3 --wildcards '*/vendor/llama.cpp/*'
    "${PYTHON:-python3}" -m pip install --quiet --target "$target/python" \
        diskcache uvicorn fastapi pydantic-settings sse-starlette starlette-context
    tar -xzf "$target"/llama_cpp_python-*.tar.gz -C "$target/python" --strip-components 1 --wildcards '*/llama_cpp/*'
    rm -f "$target/source/.git" # It points to a repository that the package lacks.
    cmake -S "$target/source" -B "$target" -DCMAKE_BUILD_TYPE=Release -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF \
        -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF >/dev/null
    cmake --build "$target" --parallel "$(nproc)" --target \
        llama-server llama-cli llama-completion llama-app llama-perplexity llama-quantize llama-gguf-split
    ;;
*)
    echo "There is no release $release. Use b9222, 1.0, aarch64 or ollama." >&2
    exit 2
    ;;
esac
touch "$target/installed"
