"""Loading a few batches of any kind of data, and writing them as one HTML page."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np

from dali_pipelines.cli.common.output import progress, refuse_overwriting, say, show_json
from dali_pipelines.cli.common.user_data import UserData
from dali_pipelines.cli.preview.cards import (
    SECONDS_PLAYED,
    TokenText,
    duplex_cards,
    escape,
    lidar_cards,
    speech_cards,
    video_card,
)
from dali_pipelines.duplex.kind import DuplexKind
from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.kind import Kind, Target
from dali_pipelines.video.loader import VideoTextLoader
from dali_pipelines.video.sound import sound_of
from python_ops.duplex.dataset import DuplexDataset
from python_ops.errors import DataError, redact
from python_ops.plan.steps import Draw
from python_ops.rows.catalog import Entry
from python_ops.speech.dataset import SpeechDataset
from python_ops.storage.atomic import write_atomically
from python_ops.text.transcripts import TranscriptEncoder
from python_ops.video.dataset import VideoDataset
from python_ops.video.decoders.route import Video

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; margin: 24px auto; padding: 0 16px; max-width: 1400px;
       color: #1c2330; background: #f4f5f7; overflow-wrap: anywhere }
h1 { font-size: 20px } h2 { font-size: 16px; margin-top: 28px }
h3 { font-size: 15px; margin: 0 0 8px }
small, figcaption { color: #5b6472; font-weight: normal; font-size: 12px }
article { background: white; border: 1px solid #dde0e6; border-radius: 8px; padding: 14px;
          margin: 12px 0 }
figure { margin: 0 } img { display: block; width: 100% } p { margin: 6px 0 0 }
.said { font-size: 17px }
.strip { display: grid; grid-template-columns: repeat(auto-fill, minmax(118px, 1fr)); gap: 4px }
.tokens span { background: #e8ebf0; border-radius: 4px; padding: 1px 5px; font: 12px monospace }
.lidar { display: grid; grid-template-columns: 5fr 2fr; gap: 12px }
.timeline { overflow-x: auto; margin: 8px 0 } svg text { font: 11px monospace; fill: #1c2330 }
.wave { stroke: #46536b } .tick { stroke: #c9ced8 } audio { width: 100% }
rect.user { fill: #d5e6fb } rect.user.edge { fill: #8fbcf5 } b.user { color: #1b62bd }
rect.agent { fill: #fde5c8 } rect.agent.edge { fill: #f6b566 } b.agent { color: #a85a00 }
</style>"""
# In threads, as the stand-in for a tokenizer learns its words while it loads.
_FORCED: dict[str, Any] = {"device": "cpu", "worker_type": "thread"}
_BATCH_SIZE = 4

Cards = Callable[[Any], Iterable[str]]

_RATE = 16000


def run(data: UserData, output: Path, batches: int, as_json: bool) -> None:
    refuse_overwriting(output, [data.path])
    title = escape(redact(data.path))
    parts = [_HEAD, f"<title>{title}</title><h1>{title}</h1>"]
    loader, cards = _open(data)
    shown = None
    try:
        if both_sides := _with_agent(data, loader):
            shown = _shown(both_sides, _duplex_cards(data, both_sides), batches)
            loader = both_sides
    except DataError as error:  # Nobody has asked for the agent's audio.
        parts.append(f"<p><small>Only the user is played: {escape(error)}</small></p>")
    parts += shown or _shown(loader, cards, batches)
    with write_atomically(output) as file:
        file.write("\n".join(parts).encode())
    if as_json:
        counts = {"batches": loader.stats.batches, "samples": loader.stats.samples}
        show_json({"output": str(output), **counts})
    else:
        say(f"Wrote {loader.stats.samples} samples in {loader.stats.batches} batches to {output}.")


def _shown(loader: BaseLoader, cards: Cards, batches: int) -> list[str]:
    parts, count = [], min(batches, len(loader))
    with loader:
        for batch in progress(itertools.islice(loader, batches), "Loading", count):
            parts += [f"<h2>Batch {loader.stats.batches}</h2>", *cards(batch)]
    return parts


def _open(data: UserData) -> tuple[BaseLoader, Cards]:
    """The loader, and what turns its batches into cards."""
    settings, defaults, forced = data.settings, data.batches_of(_BATCH_SIZE), dict(_FORCED)
    if settings.keys() & {"audio_cfg", "sample_rate"} or settings.get("audio"):
        forced |= {"audio": settings.get("audio", True), "return_dict": True}
    loader = data.open(defaults, **forced)
    dataset = loader._kind.dataset
    if isinstance(dataset, DuplexDataset):
        return loader, _duplex_cards(data, loader)
    if isinstance(dataset, SpeechDataset):
        token_text = _token_text(dataset.text, data.token_text)
        loader = data.open(defaults, **forced | {"return_dict": True})
        return loader, lambda batch: speech_cards(batch, dataset, token_text)
    if not isinstance(loader, VideoTextLoader):
        return loader, lidar_cards
    # Without a tokenizer the text stays text. Whole HD clips are large, so few are loaded ahead.
    defaults |= {"tokenizer": None, "prefetch": 1}
    loader = data.open(defaults, **forced | {"return_dict": True})
    return loader, VideoPreview(loader, data.token_text, settings.get("audio") is False).cards


def _token_text(text: TranscriptEncoder, otherwise: TokenText) -> TokenText:
    labels = getattr(text.encoder, "labels", None)
    return (lambda n: labels[n] if 0 <= n < len(labels) else str(n)) if labels else otherwise


def _with_agent(data: UserData, loader: BaseLoader) -> BaseLoader | None:
    """A loader that adds the agent's audio, if every cut has it and the user's options omit it."""
    dataset = loader._kind.dataset
    if not isinstance(dataset, DuplexDataset) or dataset.target_rate or not dataset.with_audio:
        return None
    if any(rows.table.notes.get("lacks_target") for rows in dataset.catalog.sources):
        return None
    options = {"target_sample_rate": dataset.rules.grid.rate, "on_error": "raise"}
    return data.open(data.batches_of(_BATCH_SIZE), **_FORCED, **options)


def _duplex_cards(data: UserData, loader: BaseLoader) -> Cards:
    kind = cast(DuplexKind, loader._kind)
    kind.flat = False  # The cards show the keys that a flat batch leaves out.
    return lambda batch: duplex_cards(batch, kind.dataset, data.token_text)


class _OneByOne(Kind):
    """Gives a list with a batch for each sample, so that their sizes need not agree."""

    def __init__(self, kind: Kind) -> None:
        super().__init__(kind.dataset, kind.filters, kind.padded)
        self.name, self.stats_type, self.in_order = kind.name, kind.stats_type, True
        self._kind = kind

    def prepare(self, target: Target, draw: Draw) -> Any:
        return self._kind.prepare(target, draw)

    def batch(self, job: Job) -> list[tuple[Draw, Video, dict[str, Any]]]:
        samples, kept, batches = job.samples, [], []
        for sample in samples:
            job.samples = [sample]
            if batch := self._kind.batch(job):  # It may load the sample anew, or find it bad.
                batches.append((sample.draw, job.samples[0].notes, batch))
                kept += job.samples
        job.samples = kept
        return batches

    def close(self) -> None:
        self._kind.close()


class VideoPreview:
    def __init__(self, loader: BaseLoader, token_text: TokenText, silent: bool) -> None:
        """Makes `loader` yield what `cards` takes. Unless `silent`, sound is played even where the
        loader was not asked for it."""
        loader._kind = _OneByOne(loader._kind)
        dataset = loader._kind.dataset
        assert isinstance(dataset, VideoDataset)
        self._dataset = dataset
        self._sound = dataset.sound or (
            None
            if silent
            else sound_of(True, _RATE, None, None, True, loader._options, dataset.storage)
        )
        self._token_text = _token_text(dataset.text, token_text)

    def cards(self, batches: list[tuple[Draw, Video, dict[str, Any]]]) -> Iterator[str]:
        dataset = self._dataset
        for draw, video, batch in batches:
            rows, index = dataset.catalog.locate(draw.row)
            entry = rows.entry(index)
            sample = {key: value[0] for key, value in batch.items()}
            sound = sample["audio"].numpy() if dataset.sound else self._listen(entry, video, draw)
            yield video_card(
                redact(entry.row.path),
                sample,
                video,
                dataset,
                (sound, self._sound.rate if self._sound else _RATE),
                self._token_text,
            )

    def _listen(self, entry: Entry, video: Video, draw: Draw) -> np.ndarray | str | None:
        """The clip's sound, or why it cannot be read. That is no error: the loader needs none."""
        if self._sound is None:
            return None
        # A little more than is played, so that the card can tell that it was cut.
        span = msgspec.structs.replace(video.span, seconds=min(video.seconds, SECONDS_PLAYED + 1))
        try:
            return self._sound.load(entry, span, draw.rng, np.empty)[0]
        except DataError as error:
            return None if error.cause.startswith("has no audio track") else str(error)
