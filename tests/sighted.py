"""A vision model that needs no torch, and media whose right caption is known: it names their shades."""

import io
import json
import signal
from contextlib import suppress
from types import SimpleNamespace

from PIL import Image

from recaption.media import Video
from recaption.rewrite import Completion
from tests.fakes import Crash, FakeGenerator, Folder, make_model, run_command

SEEN = "fake-vlm"
MUTE, LOOPS_AT_FIRST, RAMBLES, UNPREPARABLE = range(101, 105)


def picture(shade, kind="PNG", size=(8, 8)):
    Image.new("RGB", size, (shade, 0, 0)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def video(*shades):
    """Lossless, a frame a shade."""
    import av

    with av.open(file := io.BytesIO(), "w", format="matroska") as container:
        stream = container.add_stream("ffv1", rate=10, width=16, height=16, pix_fmt="bgr0")
        for shade in (*shades, None):
            frame = shade is not None and av.VideoFrame.from_image(Image.new("RGB", (16, 16), (shade, 0, 0)))
            container.mux(stream.encode(frame or None))
    return file.getvalue()


def described(*shades):
    return f"Red of {' then '.join(map(str, shades))}."


class FakeSighted(FakeGenerator):
    def __init__(self, fitting_frames=None, nbytes=100, **options):
        super().__init__(**options)
        self.fitting_frames, self.nbytes, self.prepared = fitting_frames, nbytes, []

    @property
    def seen(self):
        return sorted(request.messages[-1].media[0].shades for request in self.requests)

    def prepare(self, media):
        frames = media.frames if isinstance(media, Video) else [media]
        shades = tuple(frame.getpixel((0, 0))[0] for frame in frames)
        if UNPREPARABLE in shades:
            raise ValueError("too thin")
        self.prepared.append(shades)
        return SimpleNamespace(shades=shades, nbytes=self.nbytes)

    def most_frames(self, request):
        return self.fitting_frames

    def _answer(self, key, request):
        question = request.messages[-1]
        shades = question.media[0].shades
        if MUTE in shades:
            return Completion(key, " ", "stop")
        if LOOPS_AT_FIRST in shades and not request.temperature:
            return Completion(key, "A red wall, " + "a red door, " * 9 + "and more.", "stop")
        start = question.content.removeprefix("Start with ") if question.content.startswith("Start") else ""
        text = start + described(*shades) + (f" Draw {request.seed}." if request.temperature else "")
        return Completion(key, f" {text}", "length" if RAMBLES in shades else "stop")


def interrupted_after(rows, kill=False):
    """A model that is stopped by a signal, or dies, once it has answered that many rows."""

    def on_poll(step):
        if step == rows + 1:
            if kill:
                raise Crash
            signal.raise_signal(signal.SIGTERM)

    return FakeSighted(per_step=1, on_poll=on_poll)


class Gallery(Folder):
    """A folder of pictures, videos or tars."""

    def __init__(self, root):
        super().__init__(root)
        self.vision_model = make_model(root / SEEN)
        (self.vision_model / "config.json").write_text('{"model_type": "llava"}')

    def put(self, files):
        """A number stands for a picture of that shade."""
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(picture(content) if isinstance(content, int) else content)

    def caption(self, *args, generator=None):
        place = () if "--video-dir" in args else ("--data_path", self.path)
        usual = ("caption", *place, "--model", self.vision_model)
        return run_command(*usual, *args, generator=generator or FakeSighted())

    def die_captioning(self, rows, *args):
        with suppress(Crash):
            self.caption(*args, generator=interrupted_after(rows, kill=True))
            raise AssertionError("the run ended before it could crash")

    def captions(self, field=SEEN, place=None):
        """From all the JSON files, none of which may have another's key."""
        rows = [
            row
            for path in sorted((place or self.path).glob("*.json"))
            for row in json.loads(path.read_bytes()).items()
        ]
        assert len(dict(rows)) == len(rows)
        return {key: row[field] for key, row in rows if field in row}

    def reasons(self):
        return {key: row["reason"] for key, row in self.failures().items()}
