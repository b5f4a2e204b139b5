"""A folder of images, with one folder for each class."""

import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from hetu_bn.core import formats
from hetu_bn.core.dtypes import Array
from hetu_bn.core.errors import DataError
from hetu_bn.core.files import PathLike
from hetu_bn.ops.base.arguments import choice, pair

if TYPE_CHECKING:  # Pillow is imported by the first image, so that `import hetu_bn` stays quick
    from PIL.Image import Image

# Pillow needs a plug-in for HEIC. Without one, a phone's photos get an error and are not left out.
_SUFFIXES = re.compile(
    r"\.(avif|bmp|gif|hei[cf]|jfif|jp2|jpe|jpe?g|mpo|p[bgnp]m|png|tga|tiff?|webp)", re.IGNORECASE
)
# What macOS adds to a zip archive, and Synology's thumbnails. Their own systems hide them.
_HIDDEN = "__MACOSX", "@eaDir"
_MODES = "RGB", "L", "RGBA"
# A JPEG decodes faster at a reduced size. This many times the wanted size keeps the result sharp.
_DRAFT_MARGIN = 3


class ImageFolder:
    """The images in a folder that has one folder for each class, as samples for a `Dataloader`.

    `folder[i]` is `(image, label)`. The image is float32 of shape `(C, H, W)`, from 0 to 1, and
    upright by its EXIF tag. The label is the position of its class in `classes`.

    A class's folder may have folders of its own. Hidden files and folders are passed over, and so
    are files whose suffix is not an image's.

    Args:
        directory: The folder that holds the classes' folders.
        size: `(H, W)`, or one number for both. Each image is stretched to it, with antialiasing.
        mode: "RGB", "L" for one grey channel, or "RGBA". In the first two, what is transparent
            becomes white.

    Attributes:
        classes: The names of the classes' folders, sorted.
        samples: `(path, label)` for each image, sorted.

    Raises:
        DataError: No class's folder holds an image.
    """

    def __init__(
        self, directory: PathLike, size: int | tuple[int, int], *, mode: str = "RGB"
    ) -> None:
        self.mode, self.size = choice("mode", mode, _MODES), pair("size", size, 1)
        self.directory = Path(directory).expanduser().absolute()
        if self.directory.is_file():
            with open(self.directory, "rb") as file:
                found = formats.other_format(file.read(formats.HEAD))
            raise DataError(f"{self.directory} is not a folder{found}")
        folders = [path for path in _visible(self.directory) if path.is_dir()]
        self.classes = [folder.name for folder in folders]
        self.samples = [
            (path, label)
            for label, folder in enumerate(folders)
            for path in _images(folder, {self.directory.resolve()})
        ]
        if not self.samples:
            raise DataError(
                f"{self.directory} must hold one folder of images for each class, as in "
                f"{self.directory / 'cats' / '1.jpg'}, and has no such image"
            )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Array, int]:
        path, label = self.samples[operator.index(index)]
        return self.read(path), label

    def __repr__(self) -> str:
        return f"ImageFolder({str(self.directory)!r}, {self.size}, mode={self.mode!r})"

    def read(self, path: PathLike) -> Array:
        """Any image file, prepared as this folder's own are. Use it on a photo to classify.

        Raises:
            DataError: The file is damaged, is not an image, or has more pixels than
                `PIL.Image.MAX_IMAGE_PIXELS`.
        """
        with open(Path(path).expanduser(), "rb") as file:
            head = file.read(formats.HEAD)
            try:
                return _pixels(_decoded(file, max(self.size)), self.size, self.mode)
            except MemoryError:
                raise
            except Exception as error:  # A damaged image can raise nearly anything.
                found = formats.other_format(head)
                raise DataError(f"{path} cannot be read as an image: {error}{found}") from None


def _visible(folder: Path) -> list[Path]:
    names = sorted(path.name for path in folder.iterdir())
    return [folder / name for name in names if not name.startswith(".") and name not in _HIDDEN]


def _images(folder: Path, above: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link that leads back up
        return
    for path in _visible(folder):
        if path.is_dir():
            yield from _images(path, above | {real})
        elif _SUFFIXES.fullmatch(path.suffix):
            yield path


def _decoded(file: BinaryIO, wanted: int) -> "Image":
    from PIL import Image, ImageOps, UnidentifiedImageError

    # Not every format that Pillow knows: for some, such as EPS, it runs another program.
    known = {
        kind for end, kind in Image.registered_extensions().items() if _SUFFIXES.fullmatch(end)
    }
    try:
        image = Image.open(file, formats=[kind for kind in Image.ID if kind in known])
    except UnidentifiedImageError:
        raise ValueError("its header is damaged, or is of another format") from None
    # Up to twice this limit, Pillow itself only warns.
    if (limit := Image.MAX_IMAGE_PIXELS) and image.width * image.height > limit:
        raise ValueError(
            f"its {image.width:,} x {image.height:,} pixels exceed the limit of {limit:,} "
            "in PIL.Image.MAX_IMAGE_PIXELS"
        )
    image.draft(None, (_DRAFT_MARGIN * wanted,) * 2)
    image.load()
    # Once the tags are parsed, drop their bytes: turning the image would write them anew, which
    # fails on the tags that some cameras give the wrong type.
    image.getexif()
    image.info.pop("exif", None)
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _pixels(image: "Image", size: tuple[int, int], mode: str) -> Array:
    from PIL import Image

    if image.mode[0] in "IF":  # grey of over 8 bits, which Pillow's conversions would clip at 255
        values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            found = f"{values.min():g} to {values.max():g}"
            raise ValueError(f"its values must lie from 0 to {white}, got {found}")
        grey = np.asarray(
            Image.fromarray(values / white).resize(size[::-1], Image.Resampling.BILINEAR)
        )
        return np.stack([np.ones_like(grey) if band == "A" else grey for band in mode])
    if image.has_transparency_data and mode != "RGBA":
        # Dropping the alpha would turn a black drawing on a clear ground into a black square.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode == "LAB":  # Pillow has no direct way from there to grey
        image = image.convert("RGB")
    image = image.convert(mode).resize(size[::-1], Image.Resampling.BILINEAR)
    return np.stack([np.asarray(band, np.float32) / 255 for band in image.split()])
