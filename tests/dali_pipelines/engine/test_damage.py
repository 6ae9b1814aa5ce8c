"""Damaged manifests, tars, FLAC and NPZ give a DataError or the right data, never a crash."""

import gzip
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dali_pipelines import DataError
from tests.support.compare import fingerprint
from tests.support.duplex import make_cut, rows, speechlike
from tests.support.kinds import BUILT_IN, KINDS

damages = st.tuples(
    st.sampled_from(["flip", "cut", "zero", "insert"]), st.randoms(use_true_random=True)
)


def damaged(content, damage, places=None):
    how, rng = damage
    place = rng.choice(places or range(len(content)))
    head, tail = content[:place], content[place:]
    return (
        head
        + {
            "flip": bytes([tail[0] ^ 1 << rng.randrange(8)]) + tail[1:],
            "cut": b"",
            "zero": bytes(len(tail[:64])) + tail[64:],
            "insert": rng.randbytes(3) + tail,
        }[how]
    )


def survivors(kind, **data):
    """The batches that load, and whether any fault was reported."""
    try:
        # Damage may split a line and so renumber the rows, which `map` and sample ids would show.
        plain = {"map": None, **({"return_dict": False} if str(kind) == "video" else {})}
        with kind.open(**data, **plain, train=False, on_error="skip", num_workers=1) as loader:
            return [fingerprint(batch) for batch in loader], bool(loader.stats.skipped)
    except DataError:
        return [], True


@pytest.fixture(scope="module", params=BUILT_IN)
def kind(request):
    return KINDS[request.param]


@pytest.fixture(scope="module")
def sharded(kind, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    data = kind.shards(folder, [3])
    (shard,) = folder.glob("*.tar")
    with tarfile.open(shard) as archive:
        headers = [n for m in archive for n in range(m.offset, m.offset_data)]
    return data, shard, shard.read_bytes(), headers, survivors(kind, **data)[0]


@settings(max_examples=40)
@given(damage=damages, zipped=st.booleans())
def test_tars(kind, sharded, damage, zipped):
    """A plain tar has checksums for its headers only, so only they are damaged."""
    data, shard, content, headers, clean = sharded
    if zipped:
        shard.write_bytes(damaged(gzip.compress(content, 1, mtime=0), damage))
    else:
        shard.write_bytes(damaged(content, damage, headers))
    batches, reported = survivors(kind, **data)
    assert all(batch in clean for batch in batches)
    assert reported or batches == clean


@pytest.mark.parametrize("name", ["video", "duplex"])
def test_manifests(name, tmp_path):
    kind = KINDS[name]
    manifest = kind.write(tmp_path, 4)
    lines, (clean, _) = manifest.read_bytes().splitlines(), survivors(kind, data=manifest)

    @settings(max_examples=80)
    @given(damages)
    def check(damage):
        manifest.write_bytes(b"\n".join([lines[0], damaged(lines[1], damage), *lines[2:]]))
        batches, reported = survivors(kind, data=manifest)
        assert batches[0] == clean[0] and batches[-2:] == clean[-2:]
        # JSON has no checksum, so the line may still be a row; or be blank, if all of it was cut.
        assert len(batches) + reported == 4 or b"\n\n" in manifest.read_bytes()

    check()


@pytest.mark.parametrize("channels", [1, 2])
def test_flac_files(tmp_path, channels):
    path, audio = tmp_path / "a.flac", np.stack([speechlike(2, seed=n) for n in range(channels)], 1)
    whole = make_cut(path, audio)
    cuts, content = [whole, whole.truncate(offset=0.1, duration=1.6)], path.read_bytes()
    clean = [row["audio"].tolist() for row in rows(cuts)]

    @settings(max_examples=60)
    @given(damages)
    def check(damage):
        path.write_bytes(damaged(content, damage, range(100, len(content) * 3 // 4)))
        assert all(row["audio"].tolist() in clean for row in rows(cuts, on_error="skip"))

    check()


def test_npz_files(tmp_path):
    kind = KINDS["lidar"]
    content, (clean, _) = kind.content(tmp_path), survivors(kind, data=kind.write(tmp_path, 1))
    directory = range(len(content) - 1200, len(content))

    @settings(max_examples=150)
    @given(damages, st.sampled_from([None, range(200), directory]))
    def check(damage, places):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        (folder / kind.file(0)).write_bytes(damaged(content, damage, places))
        assert survivors(kind, data=folder) in (([], True), (clean, False))

    check()
