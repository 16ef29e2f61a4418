"""A folder of images gives the pixels and labels of Keras's `image_dataset_from_directory`."""

import shutil

import numpy as np
import pytest
from PIL import Image

import hesscli
from hesscli.loaders.data import images
from hesscli.network.records import Layer
from tests.commands import run, run_json
from tests.data.saved_by_keras import unpacked
from tests.small_models import image_model, preceded_by, refusal, stack

RGB = image_model((5, 6, 3))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return unpacked(tmp_path_factory.mktemp("keras")) / "keras-3.16/images"


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved / "png", tmp_path / "images")


def read(model, folder, **options):
    data = hesscli.load(model, data=folder, **options).data
    return data.inputs[0], data.targets[0]


def pooled(shape, **options):
    return preceded_by(stack((3, 3)), shape, Layer("pool", "GlobalAveragePooling2D", options))


@pytest.mark.parametrize(("mode", "channels"), [("grayscale", 1), ("rgb", 3), ("rgba", 4)])
def test_every_kind_of_png_is_decoded_and_resized_as_keras_does(saved, mode, channels):
    expected = np.load(saved / "expected.npz")
    pixels = expected[f"png_{mode}"]
    x, labels = read(image_model((5, 6, channels)), saved / "png")
    np.testing.assert_allclose(x, pixels, atol=2e-4)
    np.testing.assert_array_equal(labels, expected["png_labels"])
    np.testing.assert_array_equal(
        read(image_model((channels, 5, 6)), saved / "png")[0], np.moveaxis(x, -1, 1)
    )


def test_other_formats_differ_only_by_the_rounding_of_jpeg(saved):
    model = preceded_by(stack((90, 1), "sigmoid", "binary_crossentropy"), (5, 6, 3), Layer("flat", "Flatten"))
    x, labels = read(model, saved / "others")
    errors = abs(x - np.load(saved / "expected.npz")["others_rgb"]).max((1, 2, 3))
    assert errors[0] < 5 and errors[1:].max() < 2e-4  # TensorFlow takes libjpeg's faster, rougher transform
    assert labels.ravel().tolist() == [0, 1, 1]


def test_where_both_orders_would_fit_the_model_says_which(folder):
    last = read(pooled((3, 3, 3)), folder)[0]
    first = read(pooled((3, 3, 3), data_format="channels_first"), folder)[0]
    np.testing.assert_array_equal(first, np.moveaxis(last, -1, 1))


def test_a_model_that_fixes_no_size_needs_one_or_equal_images(folder):
    x = read(RGB, folder)[0]
    for model, expected in ((pooled((None, None, 3)), x), (stack((90, 3)), x.reshape(6, -1))):
        assert "`reshape='5,6,3'`" in refusal(model, data=folder)
        np.testing.assert_array_equal(read(model, folder, reshape="5,6,3")[0], expected)
    assert "`reshape=" in refusal(stack((7, 3)), data=folder)
    assert "1, 3 or 4 channels" in refusal(image_model((5, 6, 2)), data=folder)
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        Image.new("RGB", (2, 1), (1, 2, 3)).save(path, "PNG")
    flat = read(stack((6, 3)), folder)[0]
    assert (flat.dtype, flat[0].tolist()) == (np.uint8, [1, 2, 3, 1, 2, 3])


def test_stray_files_change_nothing(folder):
    x, labels = read(RGB, folder)
    for name in (
        ".DS_Store",
        "9/.DS_Store",
        "9/._grey.png",
        "9/Thumbs.db",
        "cover.png",
        ".cache/a.png",
        "__MACOSX/b.png",
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"junk")
    data = hesscli.load(RGB, data=folder).data
    assert np.array_equal(data.inputs[0], x) and np.array_equal(data.targets[0], labels)
    assert "2 files skipped" in " ".join(data.notes)


def test_splits_classes_and_weights(folder, tmp_path):
    (tmp_path / "sets/test").mkdir(parents=True)
    shutil.copytree(folder, tmp_path / "sets/train")
    assert "`split='train'`" in refusal(RGB, data=tmp_path / "sets")
    assert read(RGB, tmp_path / "sets", split="train", classes="Null,9,10")[1].tolist() == [2, 2, 2, 1, 1, 0]
    np.save(tmp_path / "w.npy", np.arange(6))
    data = hesscli.load(RGB, data=folder, sample_weight=tmp_path / "w.npy", class_weight="1,10,100").data
    assert data.sample_weights[0].tolist() == [0, 1, 2, 30, 40, 500]


def test_another_split_takes_the_statistics_and_the_balance_of_the_training_split(folder, tmp_path):
    for split in ("train", "test"):
        shutil.copytree(folder, tmp_path / "sets" / split)
    (tmp_path / "sets/test/10/colour.png").unlink()
    options = {"data": tmp_path / "sets", "standardize": True, "class_weight": "balanced"}
    train, test = (hesscli.load(RGB, split=split, **options).data for split in ("train", "test"))
    np.testing.assert_allclose(test.inputs[0], train.inputs[0][1:])
    np.testing.assert_allclose(test.sample_weights[0], [2 / 3, 2 / 3, 1, 1, 2])


def test_a_subsample_decodes_only_its_own_images_and_changes_no_value(folder):
    every = hesscli.load(RGB, data=folder, class_weight="balanced").data
    chosen = (
        hesscli.load(stack((1, 3)), data=(np.arange(6), np.arange(6) % 3), rows=3, seed=4)
        .data.inputs[0]
        .ravel()
    )
    paths = sorted(filter(lambda path: path.is_file(), folder.rglob("*")))
    paths[max({*range(6)} - {*chosen})].write_bytes(b"junk")
    some = hesscli.load(RGB, data=folder, class_weight="balanced", rows=3, seed=4).data
    np.testing.assert_array_equal(some.inputs[0], every.inputs[0][chosen])
    np.testing.assert_array_equal(some.sample_weights[0], every.sample_weights[0][chosen])


def test_a_packed_model_reads_new_folders_alike(folder, tmp_path):
    options = {"data": folder, "reshape": "5,6,3", "scale": "1/255", "output": tmp_path / "packed.h5"}
    problem = hesscli.load(packed := hesscli.pack(pooled((None, None, 3)), **options).output)
    x = problem.data.inputs[0]
    np.testing.assert_array_equal(problem.read_inputs(folder / "9")[0], x[3:5])
    shutil.rmtree(folder / "10")
    found, labels = read(packed, folder)
    assert np.array_equal(found, x[3:]) and labels.tolist() == [1, 1, 2]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "empty").mkdir(), "empty holds no images"),
        (lambda folder: (folder / "9/grey.png").write_text("<html>"), "grey.png cannot be read as an image"),
        (
            lambda folder: (p := folder / "10/large.PNG").write_bytes(p.read_bytes()[:200]),
            "large.PNG cannot be",
        ),
        (lambda folder: (folder / "9/gone.png").symlink_to("nowhere"), "gone.png is not a file"),
        (lambda folder: shutil.rmtree(folder / "9"), "has 2 class names"),
        (lambda folder: Image.new("1", (40, 30)).save(folder / "9/huge.png"), "more than 1,000 pixels"),
        (lambda folder: Image.new("RGB", (2, 2), "red").convert("P").save(folder / "9/a.bmp"), "a palette"),
    ],
)
def test_a_fault_gets_one_line(folder, damage, message, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    model = hesscli.pack(RGB, synthetic=1, output=tmp_path / "model.h5").output
    damage(folder)
    result = run("info", model, "--data", folder)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1) and message in result.stderr


def test_bytes_with_a_loss_far_above_chance_get_the_command_to_paste(folder, tmp_path):
    model = hesscli.pack(RGB, synthetic=1, output=tmp_path / "model.h5").output
    assert (
        f"hesscli info {model} --data {folder} --scale 1/255" in run("info", model, "--data", folder).stdout
    )
    assert run_json("info", model, "--data", folder, "--scale", "1/255")["advice"] is None
    inside = preceded_by(
        stack((90, 3)), (5, 6, 3), Layer("scale", "Rescaling", {"scale": 1}), Layer("flat", "Flatten")
    )
    assert hesscli.info(inside, data=folder).setting.advice is None
