"""A video file's picture stream, opened so that FFmpeg can reach nothing but that file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO, TypeAlias

import av
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from recaption.media.errors import MediaError
from recaption.media.kinds import MAX_PIXELS, check_pixels

Packet: TypeAlias = "av.Packet[VideoStream]"

# Containers that hold their own data. Playlists, concat scripts and picture sequences are not among them.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dv,rm,gif,apng,ivf,yuv4mpegpipe,h264,hevc,m4v,mpegvideo"
)
_CONFINED = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_LIMITED = {"max_pixels": str(MAX_PIXELS)}
_STILLS = Disposition.attached_pic | Disposition.timed_thumbnails


@dataclass(frozen=True)
class Clip:
    container: InputContainer
    stream: VideoStream

    def packets(self) -> Iterator[Packet]:
        """From the present position to the end, or to where the file is cut off."""
        with suppress(av.FFmpegError, IndexError):  # PyAV's, at the end, if a stream appeared on the way.
            for packet in self.container.demux(self.stream):
                if packet.size:  # An empty one would tell the decoder that the stream has ended.
                    yield packet


@contextmanager
def open_clip(file: BinaryIO) -> Iterator[Clip]:
    file.seek(0)
    try:
        container = av.open(
            _Nameless(file), "r", options=_LIMITED, container_options=_CONFINED, metadata_errors="replace"
        )
    except av.FFmpegError as error:
        message = f"not a video in a container that is read, or one without its header ({error.strerror})"
        raise MediaError("broken_media", message) from error
    with container:
        stream = _main_stream(container)
        for other in container.streams:
            if other is not stream:
                other.discard = Discard.all
        check_pixels(stream.width, stream.height)
        stream.codec_context.options = dict(_LIMITED)  # The size may change in mid-stream.
        stream.codec_context.thread_count = 1  # Callers decode several clips at once.
        yield Clip(container, stream)


def _main_stream(container: InputContainer) -> VideoStream:
    moving = [stream for stream in container.streams.video if not stream.disposition & _STILLS]
    if not moving:
        raise MediaError("no_frames", "the file has no video stream")
    readable = [stream for stream in moving if stream.codec_context]
    if not readable:
        raise MediaError("unsupported_media", "FFmpeg has no decoder for the video's codec")
    return max(readable, key=lambda s: (bool(s.disposition & Disposition.default), s.width * s.height))


class _Nameless:
    """Hides the file's name, so that only its content decides the format."""

    def __init__(self, file: BinaryIO) -> None:
        self.read, self.tell, self._seek = file.read, file.tell, file.seek

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._seek(offset, whence)
        except (OSError, OverflowError, ValueError):  # A damaged index can point anywhere.
            return -1
