"""SGLang decodes video with torchcodec, which looks for FFmpeg's libraries by their usual names."""

import os
import re
from importlib.metadata import files


def library_env(directory):
    """Link PyAV's copies under those names, so that the tests need no system package."""
    for path in files("av"):
        if found := re.fullmatch(r"(lib(?:av|sw)\w+)-\w+(\.so\.\d+)[.\d]*", path.name):
            (directory / "".join(found.groups())).symlink_to(libraries := path.locate())
    search = [str(directory), str(libraries.parent), os.environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, search))}
