"""`make test-layout FFMPEG=PREFIX`: the core's declarations against FFmpeg's real headers.

It compiles one assertion for each field and each constant that csrc/ffmpeg.h declares.
"""

import re
import subprocess
import sys
from pathlib import Path

OURS = Path(__file__).parents[2] / "python_ops/media/video/csrc/ffmpeg.h"
THEIRS = "libavformat/avformat libavcodec/avcodec libavutil/pixdesc"


def program():
    text = re.sub(r"/\*.*?\*/", "", OURS.read_text(), flags=re.S).partition("typedef int Read")[0]
    lines = [f"#include <{name}.h>" for name in THEIRS.split()]
    lines.append(re.sub(r"\bAV\w+", r"OUR_\g<0>", text.replace("#pragma once", "")))
    holds = [f"(int64_t)OUR_{c} == (int64_t){c}" for c in re.findall(r"\bAV[A-Z_0-9]+\b", text)]
    for body, name in re.findall(r"typedef struct {(.*?)} (\w+);", text, re.S):
        for field in re.findall(r"(\w+)(?:\[\d+\])?[,;]", body):
            holds.append(f"offsetof(OUR_{name}, {field}) == offsetof({name}, {field})")
            holds.append(f"sizeof(((OUR_{name} *)0)->{field}) == sizeof((({name} *)0)->{field})")
    return "\n".join([*lines, *(f'_Static_assert({h}, "{h}");' for h in holds)]), len(holds)


if __name__ == "__main__":
    source, count = program()
    command = ["cc", "-fsyntax-only", f"-I{sys.argv[1]}/include", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    print(f"{count} offsets, sizes and constants agree")
