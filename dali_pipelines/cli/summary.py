"""What `check` adds up about the samples that load."""

from array import array
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from dali_pipelines.duplex.script import Row as DuplexRow
from dali_pipelines.lidar.recipe import Sample as LidarSample
from dali_pipelines.video.sample import Sample as VideoSample
from python_ops.errors import redact
from python_ops.lidar.clip import CONTRACT
from python_ops.video.fragment import clip_obstacle


class Summary:
    def __init__(self) -> None:
        self._seconds = array("d")
        self._kinds: dict[str, Counter[str]] = defaultdict(Counter)
        self._totals: Counter[str] = Counter()
        self._refused: dict[str, dict[str, None]] = defaultdict(dict)
        self._longest_text = (0, "")

    def add(self, sample: Any) -> None:
        if isinstance(sample, VideoSample):
            self._add_video(sample)
        elif isinstance(sample, DuplexRow):
            self._seconds.append(sample.talk.duration)
            self._kinds["tasks"][sample.talk.task] += 1
            self._kinds["speakers"].update(str(turn.speaker) for turn in sample.talk.turns)
            self._totals["tokens_that_do_not_fit"] += sample.script.tokens_lost
            self._totals["cuts_that_lose_tokens"] += sample.script.tokens_lost > 0
        elif isinstance(sample, LidarSample):
            self._seconds.append(sample.window.sweeps / CONTRACT["fps"])
            self._kinds["sweeps"][str(sample.window.sweeps)] += 1
        else:
            self._totals["text_examples"] += 1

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

    def _add_video(self, sample: VideoSample) -> None:
        assert sample.clip is not None
        self._seconds.append(sample.seconds)
        self._kinds["codecs"][sample.clip.picture.codec] += 1
        self._kinds["sizes"]["{}x{}".format(*sample.size)] += 1
        self._kinds["frame_rates"][f"{sample.frames / max(sample.seconds, 1e-9):.0f}"] += 1
        self._totals["unknown_characters"] += sample.unknown_characters
        self._totals["rows_with_more_tokens_than_frames"] += len(sample.tokens) > sample.frames
        text = sample.entry.row.text
        if isinstance(text, str) and len(sample.tokens) > self._longest_text[0]:
            self._longest_text = len(sample.tokens), text[:200]
        if why := clip_obstacle(sample.clip, gpu=True):
            path, member = sample.entry.video
            self._refused[why][redact(path) + (f" ({member.name})" if member else "")] = None
