"""`make demo`: compare, rescue and the keepset job on SmolLM2-135M-Instruct, with Python's library as the corpus."""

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
    keepset, pruned, rescued = (f"{FOLDER}/{name}" for name in ("keepset.json", "model-pruned", "model-rescued"))
    seen, unseen = (
        [word for kind in ("code", "docs") for word in ("--corpus", f"{FOLDER}/{side}/{kind}")]
        for side in ("seen", "unseen")
    )
    print("1. Which head suits this model and this text?")
    run("inspect", MODEL)
    run("compare", MODEL, *seen, "--max-tokens", "3000", "--report", f"{FOLDER}/compare.html")

    print("\n2. Rescue keeps the model's own answers, and needs no corpus.")
    run("prune", MODEL, "--rescue", "--keep-all", "-o", rescued)
    is_exact = run("verify", rescued, *unseen, "--max-tokens", "1500")

    print("\n3. Pruning keeps only the tokens that a corpus needs.")
    run("build-keepset", MODEL, *seen, "--coverage", "0.998", "-o", keepset)
    run("prune", MODEL, "--keepset", keepset, "-o", pruned)
    passed = run("verify", pruned, *unseen, "--max-tokens", "6000", "--report", f"{FOLDER}/report.html")

    if not is_exact:
        raise SystemExit("\nThe rescued model failed, which should not happen. Please report it.")
    print("\nVerdict: the rescued model has the original's top tokens at every position.")
    if passed:
        print("The pruned model passes every gate on Python source and docs that it has not seen. That says nothing")
        print("of other text, or of names that it must copy from a prompt: verify on your own before you rely on it.")
    else:
        print("The pruned model changes too many answers to ship. The advice above says what would pass.")
    print(f"The reports are {FOLDER}/compare.html and {FOLDER}/report.html.")
    print(f"To serve the rescued model, with logitsurgery installed beside vLLM:\n\n    vllm serve {rescued}")


if __name__ == "__main__":
    main()
