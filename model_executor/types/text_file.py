"""Text files as editors and shells save them."""

import codecs
import re


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, drop a byte order mark, and end lines with "\\n". Raises `UnicodeError`."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):  # first: its mark starts like UTF-16's
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:  # UTF-16 without a mark: an ASCII character has a zero byte beside it
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    return re.sub(r"\r\n?", "\n", data.decode(encoding))
