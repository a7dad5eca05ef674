"""From the name or id in an annotation to its image file."""

from __future__ import annotations

import os
import posixpath
import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence

from ..console import say
from ..errors import UserError, some
from . import files, images
from .annotations import SPLITS, id_text


class Missing(str):
    """The URL at which an image was expected."""


def _loosely(name: str) -> str:
    """Windows ignores a name's case, and macOS spells its accents in another way."""
    return unicodedata.normalize("NFC", name).casefold()


def _words(name: str) -> set[str]:
    """Such as {"captions", "val", "2017"}, with each split under one name."""
    return {SPLITS.get(word, word) for word in re.findall(r"[a-z]+|\d+", name.lower())}


class ImageFinder:
    """Looks images up in a few folders and their direct sub-folders: by path, name, stem, or the number in the name.

    With `may_lack`, an image that is not there gives a `Missing` instead of an error.
    """

    def __init__(self, folders: Sequence[str], may_lack: bool = False) -> None:
        for folder in folders:
            if not files.is_dir(folder):
                raise UserError(f"{folder} is not a folder of images")
        self.folders = folders
        self.may_lack = may_lack
        self._is_guessed = False  # whether the user named no folder
        self.by_name: dict[str, str] = {}  # the first image of each name
        self.by_id: dict[int, str] = {}
        self._named: dict[str, list[str]] = defaultdict(list)  # all images of each name, and of each stem
        self._numbered: dict[int, list[str]] = defaultdict(list)
        self._words_of: dict[str, set[str]] = {}  # of the name of each folder that has images
        self._found: dict[tuple[int | str, str], str] = {}
        for folder in folders:
            self._add_images_in(folder)
            for name in files.names_in(folder):
                # Asking a remote storage about every name would be slow.
                if "." not in name or (files.is_local(folder) and not images.is_image_name(name)):
                    self._add_images_in(files.join(folder, name))
        self._names_repeat = any(len(self._named[_loosely(name)]) > 1 for name in self.by_name)

    def _add_images_in(self, folder: str) -> None:
        folder = folder.rstrip("/") or "/"
        names = [] if folder in self._words_of else list(filter(images.is_image_name, files.names_in(folder)))
        if names:
            self._words_of[folder] = _words(files.basename(folder))
        for name in names:
            url = files.join(folder, name)
            self.by_name.setdefault(name, url)
            self._named[_loosely(name)].append(url)
            self._named[_loosely(files.stem(name))].append(url)
            numbered = re.search(r"(?P<id>\d+)\.\w+$", name)  # as in COCO_val2014_000000000042.jpg
            if numbered:
                self.by_id.setdefault(int(numbered["id"]), url)
                self._numbered[int(numbered["id"])].append(url)

    @classmethod
    def beside(cls, url: str, may_lack: bool = False) -> ImageFinder:
        """Looks where the official layouts keep images: in an annotation file's folder, or above `annotations/`."""
        folder = os.path.dirname(url if "://" in url else os.path.abspath(url))
        if files.basename(folder).lower() == "annotations":
            folder = os.path.dirname(folder)
        finder = cls([folder], may_lack)
        finder._is_guessed = True
        return finder

    def find(self, key: int | str, source: str) -> str:
        """The URL for an image's id, name or path. `source` is the annotation file that asks for it."""
        if (key, source) not in self._found:
            self._found[key, source] = self._find(id_text(key).replace("\\", "/"), source)
        return self._found[key, source]

    def _find(self, key: str, source: str) -> str:
        is_absolute = key.startswith(("/", *(f"{folder}/" for folder in self.folders if "://" in folder)))
        if is_absolute:
            urls = [key] if files.exists(key) else []
        else:
            key = posixpath.normpath(key)
            urls = self._at_path(key) if "/" in key else self._with_name(key, source)
        if len(urls) > 1 and len({images.read_encoded(url) for url in urls}) > 1:  # copies are no ambiguity
            raise UserError(
                f"{source} names the image {key}, which could be {some(urls, 3)}; "
                "give the one folder that holds its images, or their paths in the file"
            )
        if urls:
            return urls[0]
        if self.may_lack:
            return Missing(key if is_absolute else files.join(self.folders[0], key))
        raise UserError(f"{source} names the image {key}, which is not in {some(list(self.folders))}")

    def _at_path(self, path: str) -> list[str]:
        urls = [files.join(folder, path) for folder in self.folders]
        listed = self._named.get(_loosely(files.basename(path)), [])
        exact = [url for url in urls if url in listed or files.exists(url)]
        return exact or [url for url in listed if _loosely(url).endswith(_loosely(f"/{path}"))]

    def _with_name(self, name: str, source: str) -> list[str]:
        urls = self._named.get(_loosely(name), [])
        if name.isdecimal():
            urls = urls or self._numbered.get(int(name), [])
        if not urls:  # such as photo.jfif
            is_unlisted = "." in name.strip(".") and not images.is_image_name(name)
            return self._at_path(name) if is_unlisted else []
        urls = [url for url in urls if files.basename(url) == name] or urls
        if len(urls) == 1 and not self._names_repeat:
            return urls
        own = self._folders_named_by(source)  # where names repeat, one holds only within its split
        in_own = [url for url in urls if os.path.dirname(url) in own]
        at_top = files.join(self.folders[0], name)
        if len(self.folders) == 1 and at_top in urls:
            return [at_top, *in_own] if self._is_guessed else [at_top]
        return in_own if own else urls

    def _folders_named_by(self, source: str) -> list[str]:
        """captions_val2017.json names the folders val2017/ and validation/, unless it also names another split."""
        words = _words(files.basename(source))
        splits = words & set(SPLITS.values())
        if len(splits) != 1:
            return []
        return [folder for folder, own in self._words_of.items() if splits <= own <= words | {"images"}]


class TableImages:
    """Finds the images that one file names, from `root` or else from the file's own folder.

    A path that leads straight to a file needs no ImageFinder, which would hold all the folder's names. `watch` is told
    of each folder in which an image was found, and of each image that was not.
    """

    def __init__(self, table: str, root: str, watch: Callable[[str], None], is_coco: bool = False) -> None:
        self.table = table
        own = os.path.dirname(table) or "."
        if is_coco and files.basename(own).lower() == "annotations":
            own = os.path.dirname(own) or "."
        self.own = own
        self.roots = list(dict.fromkeys([root.rstrip("/") or own, own]))  # the first image that is found chooses one
        self.is_coco = is_coco
        self.watch = watch
        self.finders: dict[str, ImageFinder] = {}
        self.folders: set[str] = set()  # in which images were found
        self.listed = array("q")  # a hash of each such image's URL

    def find(self, name: str) -> str:
        """A URL, which is a `Missing` if there is no such file."""
        urls = [self._in(root, name.replace("\\", "/")) for root in self.roots]
        found = [(root, url) for root, url in zip(self.roots, urls) if not isinstance(url, Missing)]
        if not found:
            for url in filter(files.is_local, urls):
                self.watch(url)
            return urls[0]
        root, url = found[0]
        if len(found) > 1 and os.path.realpath(url) != os.path.realpath(found[1][1]):
            say(f"warning: {self.table}: {name} is taken from {root}; --image_root '' takes the one beside the table")
        self.roots = [root]
        self.listed.append(hash(url))
        folder = os.path.dirname(url) or "."
        if folder not in self.folders:
            self.folders.add(folder)
            self.watch(folder)
        return url

    def _in(self, root: str, name: str) -> str:
        if "\0" in name:
            return Missing(name.replace("\0", "?"))
        if "://" in name and not name.startswith(root):  # an address on the web is data, and is not fetched
            return Missing(name) if name.startswith(("http://", "https://")) else name
        if files.is_local(root) and not self.is_coco:  # COCO's names may repeat in the folders of its splits
            path = posixpath.normpath(name)
            url = path if path.startswith("/") else files.join(root, path)
            if os.path.isfile(url):
                return url
        if root not in self.finders:
            if not files.is_dir(root):
                return Missing(files.join(root, name))
            self.finders[root] = ImageFinder([root], may_lack=True)
            self.finders[root]._is_guessed = self.is_coco and root == self.own
        return self.finders[root].find(name, self.table)

    def name_unlisted(self) -> None:
        """Say how many images have no row, in the folders where others have one."""
        listed = set(self.listed)
        urls = (files.join(folder, name) for folder in sorted(self.folders) for name in files.names_in(folder))
        others = [files.basename(url) for url in urls if images.is_image_name(url) and hash(url) not in listed]
        if others:
            say(f"{self.table} has no row for {len(others)} images in {self.roots[0]}: {some(others, 3)}")
