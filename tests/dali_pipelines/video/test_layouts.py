"""Other people's lists, tables and folders, as they lie."""

import json
import pickle
import re

import numpy as np
import pandas
import pytest
import soundfile
import torch

from dali_pipelines import DataError, Source, VideoTextLoader, VideoTransform
from tests.support.cli import command
from tests.support.video import numbers, paint, write_image, write_manifest, write_video

NAMES = ["run/a.mp4", "jump high/b, c.mp4", "run/d.avi"]
FIRSTS = [0, 10, 20]
PAIR = ["video_filepath", "label"]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for name, first in zip(NAMES, FIRSTS, strict=True):
        write_video(folder / "set" / name, 5, first=first, codec="mpeg4")
        soundfile.write((folder / "set" / name).with_suffix(".wav"), np.zeros(3200), 16000)
    return folder / "set"


def loader(data, **options):
    usual = {"batch_size": 9, "train": False, "device": "cpu", "return_dict": True}
    return VideoTextLoader(data, **usual | options)


def loaded(data, **options):
    """The one batch, with each clip's first painted number."""
    (batch,) = loader(data, **options)
    return batch | {"firsts": [numbers(clip)[0] for clip in batch["video"]]}


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_auto_avsr(videos, tmp_path):
    lines = 'set,run/a.mp4,5,12 7 300\nset,"jump high/b, c.mp4",5,4\nset,run/d.avi,5,"1 2"\n'
    columns = ["dataset", "video_filepath", "frames", "token_labels"]
    root = videos.parent / "{dataset}"
    batch = loaded(write(tmp_path / "train.csv", lines), columns=columns, root=root)
    assert batch["firsts"] == FIRSTS
    assert batch["tokens"].tolist() == [[12, 7, 300], [4, 0, 0], [1, 2, 0]]


@pytest.mark.parametrize("where", ["/", "in the first line", "given"])
def test_av_hubert(videos, tmp_path, where):
    first, prefix = {"/": ("/", f"{videos}/"), "given": ("/gone", "")}.get(where, (videos, ""))
    rows = (f"id\t{prefix}{name}\t{prefix}{name[:-3]}wav\t5\t3200\n" for name in NAMES)
    columns = ["id", "video_filepath", "audio_filepath", "frames", "samples"]
    path, root = write(tmp_path / "train.tsv", f"{first}\n{''.join(rows)}"), videos
    batch = loaded(path, columns=columns, audio=True, root=root if where == "given" else None)
    assert (batch["firsts"], batch["audio_lens"].tolist()) == (FIRSTS, [3200] * 3)


@pytest.mark.parametrize("name", ["train.csv", "trainlist01.txt", "train.list"])
@pytest.mark.parametrize(
    "form", ["{} {}\n", "{} {}\r\n", " {}   {} \n\n", "{}\t{}\n", '"{}", {}\n']
)
@pytest.mark.parametrize("header", [False, True])
def test_lists_of_paths_and_labels(videos, tmp_path, name, form, header):
    rows = [("file", "class")] * header + list(zip(NAMES, [101, 3, 101], strict=True))
    path = write(tmp_path / name, "".join(form.format(*row) for row in rows))
    batch = loaded(path, columns=PAIR, root=videos, label_field="label")
    assert (batch["firsts"], batch["label"].tolist()) == (FIRSTS, [101, 3, 101])
    assert batch["label"].dtype == torch.int64


def test_a_list_of_paths_alone_is_labelled_by_folder(videos, tmp_path):
    path = write(tmp_path / "testlist01.txt", "\r\n".join(NAMES))
    ours = VideoTextLoader(path, columns=PAIR[:1], root=videos, label_field="folder", train=False)
    assert [int(batch["label"]) for batch in ours] == [1, 0, 1]
    assert ours.classes == ["jump high", "run"]
    assert ours.get_manifest_sample(0) == {"video_filepath": NAMES[0]}


def test_the_last_column_of_a_list_may_be_words_but_not_further_numbers(videos, tmp_path):
    path = write(tmp_path / "a.txt", "run/a.mp4 a long, slow run\nrun/d.avi ran\n")
    batch = loaded(path, columns=["video_filepath", "text"], root=videos)
    assert batch["text"] == ["a long, slow run", "ran"]
    with pytest.raises(DataError, match=r"line 1\): has 3 cells, but columns names 2"):
        loaded(write(path, "run/a.mp4 300 12\n"), columns=PAIR, root=videos)


@pytest.mark.parametrize("first", ["/data/a.mp4", "clip 3"])
def test_a_bad_first_row_passes_for_neither_a_root_nor_a_header(videos, tmp_path, first):
    with pytest.raises(DataError, match="line 1"):
        loaded(write(tmp_path / "a.txt", f"{first}\nrun/a.mp4 1\n"), columns=PAIR, root=videos)


def test_a_list_whose_lines_end_in_a_separator(videos, tmp_path):
    path = write(tmp_path / "a.csv", "run/a.mp4,4,\nrun/d.avi,2,\n")
    assert loaded(path, columns=PAIR, root=videos, label_field="label")["label"].tolist() == [4, 2]


def open_sora(videos):
    paths = [str(videos / name) for name in NAMES]
    return pandas.DataFrame({"path": paths, "text": ["a", None, "c"], "num_frames": [5, None, 5]})


@pytest.mark.parametrize("form", ["csv", "parquet", "frame", "dataset", "mixed"])
def test_open_sora(videos, tmp_path, form):
    data = open_sora(videos).convert_dtypes().set_axis([7, 3, 5])
    if form == "dataset":
        import datasets

        data = datasets.Dataset.from_pandas(data[::-1]).select([2, 1, 0])
    elif form == "mixed":
        data = [Source(data[:1]), Source(data[1:])]
    elif form != "frame":
        getattr(data, f"to_{form}")(data := tmp_path / f"meta.{form}")
    batch = loaded(data, fields=["path", "folder"])
    assert (batch["firsts"], batch["text"]) == (FIRSTS, ["a", "", "c"])
    assert batch["folder"] == ["run", "jump high", "run"] and batch["path"][0].endswith("a.mp4")


def test_a_hugging_face_column_of_videos_is_not_opened(videos):
    import datasets

    paths = [{"bytes": None, "path": str(videos / name)} for name in NAMES]
    paths[2]["bytes"] = b"all of it"
    data = datasets.Dataset.from_dict({"video": paths}).cast_column("video", datasets.Video())
    assert loaded(data.select([0, 1]))["firsts"] == FIRSTS[:2]
    with pytest.raises(DataError, match=r"row 2\).*must be saved as files"):
        loaded(data)
    with pytest.raises(ValueError, match="one split"):
        loader(datasets.DatasetDict(train=data))


def test_llava_video(videos, tmp_path):
    talk = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "This."}]
    rows = [{"id": name, "video": name, "conversations": talk} for name in NAMES]
    path = write(tmp_path / "cap.json", json.dumps(rows, indent=4))
    batch = loaded(path, root=videos, fields=["conversations"])
    assert (batch["firsts"], batch["conversations"]) == (FIRSTS, [talk] * 3)


def test_a_folder_is_all_the_videos_under_it(videos, tmp_path):
    batch = loaded(videos, label_field="folder")
    assert (batch["firsts"], batch["label"].tolist()) == ([10, 0, 20], [0, 1, 1])
    assert loaded([videos / "run", videos / "jump high"])["firsts"] == [0, 20, 10]
    with pytest.raises(DataError, match="folder with no video"):
        loader(tmp_path)


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
def test_a_videofolder_with_metadata(tmp_path, form):
    for number, name in enumerate("abc"):
        write_video(tmp_path / f"train/{name}.mp4", 2, first=number)
    rows = pandas.DataFrame({"file_name": ["b.mp4", "./a.mp4"], "text": ["bee", "ay"]})
    save = {"csv": rows.to_csv, "parquet": rows.to_parquet}
    path = tmp_path / f"train/metadata.{form}"
    save.get(form, lambda path: rows.to_json(path, orient="records", lines=True))(path)
    assert loaded(tmp_path)["text"] == ["ay", "bee", ""]
    batch = loaded(path, fields=["folder"])
    assert (batch["firsts"], batch["folder"]) == ([1, 0], ["train"] * 2)
    assert command("check", tmp_path, "--json")["samples"] == 3


def test_a_folders_mapped_paths_start_at_its_metadata(tmp_path, monkeypatch):
    write_video(tmp_path / "train/a.mp4", 2, first=5)
    write(tmp_path / "train/metadata.csv", "clip,said\na.mp4,hi\n")
    monkeypatch.chdir(write_video(tmp_path / "a.mp4", 2, first=9).parent)
    batch = loaded(tmp_path / "train", columns={"video_filepath": "clip", "text": "said"})
    assert (batch["firsts"], batch["text"]) == ([5], ["hi"])


@pytest.mark.parametrize("name", ["path", "video", "video_path", "file_name", "filename"])
def test_the_videos_field_is_recognised_if_it_is_the_only_one(videos, tmp_path, name):
    path, other = str(videos / NAMES[2]), "video" if name == "path" else "path"
    table = write(tmp_path / "a.csv", f"{name.title()};n\n{path};1\n")
    assert loaded([{name: path}])["firsts"] == loaded(table)["firsts"] == [20]
    assert loaded([{name: "x", "video_filepath": path}])["firsts"] == [20]
    for data in [{name: path, other: "x"}], write(table, f"{name},{other}\n{path},x\n"):
        with pytest.raises(DataError, match="has both .* columns="):
            loaded(data)
        assert loaded(data, columns={"video_filepath": name})["firsts"] == [20]


def test_columns_maps_any_field(videos, tmp_path):
    table = write(tmp_path / "a.csv", "clip;start;said\nrun/d.avi;0,08;hi\n")
    columns = {"video_filepath": "clip", "offset": "start", "text": "said"}
    batch = loaded(table, columns=columns, root=videos)
    assert (batch["firsts"], batch["text"]) == ([22], ["hi"])
    with pytest.raises(DataError, match="has no field 'says', which columns names"):
        loader(table, columns=columns | {"text": "says"})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": {"clip": "video_filepath"}}, "the other way round"),
        ({"columns": "video_filepath"}, "a list of names"),
        ({"columns": ["file", "label"]}, "of which one is video_filepath"),
        ({"columns": PAIR}, "for a file with no header"),
        ({"root": "nowhere"}, "a folder that exists"),
        ({"classes": ["a"]}, "unless label_field"),
        ({"label_field": "kind"}, "no row has .*'video_filepath'"),
        ({"label_field": "folder", "classes": {"run"}}, "a list of different names"),
        ({"label_field": "folder", "classes": ["run"]}, "'jump high', which is not among classes"),
        ({"label_field": "folder", "return_dict": False}, "True with label_field"),
    ],
)
def test_options_that_do_not_fit_are_refused_at_once(videos, options, cause):
    with pytest.raises(ValueError, match=cause):
        loader(videos, **options)


@pytest.mark.parametrize(
    ("values", "classes", "labels", "names"),
    [
        ([10, "2", 3.0], None, [10, 2, 3], None),
        (["1.200e+01", "7.0", "007"], None, [12, 7, 7], None),
        ([" b", "a", "B"], None, [2, 1, 0], ["B", "a", "b"]),
        (["b", "a", "b"], ["b", "c", "a"], [0, 2, 0], ["b", "c", "a"]),
        ([1, 0, 1], ["no", "yes"], [1, 0, 1], ["no", "yes"]),
        ([30, 10, 30], [30, 20, 10], [0, 2, 0], ["30", "20", "10"]),
    ],
)
def test_labels(videos, values, classes, labels, names):
    rows = [{"path": videos / NAMES[0], "kind": value} for value in values]
    ours = loader(rows, label_field="kind", classes=classes)
    assert (next(iter(ours))["label"].tolist(), ours.classes) == (labels, names)


def test_neither_a_filter_nor_a_stray_name_renumbers_the_labels(videos):
    rows = [{"path": videos / NAMES[0], "kind": kind} for kind in ("c", "a", "b")]
    assert loaded(rows, label_field="kind", max_utts=1)["label"].tolist() == [2]
    rows = [row | {"kind": kind} for row, kind in zip(rows, (2, 10, "N/A"), strict=True)]
    with pytest.raises(ValueError, match="numbers, but one is 'N/A'"):
        loader(rows, label_field="kind")
    with pytest.raises(DataError, match=r"row 2\): kind is absent"):
        loaded([*rows[:2], rows[2] | {"kind": None}], label_field="kind")


def test_labels_that_count_from_1_do_not_pass_for_places_in_classes(videos):
    rows = [{"path": videos / NAMES[0], "kind": kind} for kind in (1, 2)]
    with pytest.raises(ValueError, match="label 2, but classes names 0 to 1"):
        loader(rows, label_field="kind", classes=["a", "b"])


def test_packing_keeps_the_labels(videos, tmp_path):
    path = write(tmp_path / "a.txt", "".join(f"{name} {n}\n" for n, name in enumerate(NAMES)))
    settings = "--set", "columns=[video_filepath,label]", "--set", f"root={videos}"
    command("pack", "video", path, tmp_path / "listed", *settings)
    command("pack", "video", videos, tmp_path / "whole")
    batch = loaded(tmp_path / "listed/*.tar", label_field="label", fields=["folder"])
    assert (batch["label"].tolist(), batch["folder"]) == ([0, 1, 2], ["run", "jump high", "run"])
    assert loaded(tmp_path / "whole/*.tar", label_field="folder")["label"].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.png", "png", "rgb24"),
        ("a.png", "png", "rgba"),
        ("a.png", "png", "gray16be"),
        ("a.JPG", "mjpeg", "yuvj420p"),
        ("a.webp", "libwebp", "yuv420p"),
        ("a.bmp", "bmp", "bgr24"),
    ],
)
def test_a_still_image_is_a_clip_of_one_frame(tmp_path, name, codec, pix_fmt):
    path = write_image(tmp_path / name, image := paint(77, (45, 63)), codec, pix_fmt)
    for data in path, [{"path": path, "duration": 0}]:
        (clip,) = loaded(data)["video"].numpy()
        assert numbers(clip) == [77] and np.abs(clip[0] - image.astype(int)).mean() < 5
    for options in {"fps": 8}, {"num_frames": 2}, {"num_frames": 3, "frame_stride": 2}:
        (clip,) = loaded(path, transform=VideoTransform(cover=32), **options)["video"]
        assert numbers(clip) == [77] * options.get("num_frames", 1)
    assert command("check", path, "--json")["sizes"] == {"45x63": 1}


def test_a_photo_stands_as_its_exif_says(tmp_path):
    path = write_image(tmp_path / "a.jpg", image := paint(77, (48, 64)), "mjpeg", "yuvj420p")
    turned = b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0"
    content = path.read_bytes()
    write(path, content[:2] + b"\xff\xe1\0" + bytes([len(turned) + 2]) + turned + content[2:])
    assert numbers(loaded(path)["video"][0]) == numbers([np.rot90(image, -1)])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("trainlist01.txt", "A/a.avi 1\r\nA/b.avi 1\r\n", "list of media files .* columns="),
        ("train.csv", "/k/a.mp4 0\n", "list of media files .* columns="),
        ("train.tsv", "/\ni\ta.mp4\t5\ni\tb.mp4\t5\n", "list of media files .* columns="),
        ("rows.xlsx", b"PK\x03\x04\x14\0", "zip archive"),
        ("rows.pkl", pickle.dumps([1]), "a pickle"),
        ("rows.pq", b"PAR1\x15", "Parquet file"),
        ("rows.parquet", b"PAR1\x15", "cannot be read as Parquet"),
        ("sound.json", b"RIFF\0\0\0\0WAVE", "a media file"),
    ],
)
def test_a_file_of_another_kind_is_named(tmp_path, name, content, cause):
    with pytest.raises(DataError, match=cause):
        loader(path := write(tmp_path / name, content))
    assert re.search(cause, " ".join(command("check", path, status=1).split()))


def test_rows_of_another_kind_are_named(tmp_path):
    for row, cause in ({"audio_filepath": "a"}, "speech"), ({"supervisions": []}, "Lhotse cut"):
        with pytest.raises(DataError, match=cause):
            loaded(write_manifest(tmp_path / "a.jsonl", [row]))
    sounds = write(tmp_path / "a.txt", "a.wav 1\nb.wav 2\n")
    assert "no column audio_filepath" in command("check", sounds, status=1)
    arrays = write(tmp_path / "c.txt", "a.npy 1\nb.npy 2\n")
    assert "list of files" in command("check", arrays, status=1)
    prose = write(tmp_path / "b.txt", "Well, video, I said.\nvideo\nSee a.mp4 for more.\n")
    assert command("check", prose, "--json")["kind"] == "duplex"


def test_check_and_preview_take_a_list(videos, tmp_path):
    path = write(tmp_path / "a.txt", "".join(f"{name} <b{len(name)}\n" for name in NAMES))
    options = ["columns=[video_filepath,label]", f"root={videos}", "label_field=label", "fps=5"]
    options = [word for option in options for word in ("--set", option)]
    report = command("check", path, *options, "--json", "--write-clean", tmp_path / "clean.csv")
    assert (report["samples"], report["frame_rates"], report["warnings"]) == (3, {"25": 3}, [])
    assert not [key for key in report if "token" in key or "transcript" in key]
    assert loaded(tmp_path / "clean.csv")["firsts"] == FIRSTS
    fields = "--set", "fields=[folder,frame_times]"
    command("preview", path, *options, *fields, "-o", tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert "<b>label</b> 1, &lt;b9" in page and "<b>folder</b> jump high" in page
    assert "<b>frame_times</b> [0.]" in page
