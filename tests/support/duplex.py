"""Small conversations, and a tokenizer whose ids can be read off the text."""

import numpy as np
import soundfile
from lhotse import CutSet, Recording, SupervisionSegment

from dali_pipelines import DuplexLoader

PAD, BOS, EOS = 0, 1, 2


class Numbers:
    """The word "17" is token 17, and "17.18" is two tokens. Any other word is token 9."""

    pad_id, bos_id, eos_id = PAD, BOS, EOS

    def text_to_ids(self, text):
        return [int(p) if p.isdigit() else 9 for word in text.split() for p in word.split(".")]


def speechlike(seconds, rate=16000, seed=0):
    """Voiced sound with a wandering pitch and a syllable rhythm."""
    time = np.arange(round(seconds * rate)) / rate
    phase = (
        2 * np.pi * np.cumsum(150 + 50 * np.sin(3 * time + seed) + 20 * np.sin(11 * time)) / rate
    )
    voiced = sum(np.sin(n * phase) / n**0.5 for n in range(2, 20))
    return (0.03 * voiced * np.sin(7 * time + seed) ** 2).astype(np.float32)


def recording(path, audio, rate=16000, **format):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, rate, **format)
    return Recording.from_file(path)


def make_cut(path, audio, turns=None, rate=16000, subtype=None, **custom):
    """`turns` are (speaker, start, duration, text)."""
    cut = recording(path, audio, rate, subtype=subtype).to_cut()
    turns = [("user", 0, 0.2, "10"), ("agent", 0.2, 0.2, "20")] if turns is None else turns
    cut.supervisions = [
        SupervisionSegment(f"{cut.id}-{n}", cut.id, start, seconds, speaker=who, text=text)
        for n, (who, start, seconds, text) in enumerate(turns)
    ]
    cut.custom = custom or None
    return cut


def two_channel_cut(path, seconds, turns, audio=None, rate=16000):
    """`turns` are (channel, start, duration, text). Channel n's speaker is "idn".

    Without `audio`, each turn's channel holds as many hundredths as its first word says.
    """
    if audio is None:
        audio = np.zeros((round(seconds * rate), 2), np.float32)
        for channel, start, duration, text in turns:
            stretch = slice(round(start * rate), round((start + duration) * rate))
            audio[stretch, channel] = int(text.split()[0]) / 100
    cut = make_cut(path, audio, [(f"id{channel}", *rest) for channel, *rest in turns], rate)
    for supervision, (channel, *_) in zip(cut.supervisions, turns, strict=True):
        supervision.channel = channel
    return cut


def loader_of(cuts, **options):
    if isinstance(cuts, list) and hasattr(cuts[0], "supervisions"):
        cuts = CutSet.from_cuts(cuts)
    return DuplexLoader(
        cuts, **{"tokenizer": Numbers(), "train": False, "device": "cpu", **options}
    )


def rows(cuts, **options):
    """Each conversation's keys, without padding."""
    found = []
    with loader_of(cuts, **options) as loader:
        for data in (batch["audio_data"] for batch in loader):
            for n in range(len(data["sample_id"])):
                row = {key: value[n] for key, value in data.items()}
                row["audio"] = row["source_audio"][: row["source_audio_lens"]].numpy()
                for name in "source", "target":
                    row[name] = row[f"{name}_tokens"][: row[f"{name}_token_lens"]].tolist()
                found.append(row)
    return found


def placed(channel):
    return {frame: token for frame, token in enumerate(channel) if token != PAD}


def levels(audio, rate):
    """The value in the middle of each frame, in hundredths."""
    hop = round(0.08 * rate)
    return np.round(audio[hop // 2 :: hop] * 100).astype(int).tolist()


def levels_under(tokens):
    """What `levels` should be, where each turn's audio is as many hundredths as its first token."""
    expected, level = [], 0
    for frame, token in enumerate(tokens):
        level = tokens[frame + 1] if token == BOS else 0 if token == EOS else level
        expected.append(level)
    return expected
