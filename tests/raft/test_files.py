import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageOps

from serving.errors import ServingError
from serving.flow.formats import read_flow, to_colours, write_flow
from serving.flow.frames import to_rgb

FLOWS = arrays(
    np.float32,
    st.tuples(st.integers(1, 5), st.integers(1, 5), st.just(2)),
    elements=st.floats(-511, 511, width=32),
)


@settings(max_examples=20)
@given(FLOWS, st.sampled_from([("a.flo", None, 0), ("a.NPY", None, 0), ("a.png", "kitti", 1 / 128)]))
def test_flow_comes_back_from_each_format(tmp_path_factory, flow, case):
    name, format, tolerance = case
    flow[1:2, 0] = np.nan
    path = tmp_path_factory.getbasetemp() / name
    write_flow(path, flow, format)
    np.testing.assert_allclose(read_flow(path), flow, rtol=0, atol=tolerance)


def test_opencv_reads_our_files(tmp_path):
    flow = np.float32([[[1, -2], [3, 4], [5, 6]]])
    write_flow(tmp_path / "a.flo", flow)
    np.testing.assert_array_equal(cv2.readOpticalFlow(str(tmp_path / "a.flo")), flow)
    write_flow(tmp_path / "a.png", flow, "kitti")
    assert cv2.imread(tmp_path / "a.png", cv2.IMREAD_UNCHANGED)[0, 0].tolist() == [1, 32768 - 128, 32768 + 64]


def test_kitti_refuses_motion_that_it_cannot_hold(tmp_path):
    with pytest.raises(ServingError, match="512 pixels"):
        write_flow(tmp_path / "a.png", np.full((1, 1, 2), 512.0), "kitti")
    assert not any(tmp_path.iterdir())


def test_the_colour_wheel(tmp_path):
    flow = np.float32([[[0, 0], [4, 0], [2, 0], [np.nan, 0]]])
    expected = [[[255, 255, 255], [255, 0, 0], [255, 127, 127], [0, 0, 0]]]
    write_flow(tmp_path / "a.png", flow)
    np.testing.assert_allclose(to_rgb(tmp_path / "a.png"), expected, atol=1)
    assert to_colours(flow, max_flow=8)[0, 1].tolist() == [255, 127, 127]


@pytest.mark.parametrize("name", ["a.flo", "a.npy", "a.png"])
@pytest.mark.parametrize("keep", [0, 6, -20])
def test_a_cut_flow_file_is_refused(tmp_path, name, keep):
    path = tmp_path / name
    write_flow(path, np.ones((4, 5, 2), "f"), "kitti" if name == "a.png" else None)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ServingError, match="Cannot read flow"):
        read_flow(path)


def test_a_picture_is_not_taken_for_kitti_truth(tmp_path):
    write_flow(tmp_path / "a.png", np.ones((4, 5, 2), "f"))
    with pytest.raises(ServingError, match="8 bits"):
        read_flow(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("name", "stored", "rgb"),
    [
        ("grey.png", np.uint8([7]), [7, 7, 7]),
        ("alpha.png", np.uint8([3, 2, 1, 0]), [1, 2, 3]),
        ("deep grey.png", np.uint16([1000]), [1000 / 257] * 3),
        ("deep é.png", np.uint16([65535, 300, 1, 9]), [1 / 257, 300 / 257, 255]),
        ("deep.tif", np.uint16([65535, 300, 1]), [1 / 257, 300 / 257, 255]),
        ("chairs.ppm", np.uint8([3, 2, 1]), [1, 2, 3]),
    ],
)
def test_images_keep_their_depth_and_channel_order(tmp_path, name, stored, rgb):
    (tmp_path / name).write_bytes(cv2.imencode(name[-4:], np.tile(stored, (2, 3, 1)))[1])
    np.testing.assert_allclose(to_rgb(tmp_path / name), np.tile(rgb, (2, 3, 1)), rtol=1e-6)


def test_a_photo_is_turned_upright_and_a_cut_one_is_refused(tmp_path):
    exif, path = Image.Exif(), tmp_path / "a.jpg"
    exif[0x0112] = 6
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 90, 3), np.uint8)).save(path, exif=exif)
    assert to_rgb(path).shape == (90, 40, 3)
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(ServingError, match="damaged"):
        to_rgb(path)


PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3))
GREY = PIXELS[..., [0, 0, 0]]


@pytest.mark.parametrize(("dtype", "scale"), [("uint8", 1), ("uint16", 257), ("float32", 1)])
def test_tiff_in_any_layout(tmp_path, dtype, scale):
    path, stored = tmp_path / "frame.tif", (PIXELS * scale).astype(dtype)
    for image, options, wanted in [
        (stored.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, PIXELS),
        (np.dstack([stored, stored[..., 0]]), {"photometric": "rgb", "extrasamples": ["unassalpha"]}, PIXELS),
        (stored[..., 0], {"compression": "lzw"}, GREY),
        *([(stored[..., 0], {"photometric": "miniswhite"}, 255 - GREY)] if dtype != "float32" else []),
    ]:
        tifffile.imwrite(path, image, **options)
        np.testing.assert_array_equal(to_rgb(path), wanted)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(ServingError, match="damaged"):
        to_rgb(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_upright_as_pillow_turns_it(tmp_path, orientation):
    tifffile.imwrite(path := tmp_path / "a.tif", PIXELS.astype("u1"), extratags=[(274, 3, 1, orientation)])
    with Image.open(path) as image:
        np.testing.assert_array_equal(to_rgb(path), np.asarray(ImageOps.exif_transpose(image)))


@pytest.mark.parametrize("white", [15, 255, 1023, 65535])
@pytest.mark.parametrize("kind", ["P2", "P5"])
def test_white_in_a_pgm_is_its_maxval(tmp_path, kind, white):
    values = np.array([0, white // 3, white], ">u2" if white > 255 else "u1")
    body = values.tobytes() if kind == "P5" else " ".join(map(str, values)).encode() + b"\n"
    (path := tmp_path / "frame.pgm").write_bytes(f"{kind}\n# 1 2 3\n3 1\n{white}\n".encode() + body)
    np.testing.assert_allclose(to_rgb(path)[0, :, 1], [0, 85, 255], atol=0.01)
