"""Options that several commands share. Each parameter has the name of the library's argument."""

from typing import Annotated

from typer import Argument, Option

from logitsurgery.cli.recipes import use_recipe

Model = Annotated[str, Argument(metavar="MODEL", help="A folder or a Hub id.")]
ModelOrGguf = Annotated[str, Argument(metavar="MODEL", help="A folder, a Hub id or a GGUF file.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Config = Annotated[
    str | None, Option(metavar="FILE", callback=use_recipe, is_eager=True, help="A YAML recipe. Flags override it.")
]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")]
Device = Annotated[str | None, Option(help="Where to run the model.", show_default="the GPU if there is one")]
Dtype = Annotated[
    str | None,
    Option(help="auto, float32, bfloat16 or float16.", show_default="float32 on the CPU, the model's own on a GPU"),
]
ExactTop = Annotated[int | None, Option(metavar="k", help="Best tokens that rescue keeps exact.", show_default="20")]

Corpus = Annotated[
    list[str] | None,
    Option(metavar="SRC", help="A file, folder, glob, hf:owner/name[:config[:split]], or - for stdin. Repeats."),
]
Fields = Annotated[list[str] | None, Option("--field", help="Read this field of each record (a.b nests). Repeats.")]
AllRoles = Annotated[bool, Option("--all-roles", help="Count prompts too, not only what the assistant writes.")]
SkipBad = Annotated[bool, Option("--skip-bad-records", help="Skip and count bad records, in place of stopping.")]
Encoding = Annotated[str | None, Option(help="Of files that are neither UTF-8 nor UTF-16, such as cp1252.")]

MaxScored = Annotated[int | None, Option(help="Score at most this many positions.", show_default="32768")]
MinAgreement = Annotated[float, Option(help="Gate: the share of top tokens that are the same.")]
MaxLostMass = Annotated[float, Option(help="Gate: the mean probability of dropped tokens.")]
MaxKl = Annotated[float, Option(help="Gate: the mean KL over kept tokens.")]
Report = Annotated[str | None, Option(metavar="FILE", help="Write an HTML page.")]
MaxCopyMisses = Annotated[
    float | None,
    Option(help="Gate: the share of values copied from a prompt that come out otherwise.", show_default="none"),
]
MaxAddedBits = Annotated[float, Option(help="Gate for trimming: the rise in bits per byte.")]
MaxTokenGrowth = Annotated[float, Option(help="Gate for trimming: the growth in tokens.")]
MaxShattered = Annotated[float, Option(help="Gate for trimming: the share of text in documents that grow by 25%.")]
Prompts = Annotated[int, Option(help="Prompts to decode greedily.")]
NewTokens = Annotated[int, Option(help="Tokens to decode for each prompt.")]
ServedModel = Annotated[str | None, Option(help="The model's name on the server.", show_default="its first")]
Tokenizer = Annotated[str | None, Option(metavar="MODEL", help="Where to find the server's tokenizer.")]
