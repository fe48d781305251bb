"""A number means one class: in training, in each evaluator, after a resume and in a prediction."""

import json
import shutil
import types

import flax.linen as nn
import numpy as np
import pytest
import safetensors
from PIL import Image

from kauldron_lite import kd, kontext
from kauldron_lite._errors import UserError
from kauldron_lite.data import check_classes
from kauldron_lite.data.loaders import ImageFolder, Split, Table
from tests import toys

ANIMALS = ["ant", "bee", "cow"]
GRAIN = {"shuffle": False, "batch_size": 1, "num_workers": 0}


class Flat(nn.Module):
    x: kontext.Key = "batch.image"

    @nn.compact
    def __call__(self, x):
        logits = nn.Dense(4)(x.reshape(x.shape[0], -1).astype(float))
        return {"logits": logits, "other": logits}


def folder(path, names, **options):
    shutil.rmtree(path, ignore_errors=True)
    for name in names:
        (path / name).mkdir(parents=True)
        for n in range(4):
            Image.new("L", (1, 1)).save(path / name / f"{n}.png")
    return ImageFolder(path, **options)


def table(path, names, **options):
    path = path.with_suffix(".csv")
    path.write_text("\n".join(["size,animal", *(f"1,{name}" for name in names * 4)]))
    defaults = {"columns": {"image": ["size"], "label": "animal"}, "classes": ["animal"]}
    return Table(path, **defaults | options)


def in_memory(loader, **fields):
    return kd.data.InMemoryPipeline(loader=loader, batch_size=1, **fields)


def hugging_face(_, names):
    import datasets

    rows = datasets.Dataset.from_dict({"image": [[1.0]] * len(names), "label": names})
    rows = rows.cast_column("label", datasets.ClassLabel(names=names))
    return kd.data.py.DataSource(rows, **GRAIN)


class Own:
    def __init__(self, names):
        self.names = names

    def __call__(self):
        return {"image": np.ones((len(self.names), 1)), "label": np.arange(len(self.names))}

    def classes_by_field(self):
        return {"label": np.array(self.names)}


SOURCES = {
    "ImageFolder": lambda *args: in_memory(folder(*args)),
    "Table": lambda *args: in_memory(table(*args)),
    "Split": lambda *args: in_memory(Split(loader=table(*args), split="train")),
    "a loader of one's own": lambda _, names: in_memory(Own(names)),
    "ClassLabel": hugging_face,
    "Mix": lambda *args: kd.data.py.Mix([hugging_face(*args)], **GRAIN),
}


def trainer(train_ds, eval_ds=None, evaluator=None, **fields):
    evaluator = {"run": kd.evals.EveryNSteps(9), "ds": eval_ds} | (evaluator or {})
    evals = {"test": kd.evals.Evaluator(**evaluator)} if eval_ds else {}
    return toys.trainer(model=Flat(), train_ds=train_ds, evals=evals, num_train_steps=1, **fields)


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_an_evaluator_that_numbers_them_otherwise_is_refused(source, tmp_path, caplog):
    train = source(tmp_path / "train", ANIMALS)
    error = (
        r"evals.test has the classes \['bee', 'cow'\] in 'label'.* 'bee' is number 0 here, and 1"
    )
    with pytest.raises(UserError, match=error):
        trainer(train, source(tmp_path / "test", ["bee", "cow"])).train()
    trainer(train, source(tmp_path / "test", ["ant", "bee"])).check()
    assert "classes" not in caplog.text


def test_every_loader_with_classes_declares_them():
    loaders = [getattr(kd.data.loaders, name) for name in kd.data.loaders.__all__]
    numbering = [x for x in loaders if {"classes", "loader"} & set(x.__dataclass_fields__)]
    assert len(numbering) >= 3
    assert [x for x in numbering if not hasattr(x, "classes_by_field")] == []


@pytest.mark.parametrize("loader", [folder, table])
def test_shared_classes_pass(loader, tmp_path, caplog):
    train = loader(tmp_path / "train", ANIMALS)
    test = loader(tmp_path / "test", ["bee", "cow"], classes=train)
    trainer(in_memory(train), in_memory(test)).check()
    assert not caplog.text


def test_a_set_of_classes_has_one_order(tmp_path):
    names = list("abcdefghij")
    assert folder(tmp_path / "a", ["a"], classes=set(names)).vocabulary() == names
    assert table(tmp_path / "a", ["a"], classes={"animal": set(names)}).vocabulary() == {
        "animal": names
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"run": kd.evals.StandaloneLastCheckpoint()},
        {"losses": {}},
        {"transforms": [kd.data.ValueRange(key="image", vrange=(0, 1))]},
        {
            "transforms": [
                kd.data.Elements(keep=["image", "label"]),
                kd.data.Rearrange(key="label", pattern="... -> ... 1"),
            ]
        },
    ],
)
def test_what_cannot_mend_the_numbers_is_no_excuse(fields, tmp_path):
    fields = dict(fields)
    test = in_memory(Own(["bee", "cow"]), transforms=fields.pop("transforms", ()))
    with pytest.raises(UserError, match="'bee' is number 0"):
        trainer(in_memory(Own(ANIMALS)), test, fields).check()


OTHER_HEAD = {"acc": kd.metrics.Accuracy(logits="preds.other", labels="batch.label")}


@pytest.mark.parametrize(
    ("names", "transforms", "evaluator"),
    [
        (["bee", "cow"], [lambda x: {**x, "label": x["label"] + 1}], {}),
        (
            ["bee", "cow"],
            [],
            {"losses": {"size": kd.losses.Value(values="preds.logits")}, "metrics": {}},
        ),
        (["bee", "cow"], [], {"losses": {}, "metrics": OTHER_HEAD}),
        (["Ameise", "Biene", "Kuh"], [], {}),
        ([*ANIMALS, "dog"], [], {}),
    ],
    ids=["renumbered", "unread", "another head", "other names", "one more"],
)
def test_what_may_be_meant_is_a_warning(names, transforms, evaluator, caplog):
    trainer(
        in_memory(Own(ANIMALS)), in_memory(Own(names), transforms=transforms), evaluator
    ).check()
    assert "evals.test has the classes" in caplog.text


def test_an_evaluator_of_ones_own_is_checked(caplog):
    class Probe(kd.evals.EvaluatorBase):
        ds: kd.data.Pipeline

    probe = Probe(run=kd.evals.EveryNSteps(9), ds=in_memory(Own(["bee"])))
    trainer(in_memory(Own(ANIMALS))).replace(evals={"probe": probe}).check()
    assert "evals.probe has the classes" in caplog.text


def test_the_parts_of_a_mix_are_checked(caplog):
    parts = [hugging_face(None, names) for names in (ANIMALS, ANIMALS[::-1])]
    trainer(kd.data.py.Mix(parts, **GRAIN)).check()
    assert "Mix.datasets[1] has the classes ['cow', 'bee', 'ant']" in caplog.text


def test_one_hot_features_are_checked(tmp_path):
    columns = {"image": ["size", "animal"], "label": "size"}
    train, test = (
        in_memory(table(tmp_path / name, names, columns=columns))
        for name, names in [("train", ANIMALS), ("test", ["bee", "cow", "dog"])]
    )
    with pytest.raises(UserError, match=r"in 'image/animal'.* 'bee' is number 0 here"):
        trainer(train, test).check()
    model = kd.export.TrainedModel(run := trainer(train), run.init_state())
    with pytest.raises(UserError, match=r"The data has the classes .* in 'image/animal'"):
        model.predict(test)


def test_a_tables_classes_are_those_of_the_rows_that_were_loaded(tmp_path):
    ds = in_memory(loader := table(tmp_path / "t", ANIMALS))
    assert ds.num_examples == 12
    table(tmp_path / "t", ["bee"])
    assert loader.classes_by_field() == {"label": ANIMALS}
    loader()
    assert (loader.classes_by_field(), ds.classes_by_field()) == (
        {"label": ["bee"]},
        {"label": ANIMALS},
    )


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("classes")
    exporter = kd.export.JaxModelExporter(platforms=["cpu"])
    state, _ = trainer(in_memory(Own(ANIMALS)), workdir=workdir, exporter=exporter).train()
    return workdir, state


@pytest.fixture
def run(finished, tmp_path):
    return types.SimpleNamespace(
        workdir=shutil.copytree(finished[0], tmp_path / "run"), state=finished[1]
    )


def stored(workdir):
    return json.loads((workdir / "batch_classes.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("names", [["bee", "cow", "dog"], ["bee", "cow"]])
def test_a_resume_with_other_classes_is_refused(run, names):
    resumed = trainer(in_memory(Own(names)), workdir=run.workdir).replace(num_train_steps=2)
    for attempt in resumed.check, resumed.train:
        with pytest.raises(UserError, match=r"train_ds has .* but the run so far has \['ant'"):
            attempt()
    assert stored(run.workdir) == {"label": ANIMALS}


def test_a_renamed_class_or_a_state_in_hand_goes_on_with_a_warning(run, capsys):
    for step, names, state in (
        (2, ["bee", "cow", "dog"], run.state),
        (3, ["bee", "cow", "fox"], None),
    ):
        trainer(in_memory(Own(names)), workdir=run.workdir).replace(num_train_steps=step).train(
            state
        )
        assert "train_ds has the classes" in "".join(capsys.readouterr())
        assert stored(run.workdir) == {"label": names}


def test_data_that_names_no_classes_leaves_none_behind(run):
    unnamed = trainer(in_memory(Own(ANIMALS).__call__), workdir=run.workdir)
    unnamed.replace(num_train_steps=2).train()
    assert kd.export.load(run.workdir, model=Flat()).classes == {}


def test_jobs_that_only_evaluate_are_checked_against_the_run(run, tmp_path):
    late = {"run": kd.evals.StandaloneLastCheckpoint()}
    test = in_memory(Own(["bee", "cow"]))
    watcher = trainer(in_memory(Own(ANIMALS)), test, late, workdir=run.workdir)
    evals = {"test": kd.evals.Evaluator(**late, ds=test, metrics=OTHER_HEAD)}
    alone = kd.train.Trainer.eval_only(aux={"workdir": run.workdir}, model=Flat(), evals=evals)
    for attempt in watcher.continuous_eval, alone.check, alone.train, alone.continuous_eval:
        with pytest.raises(UserError, match="'bee' is number 0 here, and 1"):
            attempt()


def test_a_prediction_and_an_export_name_them(run, tmp_path, caplog):
    trained = kd.export.load(run.workdir, model=Flat())
    assert trained.classes == {"label": ANIMALS}
    trained.predict(unlabelled := in_memory(Own(["unknown"])))
    assert not caplog.text
    trained.predict(unlabelled, ["preds", "batch.label"])
    assert "The data has the classes ['unknown']" in caplog.text
    trained.export(tmp_path / "out", platforms=["cpu"])
    for path in tmp_path / "out/model.safetensors", run.workdir / "train_model.safetensors":
        with safetensors.safe_open(path, "numpy") as file:
            assert json.loads(file.metadata()["classes"]) == {"label": ANIMALS}


def test_a_class_is_the_same_as_an_integer_and_as_a_float(caplog):
    ds = types.SimpleNamespace(classes_by_field=lambda: {"label": [0.0, 1.0]})
    check_classes({"label": [0, 1]}, ds, "eval", "train", ["batch.label"], "")
    assert not caplog.text
