"""ImageFolder, on folders as people have them."""

import io
import os
import pickle
import struct

import numpy as np
import pytest
from PIL import Image
from support_files import mutations

import hetu_bn as ht
from hetu_bn.data import ImageFolder

COLOURS = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
PHOTO = Image.fromarray(COLOURS)
GREY = np.linspace(0, 1, 24).reshape(4, 6)


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(contents, size=(4, 6), **options):
        (tmp_path / "class").mkdir(exist_ok=True)
        (tmp_path / "class" / "фото.JPG").write_bytes(contents)
        image, label = ImageFolder(tmp_path, size, **options)[0]
        assert (image.dtype, label) == (np.float32, 0)
        return image

    return read


def assert_shows(image, pixels, within=1e-7):
    assert image.shape == (pixels.shape[2], *pixels.shape[:2])
    np.testing.assert_allclose(image.transpose(1, 2, 0), pixels / 255, rtol=0, atol=within)


def test_what_counts_as_a_class_and_as_an_image(tmp_path):
    images = ["Zebra/b.PNG", "cat/2024/a.JpEg", "cat/b [1].png", "cat/dir.png/c.tif", "猫/ü.webp"]
    others = [".git/a.png", "__MACOSX/cat/a.png", "cat/._b.png", "cat/.thumbs/a.png", "loose.png"]
    others += ["cat/@eaDir/b.jpg", "cat/Thumbs.db", "cat/a.pdf", "cat/png", "empty/notes.txt"]
    for name in images + others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(encoded(PHOTO))
    folder = pickle.loads(pickle.dumps(ImageFolder(str(tmp_path), 2)))
    assert folder.classes == ["Zebra", "cat", "empty", "猫"]
    assert [path for path, _ in folder.samples] == [tmp_path / name for name in images]
    assert [label for _, label in folder] == [0, 1, 1, 1, 3]
    x, y = ht.dataloader_op([ht.Dataloader(folder, 5)])
    batch, labels = ht.Executor([x, y], backends=["numpy"]).run()
    assert (batch.shape, labels.dtype, labels[-1]) == ((5, 3, 2, 2), np.int64, 3)


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_links_are_followed_but_not_in_circles(tmp_path):
    (tmp_path / "store").mkdir(), (tmp_path / "photos").mkdir()
    PHOTO.save(tmp_path / "store" / "a.png")
    (tmp_path / "store" / "again").symlink_to(tmp_path / "store")
    (tmp_path / "store" / "all").symlink_to(tmp_path / "photos")
    (tmp_path / "photos" / "cat").symlink_to(tmp_path / "store")
    assert ImageFolder(tmp_path / "photos", 2).samples == [(tmp_path / "photos/cat/a.png", 0)]


@pytest.mark.parametrize(
    "mode, kind", [("RGB", "PNG"), ("RGB", "BMP"), ("RGBA", "PNG"), ("CMYK", "TIFF"), ("P", "GIF")]
)
def test_colours_come_through_every_mode(mode, kind, read):
    contents = encoded(PHOTO.convert(mode, palette=Image.Palette.ADAPTIVE), kind)
    assert_shows(read(contents), COLOURS)
    assert_shows(read(contents, mode="RGBA"), np.dstack([COLOURS, np.full((4, 6), 255)]))
    luma = COLOURS @ [[0.299], [0.587], [0.114]]
    assert_shows(read(contents, mode="L"), luma, 0.51 / 255)


def test_lab_becomes_grey(read):
    contents = encoded(Image.new("RGB", (2, 2), (90, 90, 90)).convert("LAB"), "TIFF")
    assert_shows(read(contents, 1, mode="L"), np.array([[[90]]]), 1 / 255)


def test_a_cmyk_jpeg_is_not_inverted(read):
    contents = encoded(Image.new("RGB", (8, 8), (200, 40, 0)).convert("CMYK"), "JPEG")
    assert_shows(read(contents, 1), np.array([[[200, 40, 0]]]), 2 / 255)


@pytest.mark.parametrize(
    "dtype, white, kind",
    [
        ("u1", 255, "PNG"),
        ("<u2", 65535, "PNG"),
        (">u2", 65535, "TIFF"),
        ("i4", 65535, "PPM"),
        ("f4", 1, "TIFF"),
    ],
)
def test_grey_keeps_its_depth(dtype, white, kind, read):
    stored = (GREY * white).astype(dtype)
    contents, grey = encoded(Image.fromarray(stored), kind), stored / white * 255
    assert_shows(read(contents, mode="L"), grey[..., None])
    assert_shows(read(contents, mode="RGBA"), np.dstack([grey, grey, grey, np.full((4, 6), 255)]))
    assert read(contents, (3, 2)).shape == (3, 3, 2)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_black_drawing_on_a_clear_ground_stays_visible(mode, read):
    drawing = Image.fromarray(np.uint8([[[0, 0, 0, 255], [0, 0, 0, 0]]])).convert(mode)
    assert read(encoded(drawing), (1, 2)).tolist() == [[[0, 1]]] * 3
    assert read(encoded(drawing), (1, 2), mode="RGBA")[3].tolist() == [[1, 0]]


# How a camera stores an upright picture under each value of the tag.
STORED = {
    1: COLOURS,
    2: COLOURS[:, ::-1],
    3: COLOURS[::-1, ::-1],
    4: COLOURS[::-1],
    5: COLOURS.swapaxes(0, 1),
    6: np.rot90(COLOURS),
    7: COLOURS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(COLOURS, -1),
}


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_images_come_upright(kind, read):
    for orientation, pixels in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        contents = encoded(Image.fromarray(pixels), kind, exif=exif.tobytes(), lossless=True)
        assert_shows(read(contents), COLOURS)


def test_a_large_jpeg_with_a_tag_of_the_wrong_type_comes_upright(read):
    turned = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + turned + resolution_as_text + bytes(4)
    large = Image.fromarray(STORED[6]).resize((256, 384), Image.Resampling.NEAREST)
    expected = np.asarray(large.rotate(-90, expand=True).resize((6, 4), Image.Resampling.BILINEAR))
    assert_shows(read(encoded(large, "JPEG", exif=exif, quality=100)), expected, 2 / 255)


def test_shrinking_averages(read):
    stripes = Image.fromarray(np.tile(np.bool_([0, 1]), (64, 32)))
    assert_shows(read(encoded(stripes), (2, 3), mode="L"), np.full((2, 3, 1), 127.5), 0.01)


@pytest.mark.parametrize(
    "contents, message",
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html>", "it is an HTML page"),
        (b"\0\0\0\x18ftypheic", "it is a HEIC image"),
        (encoded(PHOTO, "EPS"), "of another format"),
        (encoded(PHOTO, "JPEG")[:-12], "truncated"),
        (encoded(PHOTO)[:-40], "truncated"),
        (encoded(Image.fromarray(np.float32([[0, 7]])), "TIFF"), "from 0 to 1, got 0 to 7"),
        (encoded(Image.fromarray(np.float32([[np.nan]])), "TIFF"), "got nan"),
        (encoded(Image.fromarray(np.int32([[-1]])), "TIFF"), "from 0 to 65535, got -1"),
        (b"P5 10000 10000 255 ", "10,000 x 10,000 pixels exceed the limit"),
        (b"P5 90000 90000 255 ", "exceeds limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_image_is_named(contents, message, read):
    with pytest.raises(ht.DataError, match=f"фото.JPG cannot be read as an image: .*{message}"):
        read(contents)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP"])
def test_fuzzed_images_load_or_raise_data_error(kind, read, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    refused = 0
    for damaged in mutations(encoded(PHOTO, kind), 60, seed=kind):
        try:
            assert read(damaged).shape == (3, 4, 6)
        except ht.DataError:
            refused += 1
    assert 0 < refused < 60


def test_bad_arguments(tmp_path):
    PHOTO.save(tmp_path / "a.png")
    np.savez(tmp_path / "all.npz", x=COLOURS)
    with pytest.raises(ht.DataError, match="one folder of images for each class"):
        ImageFolder(tmp_path, 2)
    with pytest.raises(ht.DataError, match="all.npz is not a folder; it is a NumPy .npz"):
        ImageFolder(tmp_path / "all.npz", 2)
    with pytest.raises(FileNotFoundError, match="absent"):
        ImageFolder(tmp_path / "absent", 2)
    with pytest.raises(ht.GraphError, match="size must be 1 or more"):
        ImageFolder(tmp_path, 0)
    with pytest.raises(ht.GraphError, match="mode must be 'RGB', 'L' or 'RGBA', got 'P'"):
        ImageFolder(tmp_path, 2, mode="P")
