"""Clips for stock SGLang and for us."""

import base64
import io
import os
import re
from importlib.metadata import files
from pathlib import Path

from bench.harness.prompts import Image, Video


def library_env(directory):
    """Links PyAV's FFmpeg under the names that torchcodec seeks, so no system package is needed."""
    for path in files("av") or ():
        if found := re.fullmatch(r"(lib(?:av|sw)\w+)-\w+(\.so\.\d+)[.\d]*", path.name):
            (directory / "".join(found.groups())).symlink_to(libraries := Path(path.locate()))
    search = [str(directory), str(libraries.parent), os.environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, search))}


class Clip(Video):
    """In a lossless movie: a GIF cannot hold every rate, and merges equal frames."""

    def pixels(self):
        return [Image(self.width, self.height, seed).pixels() for seed in range(self.frames)]

    def url(self):
        import av  # only here, so that a machine without it can still use the frames

        with av.open(file := io.BytesIO(), "w", format="mov") as container:
            stream = container.add_stream("png", self.fps)
            stream.width, stream.height, stream.pix_fmt = self.width, self.height, "rgb24"
            for frame in (*map(av.VideoFrame.from_image, self.pixels()), None):
                container.mux(stream.encode(frame))
        return "data:video/quicktime;base64," + base64.b64encode(file.getvalue()).decode()
