"""Programs other than the server, and releases that the library does not know."""

import shutil
import subprocess
import sys

import pytest

import logitsurgery
from logitsurgery.surgery.launch.library import library_path
from tests.llama_engine.kinds import STEPS, ask
from tests.llama_engine.release import SMALL, build_library
from tests.llama_engine.server import CHECKOUT, LAUNCHER, counts_in, serve

GENERATE = ("--threads", 1, "--ctx-size", 256, "--seed", 0, "--n-predict", STEPS, "--prompt", "abc def", "--offline")


def run(*command):
    options = {"capture_output": True, "text": True, "errors": "replace", "check": True, "stdin": subprocess.DEVNULL}
    return subprocess.run(list(map(str, command)), cwd=CHECKOUT, **options)


def both(*command):
    """The results of a command as it is, and through the launcher."""
    return run(*command), run(*LAUNCHER, *command)


def saved_by_both(folder, *command):
    """The file that a command's last flag saves, as it is and through the launcher, and the launcher's log.

    What such a program prints can't be compared: llama.cpp's log thread may lose the last lines at exit.
    """
    run(*command, folder / "stock.bin")
    log = run(*LAUNCHER, *command, folder / "launched.bin").stderr
    return (folder / "stock.bin").read_bytes(), (folder / "launched.bin").read_bytes(), log


def includes(llama):
    folders = [llama.folder / name for name in ("include", "source/include", "source/ggml/include")]
    return [f"-I{folder}" for folder in (*folders, CHECKOUT / "logitsurgery/runtime_patch/engines/llama_cpp")]


@pytest.fixture(autouse=True)
def screen(llama):
    logitsurgery.prepare_run(models=[llama.model()])


def test_completion(llama, tmp_path):
    command = (llama.program("llama-completion"), "-m", llama.model(), *GENERATE)
    stock, launched, log = saved_by_both(tmp_path, *command, "--prompt-cache-all", "--prompt-cache")
    tokens = int.from_bytes(stock[8:12], "little")  # A session file has a magic number, a version and then this count.
    assert stock == launched and tokens > STEPS and counts_in(log)[0]["screened"] >= STEPS - 2


def test_the_chat_client(llama):
    flags = ("--single-turn", "--no-show-timings", "--simple-io", "--chat-template", "chatml")
    stock, launched = both(llama.program("llama-cli"), "-m", llama.model(), *GENERATE, *flags)
    answers = [result.stdout.partition("> abc def")[2] for result in (stock, launched)]
    assert (
        answers[0] == answers[1] and len(answers[0]) > STEPS and counts_in(launched.stderr)[0]["screened"] >= STEPS - 2
    )


def test_the_one_program_of_newer_releases(llama):
    if llama.name == "b9222":
        pytest.skip("b9222 has no program named llama")
    with serve([*LAUNCHER, llama.program("llama"), "serve"], *SMALL, "-m", llama.model()) as server:
        found = ask(server, "default")
    with llama.stock(llama.model()) as stock:
        assert found == ask(stock, "default") and server.counts["screened"] == STEPS - 1


@pytest.mark.parametrize("name", ["llama-perplexity", "llama-server"])
def test_perplexity(llama, tmp_path, name):
    """Under the server's name it is hooked, and still gets exact logits."""
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over it " * 20)
    program = shutil.copy(llama.program("llama-perplexity"), tmp_path / name)
    libraries = f"LD_LIBRARY_PATH={llama.folder / 'lib'}:{llama.folder / 'bin'}"
    flags = ("-m", llama.model(), "-f", tmp_path / "text.txt", "-c", 16, "-b", 16, "--threads", 1)
    stock, launched, log = saved_by_both(tmp_path, "env", libraries, program, *flags, "--save-all-logits")
    assert stock == launched and len(stock) > 100_000
    assert ("runs as stock, because it is not a program" if "perplexity" in name else " 0 screened") in log


@pytest.mark.parametrize("mode", ["RTLD_LOCAL", "RTLD_GLOBAL"])
def test_a_python_program_that_finds_the_functions_with_ctypes(llama, mode):
    library = next(llama.folder.glob("*/libllama.so"))
    stock, launched = both(
        sys.executable, CHECKOUT / "tests/llama_engine/with_dlsym.py", library, mode, "-m", llama.model()
    )
    assert stock.stdout == launched.stdout and len(set(stock.stdout.split())) > 8
    assert counts_in(launched.stderr) == [{"first step": 1, "screened": 39, "caller": 10}]


def test_python_in_its_development_mode_exits_cleanly(llama):
    assert "development mode" in run(*LAUNCHER, sys.executable, "-X", "dev", "-c", "import ctypes").stderr


# A newer ggml, which may have a top-k that first divides the logits by their spread over all candidates.
NEWER = """
#include <math.h>
#include "llama.h"
const char *ggml_version(void) { return "7.0.0"; }
#ifdef CHANGED
static const char *name(const struct llama_sampler *sampler) { return "top-k"; }
static void apply(struct llama_sampler *sampler, llama_token_data_array *all) {
    float squares = 0;
    for (size_t at = 0; at < all->size; at++) squares += all->data[at].logit * all->data[at].logit;
    for (size_t at = 0; at < all->size; at++) all->data[at].logit /= sqrtf(squares / all->size);
    llama_sampler_apply(sampler->ctx, all);
}
#include <dlfcn.h>
struct llama_sampler *llama_sampler_init_top_k(int32_t k) {
    static struct llama_sampler_i functions = {.name = name, .apply = apply};
    struct llama_sampler *(*original)(int32_t) = dlsym(RTLD_NEXT, "llama_sampler_init_top_k");
    return llama_sampler_init(&functions, original(k));
}
#endif
"""


@pytest.mark.parametrize("is_changed", [False, True], ids=["the same sampler", "a changed sampler"])
def test_a_newer_release_is_on_probation(llama, tmp_path, is_changed):
    (tmp_path / "newer.c").write_text(NEWER)
    newer, names = tmp_path / "libllama-newer.so", ("default", "a repetition penalty")
    flags = [*includes(llama), "-D_GNU_SOURCE", "-shared", "-fPIC", *["-DCHANGED"] * is_changed]
    subprocess.run(["gcc", *flags, tmp_path / "newer.c", "-lm", "-o", newer], check=True)
    with serve([llama.program("llama-server")], *SMALL, "-m", llama.model(), LD_PRELOAD=str(newer)) as stock:
        expected = [ask(stock, name) for name in names]
    with llama.preloaded(f"{newer}:{library_path()}", llama.model()) as server:
        assert [ask(server, name) for name in names] == expected
    assert "7.0.0 is newer than those tested" in server.lines[0]
    if is_changed:
        assert server.counts["mismatch"] == 2 * STEPS - 1 and sum("no longer used" in one for one in server.lines) == 1
    else:
        assert (server.counts["probation"], server.counts["screened"]) == (32, 2 * STEPS - 33)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("contract.c", "OLDEST = 12, NEWEST = 1000", "OLDEST = 5000, NEWEST = 6000"), "its ggml is"),
        (("contract.h", "llama_contextib", "llama_contextibb"), "llama_contextibb is not in its shared libraries"),
        (("contract.h", "char padding[8];", "char padding[24];"), "its tensors have another layout"),
    ],
    ids=["an older release", "a function has moved", "a struct has grown"],
)
def test_a_release_that_differs_runs_as_stock(llama, tmp_path, change, cause):
    with llama.preloaded(build_library(tmp_path, "-O0", changes=[change]), llama.model()) as server:
        assert len(ask(server, "default")[0]) == STEPS
    assert len(server.lines) == 1 and cause in server.lines[0]


def test_another_library_that_replaces_a_function(llama, tmp_path):
    (tmp_path / "other.c").write_text("void *llama_get_logits(void *context) { return 0; }")
    subprocess.run(["gcc", "-shared", "-fPIC", tmp_path / "other.c", "-o", tmp_path / "other.so"], check=True)
    with llama.launched(llama.model(), LD_PRELOAD=str(tmp_path / "other.so")) as server:
        ask(server, "default")
    assert len(server.lines) == 1 and "another library replaces it" in server.lines[0]


def test_the_structs_are_those_of_the_releases_headers(llama, tmp_path):
    structs = {
        ("Tensor", "struct ggml_tensor"): "type buffer ne nb op op_params flags src view_src data name extra",
        ("TypeTraits", "struct ggml_type_traits"): "type_name blck_size type_size to_float",
        ("CpuTraits", "struct ggml_type_traits_cpu"): "from_float vec_dot_type",
        ("SamplerStart", "struct llama_sampler"): "iface",
        ("Candidate", "llama_token_data"): "id logit p",
        ("Candidates", "llama_token_data_array"): "data size selected sorted",
        ("ArenaSettings", "struct ggml_init_params"): "mem_size mem_buffer no_alloc",
    }
    equal = [
        f"sizeof({ours}) == sizeof({theirs})" for ours, theirs in structs if not ours.endswith(("Traits", "Start"))
    ]
    equal += [f"sizeof(Opaque) >= sizeof(struct {name})" for name in ("llama_batch", "llama_model_params")]
    equal += ["offsetof(struct llama_sampler_i, name) == 0"]
    for (ours, theirs), fields in structs.items():
        equal += [f"offsetof({ours}, {field}) == offsetof({theirs}, {field})" for field in fields.split()]
    types = ("F32", "F16", "Q8_0", "Q8_1", "Q8_K")
    equal += [f"(int)TYPE_{name} == GGML_TYPE_{name}" for name in types]
    equal += [f"(int)FLAG_{name} == GGML_TENSOR_FLAG_{name}" for name in ("OUTPUT", "COMPUTE")]
    equal += ["MOST_SOURCES == GGML_MAX_SRC", "ALL_THREADS == GGML_N_TASKS_MAX"]
    source = '#include "llama.h"\n#include "contract.h"\n' + "".join(f'_Static_assert({one}, "");\n' for one in equal)
    (tmp_path / "check.c").write_text(source)
    subprocess.run(["gcc", "-fsyntax-only", *includes(llama), tmp_path / "check.c"], check=True)
