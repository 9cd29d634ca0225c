"""Decodes sound and measures pictures, within limits. A small file may decode to gigabytes.

The message of each ValueError is worded to follow the name of the field.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import av
import numpy as np
from PIL import Image

from treespec.serving._media import FORMATS

# These limits apply to all the media of one request together.
MAX_PIXELS = 2**26  # in images, both before and after the processor resizes them
MAX_SOUND_SECONDS = 30 * 60  # in a chat, which holds all of its sound at once
MAX_FRAME_PIXELS = 2**28  # in the frames that are taken from videos
MAX_VIDEO_PIXELS = 2**36  # in all their frames
VIDEO_FRAMES = 32  # Without a limit, some processors would load every frame.
SAMPLE_RATES, MAX_CHANNELS = range(4_000, 384_001), 8


class Decoder:
    """Decodes the media of one request, and enforces the limits on their total."""

    def __init__(self, most_seconds: int = MAX_SOUND_SECONDS) -> None:
        self._most_seconds, self._seconds = most_seconds, 0.0
        self._pixels = self._frame_pixels = self._video_pixels = 0

    def sound(self, data: bytes, rate: int) -> Iterator[np.ndarray]:
        """Yields the sound piece by piece, in one channel at `rate` samples a second."""
        with _opened(data, "audio") as (container, stream):
            self._check_seconds(self._seconds + (container.duration or 0) / av.time_base)
            resampler = av.AudioResampler("fltp", rate=rate)
            for frame in container.decode(stream):
                if frame.sample_rate not in SAMPLE_RATES or frame.layout.nb_channels > MAX_CHANNELS:
                    raise ValueError(
                        f"must have {SAMPLE_RATES[0]} to {SAMPLE_RATES[-1]} samples a second, "
                        f"in at most {MAX_CHANNELS} channels"
                    )
                self._seconds += frame.samples / frame.sample_rate
                self._check_seconds(self._seconds)
                yield from (each.to_ndarray().mean(0) for each in resampler.resample(frame))
            yield from (each.to_ndarray().mean(0) for each in resampler.resample(None))

    def check_image(self, data: bytes, image_processor: Any) -> None:
        """Counts the image's pixels from its header, at the largest that it will be."""
        try:
            with Image.open(BytesIO(data), formats=[*map(str.upper, FORMATS["image"])]) as image:
                short, long = sorted(image.size)
        except Exception as error:  # Pillow's plug-ins raise errors of many kinds.
            raise ValueError(f"is not an image that can be read: {error}") from None
        sizes, size = [short * long], getattr(image_processor, "size", None) or {}
        if size.get("shortest_edge") and not size.get("longest_edge"):
            sizes.append(size["shortest_edge"] ** 2 * long // max(1, short))
        if hasattr(image_processor, "pad_to_square") and getattr(image_processor, "do_pad", True):
            sizes.append(long**2)
        self._pixels += max(sizes)
        if self._pixels > MAX_PIXELS:
            raise ValueError(
                f"exceeds the limit of {MAX_PIXELS} pixels per request, before or after its resize"
            )

    def check_video(self, data: bytes) -> None:
        """Counts the video's pixels. Only key frames are decoded, as only they set a new size."""
        with _opened(data, "video") as (container, stream):
            codec, frames, earlier = stream.codec_context, 0, self._frame_pixels
            codec.options, largest = {"max_pixels": str(MAX_PIXELS)}, codec.width * codec.height
            for packet in container.demux(stream):
                frames += bool(packet.size)
                for frame in codec.decode(packet) if packet.is_keyframe or not packet.size else ():
                    largest = max(largest, frame.width * frame.height)
                self._video_pixels += largest
                self._frame_pixels = earlier + min(frames, VIDEO_FRAMES) * largest
                if self._frame_pixels > MAX_FRAME_PIXELS or self._video_pixels > MAX_VIDEO_PIXELS:
                    raise ValueError(
                        f"exceeds the limit of {MAX_VIDEO_PIXELS} pixels of video per request, or "
                        f"of {MAX_FRAME_PIXELS} in the {VIDEO_FRAMES} frames that are read of each"
                    )

    def _check_seconds(self, seconds: float) -> None:
        if seconds > self._most_seconds:
            raise ValueError(f"exceeds the limit of {self._most_seconds} seconds of sound")


@contextmanager
def _opened(data: bytes, kind: str) -> Iterator[tuple[Any, Any]]:
    """Yields the container and its first stream of that kind."""
    options = {"format_whitelist": ",".join({*FORMATS["audio"], *FORMATS["video"]})}
    try:
        with av.open(BytesIO(data), "r", container_options=options) as file:
            if not (streams := getattr(file.streams, kind)) or streams[0].codec_context is None:
                raise ValueError(f"has no {kind} that can be read")
            yield file, streams[0]
    except av.FFmpegError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
