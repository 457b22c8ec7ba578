"""The command line's grammar. Standard library only: it is parsed before anything is installed."""

import argparse
from pathlib import Path
from typing import Any


class _Parser(argparse.ArgumentParser):
    """It takes no abbreviations, which a later version's new flag could break."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)


def _shared_flags() -> _Parser:
    # Suppressed defaults let a flag stand before or after the command.
    flags = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    flags.add_argument("--home", metavar="DIR", help="holds the queue, caches and outputs (or set SHOEHORN_HOME)")
    memory = flags.add_argument_group("memory")
    memory.add_argument("--preset", type=str.lower, help="6gb, 8gb, 12gb, 16gb, 24gb, arc, or one that you saved")
    memory.add_argument("--offload", type=str.lower, metavar="MODE", help="auto, none, phase, stream or disk")
    memory.add_argument("--quantization", type=str.lower, metavar="Q", help="auto, none, fp8, int8 or nf4")
    memory.add_argument("--budget", dest="budget_gib", type=float, metavar="GIB", help="the most VRAM to reserve")
    memory.add_argument("--ram-budget", dest="ram_budget_gib", type=float, metavar="GIB", help="the most RAM to use")
    memory.add_argument("--device", type=str.lower, help="a GPU and its number, or cpu")
    memory.add_argument("--dtype", type=str.lower, help="bfloat16, float16 or float32")
    return flags


def _song_flags() -> _Parser:
    flags = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    song = flags.add_argument_group("songs (these beat the request's fields)")
    song.add_argument("--config", type=Path, metavar="FILE", help="a YuE2 settings file")
    song.add_argument("--cot", help="full, melody or off")
    song.add_argument("--cfg-scale", type=float, metavar="G", help="guidance, from 0 to 20")
    song.add_argument("--kv-cache", metavar="TYPE", help="full or int8")
    song.add_argument("--offload-ar", dest="offload", action="store_const", const="phase", help="--offload phase")
    return flags


def _port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError("use a number from 1 to 65535")
    return int(text)


def parse_arguments(argv: list[str], program: str = "python app.py") -> argparse.Namespace:
    """With no command, `command` is None and the page is served."""
    if argv[:1] == ["test"]:
        return argparse.Namespace(command="test", pytest=argv[1:])
    parser = _Parser(
        prog=program,
        description="Runs large generative models on small cards. With no command, it opens the page.",
        parents=[_shared_flags()],
    )
    parser.add_argument("--port", type=_port, metavar="N", help="default: the first free one from 7860")
    parser.add_argument("--no-browser", action="store_true", help="do not open the page")
    parser.add_argument("--listen", action="store_true", help="serve the page to your network, with a login")
    parser.add_argument("--share", action="store_true", help="make a public link through Gradio's relay, with a login")
    parser.add_argument("--auth", metavar="USER:PASSWORD", help="the login; by default a password is made")
    parser.add_argument("--demo", action="store_true", help="try every tab offline, with tiny random weights")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    run = commands.add_parser("run", parents=[_shared_flags(), _song_flags()], help="run one request")
    run.add_argument("request", type=Path, metavar="REQUEST.json")
    run.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the media and result.json")
    run.add_argument("--save-latents", action="store_true", help="also write latents.safetensors")

    plan = commands.add_parser(
        "plan", parents=[_shared_flags(), _song_flags()], help="say whether a request fits, and its time"
    )
    plan.add_argument("request", type=Path, metavar="REQUEST.json")
    plan.add_argument("--json", action="store_true", help="print the plan as JSON")

    batch = commands.add_parser("batch", parents=[_shared_flags()], help="run many requests, on every GPU")
    batch.add_argument("source", type=Path, metavar="REQUESTS.jsonl|FOLDER")
    batch.add_argument("--out", type=Path, metavar="DIR", help="for a folder each, and the manifest")
    batch.add_argument("--template", type=Path, metavar="REQUEST.json", help="fields that every request starts from")
    batch.add_argument("--ray", nargs="?", const="", metavar="ADDRESS", help="run on a Ray cluster, or start one here")
    batch.add_argument("--plan", action="store_true", help="run nothing: give the time, the disk and every refusal")
    batch.add_argument("--json", action="store_true", help="with --plan: print it as JSON")

    compare = commands.add_parser("compare", parents=[_shared_flags()], help="run a request beside diffusers")
    compare.add_argument("request", type=Path, metavar="REQUEST.json")
    compare.add_argument("--out", type=Path, metavar="DIR", help="for both results; default: REQUEST-compared")
    compare.add_argument("--json", action="store_true", help="print the report as JSON")

    models = commands.add_parser("models", parents=[_shared_flags()], help="list, download, add or remove weights")
    actions = models.add_subparsers(dest="action", metavar="ACTION")
    actions.add_parser("list", parents=[_shared_flags()], help="sizes, licences and what is on disk")
    for action, name, meaning in (
        ("download", "MODEL", "fetch a model's default weights"),
        ("add", "FOLDER", "use the weights in a folder, or in those of ComfyUI's extra_model_paths.yaml, in place"),
        ("remove", "MODEL|FOLDER", "delete a model's downloads, or stop using an added folder"),
    ):
        actions.add_parser(action, parents=[_shared_flags()], help=meaning).add_argument("name", metavar=name)

    commands.add_parser(
        "guardrail", parents=[_shared_flags()], help="install NVIDIA's guardrail, which the Cosmos models use"
    )
    commands.add_parser("doctor", parents=[_shared_flags()], help="check this machine, and say how to mend it")
    commands.add_parser("test", help="run the tests; further arguments go to pytest").set_defaults(pytest=[])
    arguments = parser.parse_args(argv)
    if arguments.command == "batch" and not arguments.plan:
        if arguments.out is None:
            batch.error("the following arguments are required: --out")
        if arguments.json:
            batch.error("--json needs --plan")
    return arguments
