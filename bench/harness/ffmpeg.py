"""SGLang decodes video with torchcodec, which looks for FFmpeg's libraries by their usual names."""

import os
import re
from importlib.metadata import files
from pathlib import Path


def library_env(directory: Path) -> dict[str, str]:
    """Link PyAV's copies under those names, so that no system package is needed."""
    for path in files("av") or ():
        if found := re.fullmatch(r"(lib(?:av|sw)\w+)-\w+(\.so\.\d+)[.\d]*", path.name):
            (directory / "".join(found.groups())).symlink_to(libraries := Path(path.locate()))
    search = [str(directory), str(libraries.parent), os.environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, search))}
