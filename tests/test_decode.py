import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from vitda.data.decode import UnreadableImageError, decode_file, decode_object

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]


@pytest.fixture(params=["file", "PIL image"])
def decode(request):
    """Decode a path to an array, through each of the two ways in."""

    def read(path):
        if request.param == "file":
            image = decode_file(str(path))
        else:
            with Image.open(path) as opened:
                image = decode_object(opened, str(path))
        assert image.mode == "RGB"
        return np.asarray(image).astype(int)

    return read


def save(image, path, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def write_png(path, width, height, bits, colour_type, rows):
    """Write the PNG files that Pillow can't."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND",
    ]
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.png", {}),
        ("a.BMP", {}),
        ("a.tiff", {}),
        ("a.ppm", {}),
        ("a.gif", {}),
        ("a.webp", {"lossless": True}),
        ("really_a_png.jpg", {"format": "PNG"}),
    ],
)
def test_lossless_formats_give_back_their_pixels(tmp_path, decode, name, options):
    assert np.array_equal(decode(save(PIXELS, tmp_path / name, **options)), PIXELS)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("8.png", GREY),
        ("16.png", GREY.astype(np.uint16) * 257),
        ("16.tif", GREY.astype(np.uint16) * 257),
        ("16_big_endian.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("float.tif", GREY.astype(np.float32) / 255),
    ],
)
def test_greyscale_of_any_depth_equals_its_8_bit_form(tmp_path, decode, name, values):
    assert np.array_equal(decode(save(values, tmp_path / name)), np.dstack([GREY] * 3))


def test_16_bit_colour_equals_its_8_bit_form(tmp_path, decode):
    rows = [row.tobytes() for row in (PIXELS.astype(np.uint16) * 257).astype(">u2")]
    assert np.array_equal(decode(write_png(tmp_path / "a.png", 10, 6, 16, 2, rows)), PIXELS)


@pytest.mark.parametrize("value", [np.float32(2), np.float32("nan"), np.int32(-1), np.int32(70_000)])
def test_values_with_no_agreed_white_are_refused(tmp_path, decode, value):
    with pytest.raises(UnreadableImageError, match="rescale"):
        decode(save(np.full((2, 2), value), tmp_path / "a.tif"))


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_cmyk_is_not_inverted(tmp_path, decode, name):
    path = save(Image.new("CMYK", (8, 8), (0, 255, 155, 0)), tmp_path / name)
    assert np.abs(decode(path) - [255, 0, 100]).max() <= 2


def test_alpha_is_blended_onto_white(tmp_path, decode):
    alpha = PIXELS[::-1, :, :1]
    expected = PIXELS * (alpha / 255) + 255.0 - alpha
    assert np.abs(decode(save(np.dstack([PIXELS, alpha]), tmp_path / "a.png")) - expected).max() <= 1


@pytest.mark.parametrize("kind", ["LA", "palette PNG", "palette GIF", "16-bit key"])
def test_black_ink_on_a_clear_ground_stays_visible(tmp_path, decode, kind):
    ink = np.eye(4, dtype=np.uint8)
    if kind == "LA":
        path = save(np.dstack([0 * ink, 255 * ink]), tmp_path / "a.png")
    elif kind == "16-bit key":
        path = save(ink.astype(np.uint16), tmp_path / "a.png", transparency=0)
    else:
        image = Image.fromarray(ink)
        image.putpalette([9, 9, 9, 0, 0, 0])
        path = save(image, tmp_path / f"a.{kind[-3:]}", transparency=0)
    assert np.array_equal(decode(path), np.dstack([255 - 255 * ink] * 3))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_exif_rotation_is_applied_exactly_once(tmp_path, decode, name, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save(PIXELS, tmp_path / name, exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert expected.shape[:2] == ((10, 6) if orientation > 4 else (6, 10))
    assert np.array_equal(decode(path), expected)
    assert np.array_equal(decode_object(decode_file(str(path)), "again"), expected)


def test_an_animation_gives_its_first_frame(tmp_path, decode):
    path = save(PIXELS, tmp_path / "a.gif", save_all=True, append_images=[Image.fromarray(~PIXELS)])
    assert np.array_equal(decode(path), PIXELS)


@pytest.mark.parametrize(
    ("min_side", "size"), [(None, (640, 320)), (80, (160, 80)), (81, (320, 160)), (999, (640, 320))]
)
def test_a_jpeg_shrinks_no_further_than_min_side(tmp_path, min_side, size):
    path = save(Image.new("RGB", (640, 320), "teal"), tmp_path / "a.jpg")
    assert decode_file(str(path), min_side).size == size


@pytest.mark.parametrize("damage", ["missing", "empty", "text", "truncated", "PostScript"])
def test_a_bad_file_is_named(tmp_path, damage):
    whole = io.BytesIO()
    Image.fromarray(PIXELS).resize((64, 64)).save(whole, "EPS" if damage == "PostScript" else "JPEG")
    contents = {
        "empty": b"",
        "text": b"<html>",
        "truncated": whole.getvalue()[:-200],
        "PostScript": whole.getvalue(),
    }
    if damage in contents:
        (tmp_path / "bad.jpg").write_bytes(contents[damage])
    with pytest.raises(UnreadableImageError, match=r"Cannot read .*bad\.jpg: \w"):
        decode_file(str(tmp_path / "bad.jpg"))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 50_000])
def test_a_huge_image_is_refused_from_its_header_alone(tmp_path, side):
    with pytest.raises(UnreadableImageError, match="limit of 150,000,000 pixels"):
        decode_file(str(write_png(tmp_path / "a.png", side, side, 8, 0, [])))


def test_a_callers_image_is_neither_changed_nor_shared():
    image = Image.fromarray(PIXELS)
    image.info["note"] = "kept"
    decode_object(image, "0").paste("red", (0, 0, 5, 5))
    assert np.array_equal(image, PIXELS)
    assert image.info == {"note": "kept"}


def test_threads_may_share_an_image_that_is_not_loaded_yet(tmp_path):
    large = np.tile(PIXELS, (50, 50, 1))
    with Image.open(save(large, tmp_path / "a.png")) as image, ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(copy, large) for copy in pool.map(decode_object, [image] * 8, "01234567"))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.float64])
def test_tensors_give_back_their_pixels(dtype):
    tensor = torch.from_numpy(PIXELS).permute(2, 0, 1)
    tensor = tensor if dtype == torch.uint8 else (tensor / 255).to(dtype).requires_grad_()
    assert np.array_equal(decode_object(tensor, "0"), PIXELS)
    assert np.array_equal(decode_object(tensor[:1], "0"), np.dstack([GREY] * 3))


def test_the_overshoot_of_bicubic_resizing_is_clipped():
    assert np.asarray(decode_object(torch.tensor([[[-0.1, 1.1]]]), "0"))[0, :, 0].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.linspace(-1, 1, 12).view(3, 2, 2), "Remove Normalize"),
        (torch.full((3, 2, 2), 255.0), "floats from 0 to 1"),
        (torch.full((3, 2, 2), torch.nan), "floats from 0 to 1"),
        (torch.zeros(3, 2, 2, dtype=torch.int64), "int64"),
        (torch.zeros(8, 8, 3), r"\[3, H, W\]"),
        (torch.zeros(3, 0, 8), r"\[3, H, W\]"),
    ],
)
def test_a_wrong_tensor_is_a_mistake_and_not_a_bad_file_to_skip(tensor, message):
    with pytest.raises(ValueError, match=message) as caught:
        decode_object(tensor, "0")
    assert not isinstance(caught.value, UnreadableImageError)
