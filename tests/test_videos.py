"""Which frames are taken from lists and files, and which files are refused."""

import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from model_executor.processors import images, videos
from model_executor.processors.videos import Sampling, read_video
from model_executor.types.errors import RequestError

SAMPLING = Sampling(fps=2, min_frames=16, max_frames=180)


def write_video(path: Path, count: int, codec: str = "libx264", rotation: int = 0) -> Path:
    """48x32 at 10 frames a second. Frame i is grey level 2i, but for a white corner at the top left."""
    av = pytest.importorskip("av")
    with av.open(path, "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as container:
        stream = container.add_stream(codec, rate=10, width=48, height=32)
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(count):
            pixels = np.full((32, 48, 3), 2 * index, np.uint8)
            pixels[:8, :8] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("total", "rate", "count"), [(5, 30, 5), (60, 30, 16), (900, 30, 60), (9000, 30, 180), (40, None, 40)]
)
def test_two_frames_a_second_within_the_limits(total: int, rate: float | None, count: int) -> None:
    assert SAMPLING.pick(total, rate) == torch.arange(0, total, total / count).int().tolist()


def test_rounding_never_adds_a_frame() -> None:
    assert {len(SAMPLING.pick(total, None)) for total in range(180, 3000)} == {180}


def test_lists_and_arrays_keep_their_frames() -> None:
    array = np.random.default_rng(0).integers(0, 256, (5, 3, 7, 3), dtype=np.uint8)
    for source in (array, torch.from_numpy(array), [Image.fromarray(frame) for frame in array]):
        frames, times = zip(*read_video(source, SAMPLING), strict=True)
        assert np.array_equal(np.stack(frames), array)
        assert times == tuple(index / 24 for index in range(5))


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.ts", "libx264"), ("a.avi", "mpeg4")]
)
def test_a_file_is_sampled_by_time(tmp_path: Path, name: str, codec: str) -> None:
    path = write_video(tmp_path / name, 100, codec)
    for source in (path, path.read_bytes()):
        frames, times = zip(*read_video(source, SAMPLING), strict=True)
        assert times == pytest.approx(np.arange(20) / 2)
        assert [np.array(frame)[24, 40, 1] for frame in frames] == pytest.approx(np.arange(20) * 10, abs=4)


def test_a_phone_video_comes_upright(tmp_path: Path) -> None:
    frame, _ = next(read_video(write_video(tmp_path / "a.mp4", 2, rotation=-90), SAMPLING))
    assert frame.size == (32, 48) and np.array(frame)[2, -2, 0] > 200


def test_frames_are_not_kept(tmp_path: Path) -> None:
    reader = read_video(write_video(tmp_path / "a.mp4", 40), SAMPLING)
    first = weakref.ref(next(reader)[0])
    next(reader)
    assert first() is None


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_truncated_file_is_refused(tmp_path: Path, name: str) -> None:
    data = write_video(tmp_path / name, 100, "mpeg4").read_bytes()
    for share in (0.1, 0.5, 0.7):
        with pytest.raises(RequestError, match=r"truncated|cannot be decoded|no frames"):
            list(read_video(data[: int(len(data) * share)], SAMPLING))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{folder}/a.ts\n#EXT-X-ENDLIST\n"),
        ("list.ffconcat", "ffconcat version 1.0\nfile a.ts\n"),
    ],
)
def test_playlists_are_not_followed(tmp_path: Path, name: str, text: str) -> None:
    write_video(tmp_path / "a.ts", 10)
    (tmp_path / name).write_text(text.format(folder=tmp_path))
    with pytest.raises(RequestError, match="playlists are not followed"):
        list(read_video(tmp_path / name, SAMPLING))


def test_hard_caps(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    path = write_video(tmp_path / "a.mp4", 20)
    monkeypatch.setattr(videos, "MAX_TOTAL_PIXELS", 20 * 48 * 32 - 1)
    with pytest.raises(RequestError, match="30,719 pixels in all"):
        next(read_video(path, SAMPLING))
    monkeypatch.undo()
    monkeypatch.setattr(videos, "MAX_FRAMES", 19)
    with pytest.raises(RequestError, match="hard cap of 19 frames"):
        list(read_video(path, SAMPLING))
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(RequestError, match="48x32 pixels, past the hard cap"):
        list(read_video(path, SAMPLING))


def test_without_the_decoder_the_error_names_the_extra(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(RequestError, match=r"model-executor\[video\]"):
        list(read_video(b"", SAMPLING))


@pytest.mark.parametrize(
    ("source", "cause"),
    [([], "no frames"), (Image.new("RGB", (4, 4)), "not Image"), (np.zeros((2, 4, 4, 3)), "uint8"), ([7], "not int")],
)
def test_bad_frames_name_the_cause(source: object, cause: str) -> None:
    with pytest.raises(RequestError, match=cause):
        list(read_video(source, SAMPLING))
