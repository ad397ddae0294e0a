"""`make demo`: rescue and trimming on SmolLM2-135M-Instruct, with Python's library as the corpus."""

import os
import shlex
import shutil
import sysconfig
import zlib
from pathlib import Path
from pydoc_data.topics import topics

from logitsurgery.cli import app

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path("demo-output")


def write_corpus() -> None:
    """One module or topic in eight goes to `unseen`, cut to its start so that the check covers many files."""
    library = Path(sysconfig.get_path("stdlib"))
    files = {f"code/{path.name}": path.read_text(encoding="utf-8") for path in library.glob("[a-z]*.py")}
    files.update({f"docs/{name}.txt": text for name, text in topics.items()})
    unseen = {name for name in files if zlib.crc32(name.encode()) % 8 == 0}
    starts = [files[name][:2000] for name in unseen]
    for name, text in files.items():
        if name not in unseen and any(start[:200] in text for start in starts if name.startswith("docs")):
            continue  # pydoc's topics quote one another
        path = FOLDER / ("unseen" if name in unseen else "seen") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text[:2000] if name in unseen else text, encoding="utf-8")


def run(*arguments: str) -> bool:
    """Whether the command passed. Bad input ends the demo; a failed gate is a verdict."""
    print(f"\n$ logitsurgery {shlex.join(arguments)}", flush=True)
    code = app(list(arguments), standalone_mode=False) or 0
    if code > 1:
        raise SystemExit(code)
    return code == 0


def main() -> None:
    os.environ.update(TRANSFORMERS_VERBOSITY="error", TQDM_DISABLE="1")
    shutil.rmtree(FOLDER, ignore_errors=True)
    write_corpus()
    keepset, trimmed = f"{FOLDER}/keepset.json", f"{FOLDER}/model-trimmed"
    seen, unseen = (
        [word for kind in ("code", "docs") for word in ("--corpus", f"{FOLDER}/{side}/{kind}")]
        for side in ("seen", "unseen")
    )
    print("1. Rescue keeps the model's own answers, and needs no corpus.")
    run("inspect", MODEL)
    is_exact = run("verify", MODEL, "--rescue", *unseen, "--max-tokens", "800", "--prompts", "1")
    run("bench", MODEL, "--batch", "1", "--seconds", "2", "--new-tokens", "16")

    print("\n2. Trimming makes a smaller model, which any engine runs with no plugin.")
    run("build-keepset", MODEL, *seen, "--size", "43008", "--trim", "-o", keepset)
    run("prune", MODEL, "--trim", "--keepset", keepset, "-o", trimmed)
    passed = run("verify", trimmed, *unseen, "--max-tokens", "3000", "--report", f"{FOLDER}/report.html")

    if not is_exact:
        raise SystemExit("\nThe rescued model failed, which should not happen. Please report it.")
    print("\nVerdict: the rescued model draws the original's tokens at every position. To serve it:")
    print(f"\n    logitsurgery run -- vllm serve {MODEL}\n")
    if passed:
        print(f"{trimmed} is within every gate on Python source and docs that it has not seen.")
        print("That says nothing of other text: verify it on your own before you rely on it.")
    else:
        print(f"{trimmed} changes too much to ship. The advice above says what to do.")
    print(f"Its report is {FOLDER}/report.html.")


if __name__ == "__main__":
    main()
