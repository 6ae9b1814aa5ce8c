"""Utterances, and what the speech loader makes of them."""

import numpy as np
import soundfile

from dali_pipelines import SpeechLoader
from tests.support.duplex import Numbers


def ramp(seconds, rate=16000):
    """Each sample is its own time, in thousands of seconds."""
    return (np.arange(round(seconds * rate)) / rate / 1000).astype(np.float32)


def utterance(path, audio, rate=16000, text="10 11", **more):
    """Writes the file, and returns its row."""
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, rate, "FLOAT" if path.suffix == ".wav" else None)
    return {"audio_filepath": str(path), "duration": len(audio) / rate, "text": text, **more}


def speech_loader(data, **options):
    usual = {"tokenizer": Numbers(), "use_start_end_token": False, "train": False, "device": "cpu"}
    return SpeechLoader(data, **usual | options)


def utterances(data, rehearse=False, **options):
    """Each sample's keys, with its audio, tokens and features unpadded."""
    found = []
    with speech_loader(data, return_dict=True, **options) as loader:
        loader._rehearse = rehearse
        for batch in loader:
            for number in range(len(batch["text"])):
                found.append(sample := {key: value[number] for key, value in batch.items()})
                for key, length in ("audio", "audio_lens"), ("tokens", "token_lens"):
                    if key in sample:
                        sample[key] = sample[key][: sample[length]].numpy()
    return found
