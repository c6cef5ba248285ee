"""Files that people send in place of an image or a clip, and what to tell them."""

import re

_PAGES = "Render each page, and send it as an image."
_CONVERT = "Convert it to PNG or JPEG."
_KINDS = (
    (rb".{0,1000}%PDF-", f"a PDF. {_PAGES}"),
    (rb"%!PS|\xc5\xd0\xd3\xc6", f"PostScript. {_PAGES}"),
    (rb"AT&TFORM", f"a DjVu document. {_PAGES}"),
    (rb"PK\x03\x04|\xd0\xcf\x11\xe0", f"an Office document or a ZIP archive. {_PAGES}"),
    (rb"\x1f\x8b", "compressed with gzip. Unpack it."),
    (rb"(?i).{0,1000}<(!doctype html|html)", "a web page. Give the address of the file itself."),
    (rb".{0,1000}<svg", f"an SVG drawing. {_CONVERT}"),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", f"a JPEG XL picture. {_CONVERT}"),
    (rb"8BPS", f"a Photoshop file. {_CONVERT}"),
    (rb".{128}DICM", f"a DICOM file. {_CONVERT}"),
    (rb"\x76\x2f\x31\x01", f"an OpenEXR picture. {_CONVERT}"),
    (rb"#EXTM3U|ffconcat|.{0,1000}<MPD", "a playlist. Send the video itself, as one file."),
    (rb"data:|iVBORw0KGg|/9j/", "base64 text: it was encoded twice."),
    (rb"\Z", "empty."),
)
_OTHER_MODALITY = {
    "image": (
        (
            rb"....ftyp(?!hei|mif|avi)|\x1a\x45\xdf\xa3|RIFF....AVI |FLV|G.{187}G.{187}G",
            "a video. Send it as one.",
        ),
    ),
    "video": (
        (rb"RIFF....WEBP.{0,4000}ANIM", "an animated WebP. Convert it to MP4."),
        (
            rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM",
            "a picture. Send it as an image.",
        ),
    ),
}


def explain(data: bytes, modality: str) -> str | None:
    """For a file that no decoder of this modality opened."""
    for start, what in (*_OTHER_MODALITY[modality], *_KINDS):
        if re.match(start, data, re.DOTALL):
            return f"it is {what}"
    return None
