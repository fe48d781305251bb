import pathlib

import pandas as pd
import pytest

from kauldron_lite import kd, konfig
from tests import toys

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"


def final_accuracy(spec, workdir):
    cfg = konfig.ConfigFile(f"{CONFIGS}/{spec}").build({"num_train_steps": 30})
    sharding = kd.sharding.ShardingStrategy(devices=1)
    konfig.resolve(cfg).replace(sharding=sharding, workdir=workdir).train()
    return toys.rows(workdir, "eval")[-1]["metrics/accuracy"]


def test_a_table_saved_by_a_german_spreadsheet_trains(tmp_path):
    rows = [f"Auto {i};{900 + 500 * (i % 3) + i},5;1;{'ABC'[i % 3]}" for i in range(60)]
    path = tmp_path / "my cars.csv"
    path.write_text("\r\n".join(["Name;Gewicht (kg);Sitze;Größe", *rows]), encoding="utf-8-sig")
    assert final_accuracy(f"table.py:path={path},label=Größe", tmp_path / "run") == 1


def test_a_table_with_gaps_and_words_trains_but_not_on_a_label_of_fractions(tmp_path):
    rows = [f"{'xyz'[i % 3]},{i / 8 if i else ''},{'ABC'[i % 3]}" for i in range(60)]
    (path := tmp_path / "t.csv").write_text("\n".join(["city,size,label", *rows]))
    spec = f'table.py:path={path},fill={{"size":0}}'
    assert final_accuracy(f'{spec},features=("city","size")', tmp_path / "run") == 1
    with pytest.raises(SystemExit, match="'size' holds fractions"):
        final_accuracy(f'{spec},label=size,features=("city",)', tmp_path / "other")


def test_an_image_folder_trains(tmp_path):
    spec = f"image_folder.py:path={toys.colour_folder(tmp_path / 'colours')},size=8"
    assert final_accuracy(spec, tmp_path / "run") == 1


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("unnamed", lambda frame, path: frame.to_csv(path)),
        ("Unnamed: 0", lambda frame, path: frame.to_csv(path, index_label="Unnamed: 0")),
        ("index", lambda frame, path: frame.reset_index().to_csv(path, index=False)),
        ("CarId", lambda frame, path: frame.to_csv(path, index_label="CarId")),
        ("__index_level_0__", lambda frame, path: frame.to_parquet(path, index=True)),
    ],
)
def test_a_row_number_is_no_feature(tmp_path, capsys, name, save):
    columns = {"width": range(20), "shop_id": [1, 2] * 10, "label": ["a", "b"] * 10}
    path = tmp_path / ("t.parquet" if name.startswith("_") else "t.csv")
    save(pd.DataFrame(columns).sample(frac=1, random_state=0), path)
    cfg = konfig.ConfigFile(f"{CONFIGS}/table.py:path={path}").build({})
    assert list(cfg.train_ds.loader.loader.columns["features"]) == ["width", "shop_id"]
    assert f"Leaving out {name!r}" in capsys.readouterr().out


def test_the_table_config_takes_the_options_that_errors_advise(tmp_path):
    (path := tmp_path / "t.csv").write_text("mass,label\nkg,\n" + "1,a\n2,b\n" * 10)
    cfg = konfig.ConfigFile(f'{CONFIGS}/table.py:path={path},options={{"skip_lines":[2]}}').build(
        {}
    )
    assert konfig.resolve(cfg.train_ds).num_examples == 18
