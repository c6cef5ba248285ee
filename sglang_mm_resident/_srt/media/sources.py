"""A request's images and clips as the client gave them, and their bytes."""

import hashlib
import math
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

from PIL import Image
from sglang.srt.multimodal.cache import parse_content_hash, snapshot_media

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt import compat
from sglang_mm_resident._vision.options import NAMES

_PICTURES = (str, bytes, Image.Image)


@dataclass(slots=True)
class Source:
    modality: str
    index: int
    # A URL, a path, base64, bytes, a Pillow image, a clip's list of those, or something for stock.
    data: Any
    claimed: str | None = None  # its hash, by the client's word
    options: tuple[Any, ...] = ()  # the last wins
    wants_sound: bool = False

    @property
    def name(self) -> str:
        return f"{self.modality}_data[{self.index}]"

    @property
    def files(self) -> list[Any]:
        is_frames = self.modality == "video" and isinstance(self.data, list)
        return self.data if is_frames else [self.data]

    @property
    def is_file(self) -> bool:
        return all(isinstance(file, _PICTURES) for file in self.files)

    @property
    def is_remote(self) -> bool:
        return any(isinstance(f, str) and f.startswith(("http://", "https://")) for f in self.files)

    @property
    def inline_bytes(self) -> float:
        """Of an image that came in the request. Reading anything else may take any time."""
        data = self.data
        inline = isinstance(data, bytes) or (isinstance(data, str) and data.startswith("data:"))
        return len(data) if inline and self.modality == "image" and not self.claimed else math.inf

    def read(self, most_bytes: int) -> tuple[Any, str, int]:
        """Its content, digest and size. Blocks, under SGLang's rules for URLs and paths."""
        if self.modality == "image":
            data, digest, size = _read_picture(self.data, self.claimed)
        elif isinstance(self.data, list):
            data, digest, size = [], "frames", 0
            for file in self.data:
                frame, own_digest, own_size = _read_picture(file, None)
                data.append(frame)
                digest, size = digest + own_digest, size + own_size
                if size > most_bytes:
                    raise Refusal("limit", f"its frames exceed {most_bytes >> 20:,} MiB.")
            _require_hash("none, as it is a list", self.claimed)
        else:
            data = compat.video_bytes(self.data)
            digest, size = f"sha256:{hashlib.sha256(data).hexdigest()}", len(data)
            _require_hash(digest, self.claimed)
        return data, digest, size


def _read_picture(file: Any, claimed: str | None) -> tuple[Any, str, int]:
    snapshot = snapshot_media(file)
    data, digest = snapshot.data, snapshot.content_digest
    _require_hash(digest, claimed)
    if isinstance(data, Image.Image):
        # Such as its orientation, which SGLang's digest leaves out.
        return data, digest + repr(data.info), 0
    return data, digest, len(data)


def _require_hash(digest: str, claimed: str | None) -> None:
    if claimed and parse_content_hash(claimed) != digest:
        raise Refusal("media", f"its hash is {digest}, not {claimed}.")


def of_request(images: Any, request: Any, chat: Any = None) -> list[Source]:
    """`chat` is the request's JSON, since SGLang's schema and templates drop most of each part."""
    hashes = dict(enumerate(getattr(request, "mm_content_hashes", None) or ()))
    parts, found = _chat_parts(chat), []
    for modality, entries in (("image", images), ("video", getattr(request, "video_data", None))):
        for index, entry in enumerate(entries or ()):
            if entry is None:
                continue
            fields = _fields(entry)
            # By URL, since a template may reorder or drop messages.
            waiting = isinstance(url := fields["url"], str) and parts and parts[modality, url]
            claimed = hashes.get(index) if modality == "image" else None
            found.append(_source(modality, index, fields, waiting and waiting.popleft(), claimed))
    return found


def _fields(entry: Any) -> dict[str, Any]:
    if isinstance(entry, Mapping) and "format" not in entry:
        return {"url": "" if entry.get("content_hash") else None, **entry}
    return vars(entry) if is_dataclass(entry) and hasattr(entry, "url") else {"url": entry}


def _source(modality: str, index: int, fields: Any, part: Any, claimed: str | None) -> Source:
    nested = fields.get("preprocess_kwargs")
    if part:  # SGLang has parsed some of its plain fields, and calls those `preprocess_kwargs`
        fields, nested = part | (nested or {}), part.get("preprocess_kwargs")
    plain = {name: value for name, value in fields.items() if name in NAMES}
    source = Source(modality, index, fields["url"], claimed or fields.get("content_hash"))
    source.options, source.wants_sound = (nested, plain), bool(fields.get("use_audio"))
    if isinstance(source.data, str) and source.data.startswith("sha256:"):
        source.data, source.claimed = "", source.data
    elif isinstance(source.data, list | tuple) and modality == "video":
        # GLM's processor takes decoded frames with their times, which we leave to it.
        source.data = [f if _is_timed(f) else _fields(f)["url"] for f in source.data]
    if not source.files or any(file is None or isinstance(file, list) for file in source.files):
        form = "a file, or a list of frames" if modality == "video" else "one file"
        raise Refusal("media", f"{source.name} must be {form}: a URL, a path or base64.")
    return source


def _is_timed(frame: Any) -> bool:
    return isinstance(frame, Mapping) and "frame_image" in frame


def _chat_parts(body: Any) -> defaultdict[tuple[str, Any], deque[Any]]:
    parts: defaultdict[tuple[str, Any], deque[Any]] = defaultdict(deque)
    for message in body["messages"] if body else ():
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            modality = str(part.get("type")).removesuffix("_url") if isinstance(part, dict) else ""
            if modality in ("image", "video") and (given := part.get(f"{modality}_url")):
                given = given if isinstance(given, dict) else {"url": given}
                parts[modality, given.get("url")].append(given)
    return parts
