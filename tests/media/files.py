"""Pictures as the bytes of files."""

import io
import struct
import zlib


def saved(image, format="PNG", **options):
    image.save(data := io.BytesIO(), format, **options)
    return data.getvalue()


def png(width, height, depth, kind, rows=b"", **chunks):
    """Written by hand, for what Pillow does not write."""
    parts = {"IHDR": struct.pack(">IIBB3x", width, height, depth, kind), **chunks}
    data = b"\x89PNG\r\n\x1a\n"
    for name, body in (parts | {"IDAT": zlib.compress(b"\0" + rows), "IEND": b""}).items():
        data += struct.pack(">I", len(body)) + name.encode() + body
        data += struct.pack(">I", zlib.crc32(name.encode() + body))
    return data
