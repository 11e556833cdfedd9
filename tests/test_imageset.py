import multiprocessing
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from vitda.data.decode import UnreadableImageError
from vitda.data.folders import MissingLabelsError
from vitda.data.imageset import ImageSet

NAMES = ["big cat/a.png", "big cat/day 2/b.PNG", "dog/a.png", "éland/a.bmp"]
LABELS = ["big cat", "big cat", "dog", "éland"]
TENSORS = torch.arange(4, dtype=torch.uint8).view(4, 1, 1, 1).expand(4, 3, 2, 2)


def write(folder, names):
    """Write images whose shade is their position in `names`."""
    for shade, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), shade).save(folder / name)
    return folder


def shades(images):
    return [images.load(index).getpixel((0, 0))[0] for index in range(len(images))]


class Pairs(Dataset):
    def __init__(self, labels, classes=None):
        self.labels, self.classes = labels, classes

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        torch.rand(1)  # As a random transform would.
        return TENSORS[index], self.labels[index]


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "photos", NAMES)


def write_list(folder):
    (folder / "list.txt").write_text(
        "".join(f"{n} {c}\n" for n, c in zip(NAMES, LABELS, strict=True)), "utf-8"
    )
    return folder / "list.txt"


INPUTS = {
    "folder": lambda folder: folder,
    "folder as text": lambda folder: f"{folder}/",
    "list": write_list,
    "path pairs": lambda folder: zip([folder / name for name in NAMES], LABELS, strict=True),
    "PIL pairs": lambda _: [(Image.new("L", (2, 2), shade), label) for shade, label in enumerate(LABELS)],
    "tensor pairs": lambda _: list(zip(TENSORS / 255, LABELS, strict=True)),
    "ImageFolder": ImageFolder,
    "Dataset": lambda _: Pairs([2, 2, 0, 1], ["dog", "éland", "big cat"]),
    "ImageSet": ImageSet,
}


@pytest.mark.parametrize("make", INPUTS.values(), ids=INPUTS)
class TestEveryKindOfInput:
    def test_gives_the_same_images_and_labels(self, folder, make):
        images = ImageSet(make(folder), labelled=True)
        assert (shades(images), images.labels, images.classes) == ([0, 1, 2, 3], LABELS, LABELS[1:])

    def test_survives_pickling(self, folder, make):
        images = ImageSet(make(folder))
        copy = pickle.loads(pickle.dumps(images))
        assert (shades(copy), copy.paths, copy.labels) == ([0, 1, 2, 3], images.paths, LABELS)

    def test_can_be_opened_without_labels_for_good(self, folder, make):
        images = ImageSet(make(folder), labelled=False)
        assert (shades(images), images.labels, images.classes) == ([0, 1, 2, 3], None, [])
        with pytest.raises(MissingLabelsError, match="labelled=False"):
            images.label_indices(LABELS)
        with pytest.raises(MissingLabelsError):
            ImageSet(images, labelled=True)


def test_loads_in_a_spawned_worker(folder):
    images = ImageSet([folder, ImageFolder(folder), Image.new("L", (2, 2), 9), TENSORS[3]])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        loaded = pool.map_async(images.load, range(len(images))).get(timeout=120)
    assert [image.getpixel((0, 0))[0] for image in loaded] == [0, 1, 2, 3, 0, 1, 2, 3, 9, 3]


def test_litter_is_left_out_silently_and_other_files_with_a_warning(folder, caplog):
    clean = ImageSet(folder).paths
    write(folder, ["dog/._a.png", "__MACOSX/dog/a.png", "dog/.ipynb_checkpoints/a.png"])
    for name in [".DS_Store", "dog/Thumbs.db", "README.md"]:
        (folder / name).touch()
    (folder / "empty").mkdir()
    assert (ImageSet(folder).paths, ImageSet(folder).labels, caplog.text) == (clean, LABELS, "")
    (folder / "dog/clip.mp4").touch()
    assert ImageSet(folder).paths == clean
    assert "clip.mp4" in caplog.text


def test_links_are_followed_but_not_in_circles(folder, tmp_path):
    (folder / "fox").symlink_to(write(tmp_path / "elsewhere", ["a.png"]))
    (folder / "dog/up").symlink_to(folder)
    (folder / "dog/itself").symlink_to(folder / "dog/itself")
    assert ImageSet(folder).labels == ["big cat", "big cat", "dog", "fox", "éland"]


@pytest.mark.parametrize("wrapper", ["images", "amazon", "amazon/images"])
def test_a_wrapper_folder_is_not_a_class(tmp_path, wrapper):
    write(tmp_path / "amazon" / wrapper, NAMES)
    assert ImageSet(tmp_path / "amazon").labels == LABELS


def test_a_lone_class_is_not_a_wrapper(tmp_path):
    assert ImageSet(write(tmp_path, ["dog/may/a.png", "dog/june/a.png"])).classes == ["dog"]


def test_the_working_folder_and_the_home_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    assert ImageSet(".").labels == ImageSet("~").labels == LABELS
    assert shades(ImageSet("~/dog/a.png")) == shades(ImageSet(["~/dog/a.png"])) == [2]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a.png", "b.png"], "one subfolder per class"), (["a.png", "dog/b.png"], r"beside its class .*a\.png")],
)
def test_images_outside_class_folders_have_no_labels(tmp_path, names, message):
    images = ImageSet(write(tmp_path, names))
    assert (shades(images), images.labels) == ([0, 1], None)
    with pytest.raises(MissingLabelsError, match=message):
        ImageSet(tmp_path, labelled=True)


def test_several_sources_merge_classes_by_name(folder, tmp_path):
    other = write(tmp_path / "other", ["ant/a.png", "e\u0301land/a.png"])
    images = ImageSet([folder, other])
    assert images.labels == [*LABELS, "ant", "éland"]
    assert images.classes == ["ant", "big cat", "dog", "éland"]


def test_numbered_and_named_sources_do_not_merge(folder):
    with pytest.raises(MissingLabelsError, match="number their classes"):
        ImageSet([folder, Pairs([0, 1])], labelled=True)


def test_label_indices_match_by_name(folder):
    indices = ImageSet(folder).label_indices(["e\u0301land", "ant", "dog", "big cat"])
    assert (indices.tolist(), indices.dtype) == ([3, 3, 2, 0], torch.int64)
    with pytest.raises(ValueError, match=r"Unknown classes in .*photos: 'dog'\."):
        ImageSet(folder).label_indices(["big cat", "éland"])
    with pytest.raises(ValueError, match="Numbers cannot be matched with names"):
        ImageSet(folder).label_indices(["0", "1", "2"])


def test_a_bad_file_fails_only_its_own_load(folder):
    (folder / NAMES[0]).write_text("not an image")
    for images in ImageSet(folder), ImageSet(ImageFolder(folder)):
        assert images.load(2).size == (2, 2)
        with pytest.raises(UnreadableImageError, match=r"big cat.a\.png"):
            images.load(0)


def test_min_side_reaches_the_decoder(tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.jpg")
    assert ImageSet(tmp_path / "a.jpg").load(0, 16).size == (16, 16)


def test_a_sequence_keeps_its_order_and_repeats(folder):
    images = ImageSet([NAMES[2], Path(NAMES[0]), NAMES[2], TENSORS[3]], root=folder)
    assert (shades(images), images.labels) == ([2, 0, 2, 3], None)
    assert images.paths[2:] == [str(folder / NAMES[2]), "3"]
    assert images.thread_safe


def test_a_batch_is_a_sequence():
    assert shades(ImageSet(TENSORS)) == shades(ImageSet(TensorDataset(TENSORS))) == [0, 1, 2, 3]


def test_subsets_and_concatenations_keep_files_and_class_names(folder, tmp_path):
    other = write(tmp_path / "other", ["zebra/a.png"])
    images = ImageSet(Subset(ConcatDataset([ImageFolder(folder), ImageFolder(other)]), torch.tensor([4, 2])))
    assert images.paths == [str(other / "zebra/a.png"), str(folder / "dog/a.png")]
    assert images.labels == ["zebra", "dog"]
    assert not images.thread_safe


def test_renumbered_labels_do_not_take_the_old_names(folder):
    assert ImageSet(ImageFolder(folder, target_transform=lambda label: 2 - label)).labels == list("2210")
    assert ImageSet(ImageFolder(folder, target_transform=torch.tensor)).labels == LABELS


def test_numbers_of_any_type_are_sorted_by_value():
    images = ImageSet(Pairs([10, np.int64(9), torch.tensor([2]), 10.0]))
    assert (images.labels, images.classes) == (["10", "9", "2", "10"], ["2", "9", "10"])


@pytest.mark.parametrize("label", [None, 0.5, [0, 1], -1, 2])
def test_a_bad_dataset_label_matters_only_when_labels_are_needed(label):
    dataset = Pairs([0, label], ["cat", "dog"])
    assert shades(ImageSet(dataset, labelled=False)) == [0, 1]
    with pytest.raises(MissingLabelsError):
        ImageSet(dataset, labelled=True)


def test_an_unlabelled_dataset_is_not_read_when_opened(monkeypatch):
    monkeypatch.setattr(Pairs, "__getitem__", lambda *_: pytest.fail("an item was read"))
    assert len(ImageSet(Pairs([0, 1]), labelled=False)) == 2


def test_reading_labels_uses_up_no_random_numbers():
    state = torch.get_rng_state()
    ImageSet(Pairs([0, 1]), labelled=True)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("images", "error", "message"),
    [
        ("nowhere", FileNotFoundError, "nowhere"),
        (["nowhere"], FileNotFoundError, "nowhere"),
        ("", FileNotFoundError, "no folder or file"),
        (".", ValueError, "holds no images"),
        ([], ValueError, "holds no images"),
        (None, TypeError, "NoneType"),
        ({"a.jpg"}, TypeError, "from a set"),
        ([np.zeros((2, 2, 3))], TypeError, "ndarray"),
        (DataLoader(Pairs([0])), TypeError, "DataLoader"),
    ],
)
def test_unusable_input_is_explained(tmp_path, monkeypatch, images, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        ImageSet(images)


def test_a_missing_root_is_named(folder):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        ImageSet(folder, root=folder / "nowhere")


@pytest.mark.parametrize(("name", "level"), [("office31/webcam", "images"), ("pacs/sketch", "")])
def test_real_folders_equal_torchvision(data_root, name, level):
    images, reference = ImageSet(data_root / name), ImageFolder(data_root / name / level)
    assert (
        list(zip(images.paths, images.label_indices(images.classes).tolist(), strict=True))
        == reference.samples
    )
    assert images.classes == reference.classes
    for index in range(0, len(images), 400):
        assert np.array_equal(images.load(index), reference[index][0])
