"""An HTML card for each sample of a batch, with its pictures and sound inline.

All text from the data must go through `escape`.
"""

import base64
import html
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import av
import numpy as np
import soundfile
import torch

from python_ops.duplex.dataset import DuplexDataset
from python_ops.duplex.tokens.channels import ChannelWriter
from python_ops.errors import printable, redact
from python_ops.speech.dataset import SpeechDataset
from python_ops.video.dataset import FIELDS, VideoDataset
from python_ops.video.decoders.route import Video
from python_ops.video.normalization import Normalization

SECONDS_PLAYED = 60
_FRAMES_SHOWN, _SAMPLED_SHOWN, _SWEEPS_SHOWN = 10, 32, 3
_COLUMN, _WAVE, _LANE = 13, 80, 84
TokenText = Callable[[int], str]

_RAMP = np.array([(250, 230, 40), (240, 120, 60), (190, 50, 130), (80, 30, 160), (30, 40, 110)])
_MAP_PIXELS, _MAP_REACH_M = 420, 50.0
_FRAME_PIXELS, _VALUE_SHOWN = 224, 1000


def escape(value: object) -> str:
    return html.escape(printable(str(value)))


def _card(title: object, facts: str, body: str) -> str:
    return f"<article><h3>{escape(title)} <small>{escape(facts)}</small></h3>{body}</article>"


def _figure(image: np.ndarray, caption: str) -> str:
    picture = f'<img alt="{escape(caption)}" src="{image_uri(image)}">'
    return f"<figure>{picture}<figcaption>{escape(caption)}</figcaption></figure>"


def _chips(tokens: list[int], token_text: TokenText) -> str:
    return (
        '<p class="tokens">'
        + " ".join(f"<span>{escape(token_text(t))}</span>" for t in tokens)
        + "</p>"
    )


def _spread(count: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, most).round().astype(int)).tolist()


def video_card(
    name: str,
    sample: dict[str, Any],
    video: Video,
    dataset: VideoDataset,
    sound: tuple[np.ndarray | str | None, int],
    token_text: TokenText,
) -> str:
    """`sound` is samples, or why there are none, and their rate."""
    clip = sample["video"].movedim((0, 1, 2, 3), dataset.transform.axes)
    figures, is_sampled = [], any(shape.sampling for shape in dataset.shapes)
    for number in _spread(len(clip), _SAMPLED_SHOWN if is_sampled else _FRAMES_SHOWN):
        # `map` may have changed the frames, and then their times are not known.
        when = f", {video.times[number]:.2f} s" if len(video.times) == len(clip) else ""
        image = frame_image(clip[number], dataset.transform.normalization)
        figures.append(_figure(image, f"frame {number}{when}"))
    body = f'<div class="strip">{"".join(figures)}</div>{_player(*sound)}'
    body += _said_and_fields(sample, FIELDS, dataset.labels.classes if dataset.labels else None)
    facts = "{} frames of {}x{}".format(*clip.shape)
    if clip.shape[1:3] != video.size:
        facts += ", from {}x{}".format(*video.size)
    if "tokens" in sample:
        facts += f", {len(sample['tokens'])} tokens"
        body += _chips(sample["tokens"].tolist(), token_text)
    return _card(name, facts, body)


def speech_cards(batch: Any, dataset: SpeechDataset, token_text: TokenText) -> Iterator[str]:
    for row, number in enumerate(batch["sample_id"].tolist()):
        sample = {key: value[row] for key, value in batch.items()}
        (path, location), body = dataset.origin(number), ""
        facts = [location]
        if "features" in sample:
            features = sample["features"][:, : sample["feature_lens"]].flip(0).numpy()
            shares = (features.max() - features) / (np.ptp(features) or 1)
            body += _figure(colours(shares), "{} mels, {} frames".format(*features.shape))
        if "audio" in sample:
            audio = sample["audio"][: sample["audio_lens"]].numpy()
            body += _player(audio, dataset.rate)
            facts.append(f"{len(audio) / dataset.rate:.2f} s")
        body += _said_and_fields(sample, (*FIELDS, "features", "feature_lens"))
        if "tokens" in sample:
            body += _chips(sample["tokens"][: sample["token_lens"]].tolist(), token_text)
        yield _card(redact(path), redact(", ".join(facts)), body)


def _said_and_fields(
    sample: dict[str, Any], own: Iterable[str], classes: Sequence[str] | None = None
) -> str:
    """The transcript, and the keys that are not the loader's `own`."""
    shown = {*own, "audio", "token_lens", *(f"{key}_lens" for key in sample)}
    texts = {
        k: _value_text(v, classes if k == "label" else None)
        for k, v in sample.items()
        if k not in shown
    }
    fields = (f"<p><b>{escape(key)}</b> {escape(text)}</p>" for key, text in texts.items())
    return f'<p class="said">{escape(sample["text"])}</p>{"".join(fields)}'


def _value_text(value: Any, classes: Sequence[str] | None) -> str:
    """A label with its name, or the start of an added field."""
    if isinstance(value, torch.Tensor):
        if classes and value.numel() == 1 and 0 <= value < len(classes):
            return f"{int(value)}, {classes[int(value)]}"
        numbers = value.double().numpy() if value.is_floating_point() else value.numpy()
        value = np.array2string(numbers, precision=3, threshold=40, max_line_width=_VALUE_SHOWN)
    text = str(value)
    return text[:_VALUE_SHOWN] + "..." * (len(text) > _VALUE_SHOWN)


def _player(audio: np.ndarray | str | None, rate: int) -> str:
    if not isinstance(audio, np.ndarray):
        return f"<p><small>No sound: {escape(audio)}</small></p>" if audio else ""
    played = audio[: SECONDS_PLAYED * rate]
    note = f"<small>The first {SECONDS_PLAYED} s.</small>" * (len(played) < len(audio))
    return f'<p><audio controls src="{audio_uri(played, rate)}"></audio>{note}</p>'


def duplex_cards(batch: Any, dataset: DuplexDataset, token_text: TokenText) -> Iterator[str]:
    data, writer, rate = batch["audio_data"], dataset.rules.writer, dataset.rules.grid.rate
    for row, name in enumerate(data["sample_id"] if data else []):
        lanes = {
            who: data[f"{key}_tokens"][row, : data[f"{key}_token_lens"][row]].tolist()
            for who, key in (("user", "source"), ("agent", "target"))
        }
        audio, body = np.zeros(len(lanes["user"]) * writer.grid.hop), ""
        if dataset.with_audio:
            audio = data["source_audio"][row, : data["source_audio_lens"][row]].numpy()
            body = _side("user", audio, rate)
        if dataset.target_rate:
            spoken = data["target_audio"][row, : data["target_audio_lens"][row]].numpy()
            body += _side("agent", spoken, dataset.target_rate)
        body += f'<div class="timeline">{_timeline(audio, lanes, writer, token_text)}</div>'
        body += f'<p><b class="user">user</b> {escape(data["source_texts"][row])}</p>'
        body += f'<p><b class="agent">agent</b> {escape(data["target_texts"][row])}</p>'
        if "prompt_tokens" in data:
            body += _chips(
                data["prompt_tokens"][row, : data["prompt_token_lens"][row]].tolist(), token_text
            )
        yield _card(
            name,
            f"{data['task'][row]}, {len(audio) / rate:.2f} s, {len(lanes['user'])} frames",
            body,
        )
    if texts := batch["text_data"]:
        for tokens, count in zip(texts["text_tokens"], texts["text_token_lens"], strict=True):
            yield _card(
                "text only", f"{int(count)} tokens", _chips(tokens[:count].tolist(), token_text)
            )


def _side(who: str, audio: np.ndarray, rate: int) -> str:
    player = f'<audio controls src="{audio_uri(audio, rate)}"></audio>'
    return f'<p><b class="{who}">{who}</b></p>{player}'


def _timeline(
    audio: np.ndarray, lanes: dict[str, list[int]], writer: ChannelWriter, token_text: TokenText
) -> str:
    """The waveform above both token channels, a frame to a column."""
    grid = writer.grid
    width = max(1, round(len(audio) / grid.hop * _COLUMN))
    peaks = [np.abs(column).max(initial=0) for column in np.array_split(audio, width)]
    scale = (_WAVE / 2 - 2) / max(*peaks, 1e-4)
    strokes = "".join(
        f"M{x} {_WAVE / 2 - p * scale:.0f}v{2 * p * scale + 1:.0f}" for x, p in enumerate(peaks)
    )
    parts, bottom = [f'<path class="wave" d="{strokes}"/>'], _WAVE + 2 * _LANE
    for second in range(int(len(audio) / grid.rate) + 1):
        x = second * grid.rate / grid.hop * _COLUMN
        parts.append(
            f'<path class="tick" d="M{x:.0f} 0V{bottom + 14}"/>'
            f'<text x="{x + 3:.0f}" y="{bottom + 13}">{second} s</text>'
        )
    for lane, (who, tokens) in enumerate(lanes.items()):
        top = _WAVE + lane * _LANE
        for frame, token in enumerate(tokens):
            if token != writer.pad:
                label = {writer.bos: "BOS", writer.eos: "EOS"}.get(token)
                parts.append(
                    f'<g transform="translate({frame * _COLUMN} {top})">'
                    f"<title>frame {frame}, id {token}</title>"
                    f'<rect class="{who} {"edge" if label else ""}" '
                    f'width="{_COLUMN - 1}" height="{_LANE - 4}"/>'
                    f'<text transform="translate(10 {_LANE - 8}) rotate(-90)">'
                    f"{escape(label or token_text(token)[:12])}</text></g>"
                )
    return (
        f'<svg role="img" width="{width + _COLUMN}" height="{bottom + 18}">{"".join(parts)}</svg>'
    )


def lidar_cards(batch: Any) -> Iterator[str]:
    for row, name in enumerate(batch["clip_path"]):
        sweeps, rays = batch["video"][row, 0].numpy(), batch["sensor_ray_directions"][row].numpy()
        images = [
            _figure(range_image(sweeps[n]), f"video[{n}]")
            for n in _spread(len(sweeps), _SWEEPS_SHOWN)
        ]
        bounds = batch["sensor_depth_bounds"][row].tolist()
        above = _figure(birds_eye(sweeps[0], rays, *bounds), "video[0] from above, 100 m across")
        facts = f"{len(sweeps)} sweeps from {int(batch['window_start'][row])}"
        facts += f", {(sweeps > -1).mean():.0%} returns"
        if "moving_box_valid" in batch:
            facts += f", up to {int(batch['moving_box_valid'][row].sum(1).max())} moving boxes"
        yield _card(name, facts, f'<div class="lidar"><div>{"".join(images)}</div>{above}</div>')


def image_uri(image: np.ndarray) -> str:
    """(H, W, 3) uint8 as a PNG."""
    encoder: Any = av.CodecContext.create("png", "w")
    encoder.height, encoder.width = image.shape[:2]
    encoder.pix_fmt, encoder.thread_count = "rgb24", 1
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
    return _uri("image/png", b"".join(map(bytes, encoder.encode(frame) + encoder.encode())))


def audio_uri(audio: np.ndarray, rate: int) -> str:
    file = io.BytesIO()
    soundfile.write(file, np.clip(audio, -1, 1), rate, format="WAV")
    return _uri("audio/wav", file.getvalue())


def frame_image(frame: torch.Tensor, normalization: Normalization | None) -> np.ndarray:
    """A batch's (H, W, 1 or 3) frame as uint8 RGB, shrunk to the size that the page needs."""
    pixels = frame.float().movedim(-1, 0)[None]
    if (scale := _FRAME_PIXELS / max(frame.shape[:2])) < 1:
        size = [max(1, round(side * scale)) for side in frame.shape[:2]]
        pixels = torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)
    image = pixels[0].movedim(0, -1).numpy()
    if normalization:
        image = (image * normalization.std + normalization.mean) * 255
    return np.broadcast_to(image.round().clip(0, 255), (*image.shape[:2], 3)).astype(np.uint8)


def colours(fractions: np.ndarray) -> np.ndarray:
    steps = np.linspace(0, 1, len(_RAMP))
    return np.stack([np.interp(fractions, steps, ramp) for ramp in _RAMP.T], -1).astype(np.uint8)


def range_image(sweep: np.ndarray) -> np.ndarray:
    """Near is yellow, far is blue, and no return is black."""
    return colours(np.sqrt(np.clip((sweep + 1) / 2, 0, 1))) * (sweep > -1)[..., None]


def birds_eye(sweep: np.ndarray, rays: np.ndarray, nearest: float, farthest: float) -> np.ndarray:
    """The returns from above, +x up and +y left, coloured by height."""
    metres = (sweep + 1) / 2 * (farthest - nearest) + nearest
    points = (rays * metres[..., None])[sweep > -1]
    points = points[(np.abs(points[:, :2]) < _MAP_REACH_M).all(1)]
    points = points[np.argsort(points[:, 2])]
    cells = ((_MAP_REACH_M - points[:, :2]) / (2 * _MAP_REACH_M) * (_MAP_PIXELS - 1)).astype(int)
    image = np.zeros((_MAP_PIXELS, _MAP_PIXELS, 3), np.uint8)
    image[cells[:, 0], cells[:, 1]] = colours(0.7 - np.clip((points[:, 2] + 2) / 6, 0, 0.7))
    return image


def _uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
