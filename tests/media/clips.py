"""Clips whose every frame shows its own number, and a plain full decode to compare with."""

import io
from fractions import Fraction

import av
import numpy as np

WIDTH, HEIGHT, BITS = 96, 48, 12


def numbered(number):
    """Bars that spell the number, over a pattern that moves, so that frames depend on each other."""
    pixels = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    pixels[:] = (127 + 100 * np.sin((np.arange(WIDTH) + number) / 5))[:, None] * [1, 0.6, 0.3]
    pixels[:16] = np.repeat(255 * (number >> np.arange(BITS) & 1), WIDTH // BITS)[:, None]
    return pixels


def numbers(pictures):
    bars = (np.asarray(each)[8, 4 :: WIDTH // BITS, 1] > 127 for each in pictures)
    return [int(bar @ (1 << np.arange(BITS))) for bar in bars]


def encode(frames, container="mp4", codec="libx264", *, times=None, rate=30, setup=None, mux=None, **options):
    """`frames` is a count of numbered ones, or arrays. `setup` is given the file and the stream."""
    frames = [numbered(number) for number in range(frames)] if isinstance(frames, int) else frames
    with av.open(data := io.BytesIO(), "w", container, container_options=mux) as file:
        layout = options.pop("pix_fmt", "yuv420p")
        stream = file.add_stream(codec, rate, {name: str(value) for name, value in options.items()})
        (stream.height, stream.width), stream.pix_fmt, stream.thread_count = frames[0].shape[:2], layout, 1
        if setup:
            setup(file, stream)
        for time, pixels in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgba" if pixels.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return data.getvalue()


def decode_all(data):
    frames = []
    with av.open(io.BytesIO(data)) as file:
        file.streams.video[0].thread_count = 1
        for packet in file.demux(video=0):
            try:
                frames += (frame.to_ndarray(format="rgb24", threads=1) for frame in packet.decode())
            except av.InvalidDataError:
                continue
    return frames


def spaced(items, count):
    return [items[step * (len(items) - 1) // (count - 1)] for step in range(count)]
