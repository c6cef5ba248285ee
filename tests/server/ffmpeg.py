"""Clips for stock SGLang and for us."""

import atexit
import base64
import functools
import os
import re
import shutil
import tempfile
from importlib.metadata import files
from pathlib import Path

import numpy as np

from bench.harness.prompts import Image, Video


@functools.cache
def library_env():
    """Links PyAV's FFmpeg under the names that torchcodec seeks, so no system package is needed."""
    directory = Path(tempfile.mkdtemp())  # One for all tests, so that they share a warm start.
    atexit.register(shutil.rmtree, directory)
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
        # Only here, so that a machine without PyAV can still use the frames.
        from tests.vision.recording import record

        movie = record(np.stack(self.pixels()), "mov", "png", "rgb24", rate=self.fps)
        return "data:video/quicktime;base64," + base64.b64encode(movie).decode()
