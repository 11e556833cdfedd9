import csv
import io
import unicodedata
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from vitda.data.folders import MissingLabelsError
from vitda.data.imageset import ImageSet

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)

ROWS = [("x/a 1.jpg", "big cat"), ("x/b.PNG", "café")]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("lists")


def read(folder, text, **options):
    (folder / "list.csv").write_bytes(text.encode())
    return ImageSet(folder / "list.csv", **options)


def relative(images, folder):
    return [Path(path).relative_to(folder).as_posix() for path in images.paths]


def touch(folder, *names):
    paths = [folder / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return list(map(str, paths))


SPELLINGS = {
    "spaces": "x/a 1.jpg big cat\nx/b.PNG café\n",
    "aligned": "  x/a 1.jpg   big cat  \n  x/b.PNG     café",
    "quotes": "\"x/a 1.jpg\" \"big cat\"\n'x/b.PNG' 'café'\n",
    "Windows": "\ufeffx\\a 1.jpg big cat\r\nx\\b.PNG café\r\n",
    "old Mac": "x/a 1.jpg big cat\rx/b.PNG café\r",
    "comments": "# from z.jpg on\n\n./x/a 1.jpg big cat\n \n# x/c.jpg dog\n./x/b.PNG café\n\n",
    "spreadsheet": "sep=;\nMy images;;\n;;\nFile Name;Class;\nx/a 1.jpg;big cat;\n;;\nx/b.PNG;café;\n",
    "units row": "id,path,label,size\n-,-,-,kB\n1,x/a 1.jpg,big cat,3\n2,x/b.PNG,café,4\n",
    "pandas index": ",image,animal\n0,x/a 1.jpg,big cat\n1,x/b.PNG,café\n",
    "label first": "big cat\tx/a 1.jpg\ncafé\tx/b.PNG\n",
    "joined files": "path,label\nx/a 1.jpg, big cat\npath,label\nx/b.PNG, café\n",
    "masks": "mask,path,label\nm.png,x/a 1.jpg,big cat\nn.png,x/b.PNG,café\n",
    "no-break space": "x/a 1.jpg,big\xa0cat\nx/b.PNG,café\n",
    "decomposed accent": "x/a 1.jpg,big cat\nx/b.PNG,cafe\u0301\n",
    "line break in a note": 'path,label,note\nx/a 1.jpg,big cat,"one\n\n""two""\n"\nx/b.PNG,café,\n',
    "line break in a label": 'label,path\n"big\ncat",x/a 1.jpg\ncafé,x/b.PNG\n',
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_of_a_list_reads_the_same(tmp_path, text):
    images = read(tmp_path, text, labelled=True)
    assert list(zip(relative(images, tmp_path), images.labels, strict=True)) == ROWS


def words(alphabet):
    return st.builds(
        "{}{}{}".format, st.sampled_from("aZé猫"), st.text(alphabet, max_size=6), st.sampled_from("b7")
    )


def files(alphabet):
    return st.builds("{}.{}".format, words(alphabet), st.sampled_from(["jpg", "JPEG", "png"]))


CELL = "ab0 ,;|\t'\"-_()é"


@quick
@given(
    rows=st.lists(st.tuples(files(CELL), words(CELL), words(CELL + "\n")), min_size=1, max_size=4),
    order=st.permutations(range(3)),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n"]),
    mark=st.sampled_from(["", "\ufeff"]),
)
def test_what_the_csv_module_writes_is_read_back(scratch, rows, order, delimiter, quoting, newline, mark):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=newline)
    writer.writerows([row[column] for column in order] for row in [("path", "label", "note"), *rows])
    images = read(scratch, mark + text.getvalue(), labelled=True)
    assert relative(images, scratch) == [row[0] for row in rows]
    assert images.labels == [row[1] for row in rows]


@quick
@given(rows=st.lists(st.tuples(files("ab0 ,;'-_().é"), st.integers(0, 999)), min_size=1, max_size=4))
def test_path_and_number_lists_are_read_back(scratch, rows):
    images = read(scratch, "".join(f"{path} {label}\n" for path, label in rows), keep_numbers=True)
    assert relative(images, scratch) == [path for path, _ in rows]
    assert images.labels == [str(label) for _, label in rows]


@quick
@given(
    labels=st.lists(st.none() | st.text(CELL + "#.", max_size=5), min_size=3, max_size=3),
    separator=st.sampled_from(" ,;\t|"),
)
@example(labels=[";", None, "0"], separator=" ")
def test_no_label_changes_an_unlabelled_list(scratch, labels, separator):
    names = ["c.jpg", "a.jpg", "b.jpg"]
    lines = [
        name if label is None else name + separator + label for name, label in zip(names, labels, strict=True)
    ]
    images = read(scratch, "\n".join(lines), labelled=False)
    assert (relative(images, scratch), images.labels, images.classes) == (names, None, [])


@quick
@given(st.lists(st.sampled_from([*" ,;\t|\"'\n\r\0\\/#1", "a.jpg", "path", "label", "é"]), max_size=14))
def test_any_text_is_read_or_refused_by_name(scratch, pieces):
    try:
        images = read(scratch, "".join(pieces), labelled=True)
    except ValueError as error:
        assert "list.csv" in str(error)
    else:
        assert len(images.labels) == len(images) > 0


def test_a_separator_inside_the_first_label_does_not_mislead(tmp_path):
    images = read(tmp_path, "cat;big,a.jpg\ndog,b.jpg\n")
    assert (relative(images, tmp_path), images.labels) == (["a.jpg", "b.jpg"], ["cat;big", "dog"])


def test_bare_paths_may_hold_commas(tmp_path):
    paths = touch(tmp_path, "a,b.jpg", "c;d.jpg")
    images = read(tmp_path, "a,b.jpg\nc;d.jpg\n")
    assert (images.paths, images.labels) == (paths, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg\nb.jpg\n", "has no labels"),
        ("a.jpg 0\n\nb.jpg\n", r"line 3: b\.jpg has no label"),
        ("a.jpg\nb.jpg,cat\n", r"line 1: a\.jpg has no label"),
        ("a.jpg,cat,7\n", "column 2 or 3"),
        ("a.jpg 0 1 0\n", "not a single label"),
        ("path,label\na.jpg,cat,big\n", "line 2: more columns"),
    ],
)
def test_unclear_labels_matter_only_when_labels_are_needed(tmp_path, text, message):
    assert read(tmp_path, text).labels is None
    with pytest.raises(MissingLabelsError, match=message):
        read(tmp_path, text, labelled=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no images"),
        ("path,label\n", "names no images"),
        ("a.jpg,1\nTotal,1\n", "line 2.*Total"),
        ("a.jpg,b.png\n", "which column is the image"),
    ],
)
def test_a_broken_list_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_other_encodings_are_refused(tmp_path):
    (tmp_path / "list.txt").write_text("café.jpg 0", encoding="cp1252")
    with pytest.raises(ValueError, match="not UTF-8"):
        ImageSet(tmp_path / "list.txt")


def test_relative_paths_start_beside_the_list_or_else_in_the_working_folder(tmp_path, monkeypatch):
    touch(tmp_path, "work/a.jpg")
    monkeypatch.chdir(tmp_path / "work")
    assert read(tmp_path, "a.jpg").paths == ["a.jpg"]
    beside = touch(tmp_path, "a.jpg")
    assert read(tmp_path, "a.jpg").paths == beside


@pytest.mark.parametrize("prefix", ["", "./old/place/", "/home/someone/data/", "D:\\my data\\"])
def test_root_replaces_the_folder_that_the_list_assumes(tmp_path, prefix):
    paths = touch(tmp_path / "here", "cat/a.jpg", "dog/a.jpg")
    assert read(tmp_path, f"{prefix}cat/a.jpg 0\n{prefix}dog/a.jpg 1", root=tmp_path / "here").paths == paths


def test_a_list_whose_images_are_elsewhere_suggests_root(tmp_path, caplog):
    read(tmp_path, "/home/someone/a.jpg 0")
    assert "set root" in caplog.text


@pytest.mark.parametrize(("in_list", "on_disk"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_find_their_files_in_either_spelling(tmp_path, in_list, on_disk):
    root = tmp_path / "été"
    (path,) = touch(root, unicodedata.normalize(on_disk, "café/é.jpg"))
    images = read(tmp_path, unicodedata.normalize(in_list, "/old/café/é.jpg 0"), root=root)
    assert Path(images.paths[0]).samefile(path)


def test_numbers_take_their_folders_names_and_still_match_numbers(tmp_path):
    text = "dog/a.jpg 0\ncat/b.jpg 1.0\ncat/c.jpg 1\n"
    images = read(tmp_path, text)
    assert images.labels == ["dog", "cat", "cat"]
    assert images.label_indices(["cat", "dog"]).tolist() == [1, 0, 0]
    assert images.label_indices(["0", "1"]).tolist() == [0, 1, 1]
    assert read(tmp_path, text, keep_numbers=True).labels == ["0", "1", "1"]


@pytest.mark.parametrize("text", ["x/a.jpg 10\nx/b.jpg 9", "batch1/a.jpg 10\nbatch2/b.jpg 9"])
def test_folders_that_are_not_classes_leave_numbers_alone(tmp_path, text):
    assert read(tmp_path, text).classes == ["9", "10"]


def test_numbered_folders_that_disagree_with_the_labels_are_ambiguous(tmp_path):
    with pytest.raises(MissingLabelsError, match="keep_numbers"):
        read(tmp_path, "1/a.jpg 0\n2/b.jpg 1", labelled=True)


@pytest.mark.parametrize(
    ("name", "classes", "named"),
    [
        ("domainnet/clipart_test.txt", 345, True),
        ("domainnet/painting_test.txt", 344, True),
        ("imageclef/cList.txt", 12, False),  # Two of its folders share a class.
        ("imageclef/iList.txt", 12, False),
        ("imageclef/pList.txt", 12, False),
        ("office-home/Art.txt", 65, True),
        ("office-home/Real_World.txt", 65, True),
        ("visda/validation_every_20th.txt", 12, True),
    ],
)
def test_benchmark_lists(data_root, name, classes, named):
    file = data_root / "lists" / name
    rows = [line.rsplit(" ", 1) for line in file.read_text().splitlines()]
    images = ImageSet(file, labelled=True)
    assert images.paths == [str(file.parent / path) for path, _ in rows]
    assert images.labels == [path.split("/")[-2] if named else number for path, number in rows]
    assert len(images.classes) == classes


@pytest.mark.parametrize("name", ["amazon_absolute.txt", "webcam_relative.txt"])
def test_office31_lists_equal_their_folders(data_root, name):
    listed = ImageSet(data_root / "lists/office31" / name, root=data_root / "office31")
    folder = ImageSet(data_root / "office31" / name.split("_")[0])
    assert sorted(zip(listed.paths, listed.labels, strict=True)) == sorted(
        zip(folder.paths, folder.labels, strict=True)
    )
