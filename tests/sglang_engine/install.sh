#!/usr/bin/env bash
# Builds the environment of the SGLang tests: install.sh VENV
# It holds SGLang's own wheel on a CPU build of torch, and none of the wheel's CUDA requirements.
set -euo pipefail

TORCH=torch==2.13.0
# Installed without their requirements, which name another torch or CUDA libraries.
BARE=(sglang==1.0.1 torchvision==0.28.0 xgrammar==0.2.9)
NEEDED=(
    apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 'meteorjson>=3.13,<4' openai==2.8.0 openai-harmony==0.0.4
    'pillow<13' tokenizers==0.23.2 transformers==5.19.0 triton==3.9.0
    aiohttp blake3 dill einops fastapi gguf IPython jsonschema msgspec partial_json_parser
    prometheus-client psutil pybase64 pytest python-multipart pyzmq requests scipy sentencepiece setproctitle soundfile
    tiktoken uvicorn uvloop xxhash zstandard
)

venv=${1:?usage: install.sh VENV}
here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../.." && pwd)
stamp=$({ echo "$root"; cat "$0" "$here/sgl_kernel_stand_in.py" "$root/pyproject.toml" "$root"/logitsurgery/runtime_patch/kernels/*.[ch]; } | cksum)
[[ -f $venv/installed && $(<"$venv/installed") == "$stamp" ]] && exit 0

[[ -x $venv/bin/python ]] || "${PYTHON:-python3}" -m venv "$venv"
install() { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --no-compile "$@"; }

install "$TORCH"
install "$TORCH" "${NEEDED[@]}" --editable "$root"
install --no-deps "${BARE[@]}"

# The test of `pip install --no-deps` builds an environment from these.
printf '%s\n' "$TORCH" "${NEEDED[@]}" >"$venv/requirements.txt"

packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cp "$here/sgl_kernel_stand_in.py" "$packages/sgl_kernel.py"
# torchvision's native operators don't load beside a CPU torch, and this file fails the import by describing them.
: >"$packages/torchvision/_meta_registrations.py"

# Shows that the engine imports, and compiles only the modules that it uses.
env -u PYTHONDONTWRITEBYTECODE SGLANG_USE_CPU_ENGINE=1 "$venv/bin/python" -W ignore - <<'PYTHON'
import sglang.srt.entrypoints.http_server
import sglang.srt.models.llama
PYTHON
echo "$stamp" >"$venv/installed"
