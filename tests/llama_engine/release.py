"""One installed release of llama.cpp, and the ways in which the tests start it."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import logitsurgery
from tests import tiny_gguf
from tests.llama_engine.server import CHECKOUT, LAUNCHER, serve

# One thread, because ggml's threads spin while they wait, which takes minutes on a busy machine.
SMALL = ("--threads", 1, "--ctx-size", 512, "--parallel", 1, "--cache-ram", 0, "--fit", "off")
PROMPT = [1, 300, 4000, 777, 5000, 300, 4000, 900, 6000, 7000, 8000, 1234]


class Release:
    def __init__(self, name, models):
        self.name, self.folder, self.models = name, CHECKOUT / ".venv-llama" / name, models
        assert (self.folder / "installed").exists(), f"Run tests/llama_engine/install.sh .venv-llama {name} first."
        self.model = cache(self._model)

    def program(self, name):
        return self.folder / "bin" / name

    def _model(self, architecture="llama", head_type="Q6_K", tied=False, seed=0):
        """The gguf package can write few types, so llama.cpp's own tool makes the others."""
        path = self.models / f"{architecture}-{head_type}-{tied}-{seed}.gguf"
        if head_type in ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"):
            return tiny_gguf.write(path, architecture, tied, seed, head_type=head_type)
        types = ["--output-tensor-type", head_type, "--token-embedding-type", head_type]
        source = self.model(architecture, "F16", tied, seed)
        subprocess.run(
            [self.program("llama-quantize"), *types, source, path, "Q8_0", "1"], check=True, capture_output=True
        )
        return path

    def stock(self, model, *flags):
        return serve([self.program("llama-server")], *SMALL, "-m", model, *flags)

    def launched(self, model, *flags, **variables):
        logitsurgery.prepare_run(
            ["llama-server", "-m", str(model), *map(str, flags)]
        )  # Here torch is already imported.
        return serve([*LAUNCHER, self.program("llama-server")], *SMALL, "-m", model, *flags, **variables)

    def preloaded(self, preload, model, *flags, **variables):
        """With another build of the library."""
        variables |= logitsurgery.prepare_run(["llama-server", "-m", str(model), *map(str, flags)]).variables
        variables["LD_PRELOAD"] = str(preload)
        return serve([self.program("llama-server")], *SMALL, "-m", model, *flags, **variables)


def build_library(folder, *flags, changes=(), compiler="gcc"):
    """Compile the library from a copy of its source. Each change is a file's name, a text in it, and a new text."""
    runtime = Path(logitsurgery.__file__).parent / "runtime_patch"
    for part in ("engines/llama_cpp", "kernels"):
        shutil.copytree(runtime / part, folder / part)
    for name, old, new in changes:
        file = folder / "engines/llama_cpp" / name
        assert file.read_text().count(old) == 1, old
        file.write_text(file.read_text().replace(old, new))
    sources = [*(folder / "engines/llama_cpp").glob("*.c"), folder / "kernels/cpu.c"]
    options = ["-O1", "-fwrapv", "-fexceptions", "-fvisibility=hidden", "-Wall", "-Werror", "-shared", "-fPIC", *flags]
    subprocess.run([compiler, *options, *sources, "-lm", "-o", folder / "preload.so"], check=True)
    return folder / "preload.so"
