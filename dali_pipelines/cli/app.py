"""The commands and their arguments. Each imports its work only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from dali_pipelines.cli.common.output import AsJson, reporting

app = typer.Typer(
    help="Look at, check, time, index and repack training data for the dali-pipelines loaders.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
pack = typer.Typer(
    help="Rewrite data so that it loads faster.", no_args_is_help=True, rich_markup_mode=None
)
app.add_typer(pack, name="pack")

Data = Annotated[
    str,
    typer.Argument(
        help="A manifest or list, video or audio files, a cuts manifest, a Shar folder, NPZ "
        "clips, tar shards, or a YAML config. The kind is recognised.",
        metavar="DATA",
    ),
]
Tars = Annotated[str | None, typer.Option(help="The shards of a manifest: 'v_{0..7}.tar'.")]
Tokenizer = Annotated[
    str | None,
    typer.Option(
        help="A SentencePiece model, or a Hugging Face name or folder. Default: a token a word."
    ),
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="An argument of the loader, such as frames=8, 'transform.crop=[88,88]' or "
        "cfg.use_noise_aug=true. May be repeated.",
    ),
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
TextEncoding = Annotated[
    str, typer.Option("--encoding", help="Of text files that have no BOM, such as cp1252.")
]
_USUAL_GOP = 16


@app.command()
def demo(device: Device = "auto", as_json: AsJson = False) -> None:
    """Make small data sets, and run an epoch of each loader."""
    with reporting(as_json):
        from dali_pipelines.cli.demo import run

        run(device, as_json)


@app.command()
def check(
    data: Data,
    tars: Tars = None,
    tokenizer: Tokenizer = None,
    settings: Settings = None,
    write_clean: Annotated[
        Path | None, typer.Option(help="Save a manifest without the bad rows.", dir_okay=False)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Read every sample, list all problems, and summarise the data. Status 1 if there are any."""
    with reporting(as_json):
        from dali_pipelines.cli.check.command import run
        from dali_pipelines.cli.common.user_data import UserData

        if not run(UserData(data, tars, tokenizer, settings), write_clean, as_json):
            raise typer.Exit(1)


@app.command()
def preview(
    data: Data,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file.", dir_okay=False)],
    batches: Annotated[int, typer.Option(min=1, help="How many batches to show.")] = 2,
    tars: Tars = None,
    tokenizer: Tokenizer = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Write one self-contained page of training batches, as the model gets them."""
    with reporting(as_json):
        from dali_pipelines.cli.common.user_data import UserData
        from dali_pipelines.cli.preview.command import run

        run(UserData(data, tars, tokenizer, settings), output, batches, as_json)


@app.command()
def bench(
    data: Data,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to time each set-up.")] = 3,
    tars: Tars = None,
    tokenizer: Tokenizer = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Time loading by decoder and worker count, and say what to change."""
    with reporting(as_json):
        from dali_pipelines.cli.bench import run
        from dali_pipelines.cli.common.user_data import UserData

        run(UserData(data, tars, tokenizer, settings), seconds, as_json)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Show versions and GPUs, and compare every route on this machine with the CPU route."""
    with reporting(as_json):
        from dali_pipelines.cli.doctor.command import run

        if not run(as_json):
            raise typer.Exit(1)


@app.command()
def align(
    cuts: Annotated[str, typer.Argument(help="A cuts manifest or a Shar folder.")],
    output: Annotated[Path, typer.Argument(help="The new manifest, or for Shar the new folder.")],
    role: Annotated[
        list[str] | None, typer.Option(help="A speaker to align. Default: user.")
    ] = None,
    user_channel: Annotated[
        list[int] | None,
        typer.Option(min=0, help="Whoever speaks on this channel is the user. May be repeated."),
    ] = None,
    agent_channel: Annotated[
        list[int] | None, typer.Option(min=0, help="Likewise the agent, for --role agent.")
    ] = None,
    model: Annotated[
        str, typer.Option(help="A CTC model's hub name or folder.")
    ] = "facebook/wav2vec2-base-960h",
    frame_length: Annotated[float, typer.Option(help="The seconds that a mark counts.")] = 0.08,
    allow_commands: Annotated[
        bool, typer.Option("--allow-commands", help="Let the cuts run their shell commands.")
    ] = False,
    device: Device = "auto",
    text_encoding: TextEncoding = "utf-8",
    as_json: AsJson = False,
) -> None:
    """Give a role's turns time marks by forced alignment. Status 1 if a cut cannot be read."""
    with reporting(as_json):
        from dali_pipelines.cli.align import run
        from python_ops.cuts.lhotse.roles import ByChannel

        roles, users, agents = tuple(role or ["user"]), user_channel or [], agent_channel or []
        if set(users) & set(agents):
            raise ValueError("--user-channel and --agent-channel must differ")
        by_channel = ByChannel(tuple(users), tuple(agents)) if users or agents else None
        how = roles, by_channel, model, frame_length, allow_commands, device, as_json, text_encoding
        if not run(cuts, output, *how):
            raise typer.Exit(1)


@app.command()
def index(
    shards: Annotated[
        str, typer.Argument(help="Tar shards, such as 's3://b/v-{0..99}.tar', or their folder.")
    ],
    index_dir: Annotated[
        str | None,
        typer.Option(help="Where to put the index, which loaders are then told. Default: beside."),
    ] = None,
    text_encoding: TextEncoding = "utf-8",
    as_json: AsJson = False,
) -> None:
    """Index tar shards once, so that loaders start without listing them.

    The same command carries on after an interruption. Status 1 if a shard is damaged or missing.
    """
    with reporting(as_json):
        from dali_pipelines.cli.index import run

        if not run(shards, index_dir, text_encoding, as_json):
            raise typer.Exit(1)


@pack.command()
def lidar(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A folder of NPZ clips, or shards.")],
    destination: Annotated[
        Path, typer.Argument(metavar="DST", help="The new folder.", file_okay=False)
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say the disk cost.")] = False,
    as_json: AsJson = False,
) -> None:
    """Rewrite clips uncompressed, so that a window is a direct read. They stay NPZ files."""
    with reporting(as_json):
        from dali_pipelines.cli.pack.lidar import run

        if not run(source, destination, dry_run, as_json):
            raise typer.Exit(1)


@pack.command()
def video(
    manifest: Annotated[
        str, typer.Argument(help="A manifest or folder of loose videos, or WebDataset shards.")
    ],
    destination: Annotated[
        Path, typer.Argument(metavar="DST", help="A new folder.", file_okay=False)
    ],
    shard_mb: Annotated[float, typer.Option(min=0.001, help="The size of a shard.")] = 1000,
    short_side: Annotated[
        int | None,
        typer.Option(min=2, help="Re-encode, shrinking each video's shorter side to this."),
    ] = None,
    gop: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Re-encode, with a keyframe every so many frames. "
            f"With --short-side alone it is {_USUAL_GOP}.",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="How many videos to re-encode at once. Default: one a core."),
    ] = None,
    text_encoding: TextEncoding = "utf-8",
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="The loader's columns or root."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write WebDataset shards and their manifest.

    Videos are copied, unless --short-side or --gop is given. Then they are encoded again, with
    their timing and sound; the same command carries on after an interruption; and bad videos are
    named and left out, with status 1.
    """
    with reporting(as_json):
        from dali_pipelines.cli.common.settings import parse_settings
        from dali_pipelines.cli.pack.video import run
        from python_ops.rows.manifest import Layout
        from python_ops.video.pack.reencode import Encoding
        from python_ops.video.schema import SCHEMA

        encoding = Encoding(short_side, gop or _USUAL_GOP) if short_side or gop else None
        if workers and not encoding:
            raise ValueError("--workers is for re-encoding: give --short-side or --gop as well")
        if others := (given := parse_settings(settings)).keys() - {"columns", "root"}:
            raise ValueError(f"pack video takes only columns and root in --set, not {min(others)}")
        how = int(shard_mb * 1e6), encoding, workers, as_json, text_encoding
        if not run(manifest, Layout.of(SCHEMA, **given), destination, *how):
            raise typer.Exit(1)


def main() -> None:
    app(prog_name="dali-pipelines")
