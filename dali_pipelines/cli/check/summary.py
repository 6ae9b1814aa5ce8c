"""What `check` adds up about the samples that load."""

from array import array
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from python_ops.duplex.conversation.structs import Conversation
from python_ops.errors import redact
from python_ops.samples.sample import Dataset, Sample
from python_ops.video.decoders.route import Video


class Summary:
    def __init__(self, dataset: Dataset) -> None:
        self._catalog = dataset.catalog
        self._seconds = array("d")
        self._kinds: dict[str, Counter[str]] = defaultdict(Counter)
        self._totals: Counter[str] = Counter()
        self._refused: dict[str, dict[str, None]] = defaultdict(dict)
        self._longest_text = (0, "")

    def add(self, sample: Sample) -> None:
        notes = sample.notes
        if isinstance(notes, Video):
            self._add_video(sample, notes)
        elif isinstance(notes, Conversation):
            lost: Any = sample.counts.get("tokens_lost", 0)
            self._seconds.append(notes.duration)
            self._kinds["tasks"][notes.task] += 1
            self._kinds["speakers"].update(str(turn.speaker) for turn in notes.turns)
            self._totals["tokens_that_do_not_fit"] += lost
            self._totals["cuts_that_lose_tokens"] += lost > 0
        elif sample.part:
            self._totals["text_examples"] += 1
        elif notes:
            sweeps, fps = notes  # of a LiDAR clip
            self._seconds.append(sweeps / fps)
            self._kinds["sweeps"][str(sweeps)] += 1

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {"hours": sum(self._seconds) / 3600}
        if self._seconds:
            spread = np.percentile(self._seconds, [0, 50, 95, 100]).tolist()
            result["seconds"] = dict(
                zip(("shortest", "median", "p95", "longest"), spread, strict=True)
            )
        result |= {name: dict(counts.most_common(20)) for name, counts in self._kinds.items()}
        if "codecs" in result:
            result["most_tokens"] = dict(zip(("count", "text"), self._longest_text, strict=True))
            result["nvdec_would_refuse"] = {
                why: list(files) for why, files in self._refused.items()
            }
        return result | self._totals

    def _add_video(self, sample: Sample, video: Video) -> None:
        tokens, text = len(sample.fields.get("tokens", ())), sample.fields["text"]
        unknown: Any = sample.counts.get("unknown_characters", 0)
        self._seconds.append(video.seconds)
        self._kinds["codecs"][video.codec] += 1
        self._kinds["sizes"]["{}x{}".format(*video.size)] += 1
        self._kinds["frame_rates"][f"{video.frames / max(video.seconds, 1e-9):.0f}"] += 1
        self._totals["unknown_characters"] += unknown
        self._totals["rows_with_more_tokens_than_frames"] += tokens > video.frames
        if tokens > self._longest_text[0]:
            self._longest_text = tokens, text[:200]
        if video.nvdec_obstacle:
            part, index = self._catalog.locate(sample.draw.row)
            path, member = part.entry(index).video
            name = redact(path) + (f" ({member.name})" if member else "")
            self._refused[video.nvdec_obstacle][name] = None
