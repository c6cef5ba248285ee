"""A request's images and clips as the client gave them, and their bytes."""

import functools
import hashlib
import math
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image
from sglang.srt.multimodal.cache import parse_content_hash, snapshot_media

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt import compat


@dataclass(slots=True)
class Source:
    modality: str
    index: int
    data: Any  # a URL, a path, base64, bytes, a Pillow image, or something for stock
    claimed: str | None  # its hash, by the client's word
    options: Any

    @property
    def name(self) -> str:
        return f"{self.modality}_data[{self.index}]"

    @property
    def is_file(self) -> bool:
        kinds = (str, bytes, Image.Image) if self.modality == "image" else (str, bytes)
        return isinstance(self.data, kinds)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.data, str) and self.data.startswith(("http://", "https://"))

    @property
    def inline_bytes(self) -> float:
        """Of an image that came in the request. Reading anything else may take any time."""
        data = self.data
        inline = isinstance(data, bytes) or (isinstance(data, str) and data.startswith("data:"))
        return len(data) if inline and self.modality == "image" and not self.claimed else math.inf

    def read(self) -> tuple[Any, str]:
        """Its content, with a digest. Blocks, under SGLang's rules for URLs and paths."""
        if self.modality == "video":
            data = compat.video_bytes(self.data)
            digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        else:
            snapshot = snapshot_media(self.data)
            data, digest = snapshot.data, snapshot.content_digest
        if self.claimed and parse_content_hash(self.claimed) != digest:
            raise Refusal("media", f"its hash is {digest}, not {self.claimed}.")
        if isinstance(data, Image.Image):
            digest += repr(data.info)  # such as its orientation, which SGLang's digest leaves out
        return data, digest


def of_request(images: Any, request: Any) -> list[Source]:
    hashes = dict(enumerate(getattr(request, "mm_content_hashes", None) or ()))
    videos = getattr(request, "video_data", None)
    return [
        _source(modality, index, entry, hashes.get(index) if modality == "image" else None)
        for modality, entries in (("image", images), ("video", videos))
        for index, entry in enumerate(entries or ())
        if entry is not None
    ]


def _source(modality: str, index: int, entry: Any, claimed: str | None) -> Source:
    data, options = entry, None
    if not isinstance(entry, str | bytes):
        own: Any = entry.get if isinstance(entry, Mapping) else functools.partial(getattr, entry)
        claimed, options = claimed or own("content_hash", None), own("preprocess_kwargs", None)
        if not (isinstance(entry, Mapping) and "format" in entry):
            data = own("url", "" if claimed else entry)
    if isinstance(data, str) and data.startswith("sha256:"):
        data, claimed = "", data
    return Source(modality, index, data, claimed, options)


def add_chat_options(sources: list[Source], body: Any) -> None:
    """SGLang's schema for chat drops each part's `preprocess_kwargs`, so read the JSON."""
    parts = [
        given
        for message in body["messages"]
        if isinstance(content := message.get("content"), list)
        for part in content
        if isinstance(part, dict) and (given := part.get("image_url") or part.get("video_url"))
    ]
    if not any(isinstance(part, dict) and part.get("preprocess_kwargs") for part in parts):
        return
    # By URL, since a template may reorder or drop messages.
    options: defaultdict[Any, deque[Any]] = defaultdict(deque)
    for part in parts:
        part = part if isinstance(part, dict) else {"url": part}
        options[part.get("url") or part.get("content_hash")].append(part.get("preprocess_kwargs"))
    for source in sources:
        if (waiting := options[source.data or source.claimed]) and (own := waiting.popleft()):
            source.options = (source.options or {}) | own if isinstance(own, dict) else own
