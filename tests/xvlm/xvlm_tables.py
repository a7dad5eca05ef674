"""The demo's entries as the tables that users have."""

import csv
import json

from data.xvlm.demo import DEMO, write_demo

KINDS = {  # the demo's annotation files for each task
    "pretrain_4m_base": "captions",
    "retrieval": "captions",
    "re_bbox": "places",
    "captioning": "captions",
    "coco_capt_domain": "captions",
    "coco_captioning_scst": "captions",
    "vqa": "vqa",
    "nlvr": "nlvr",
    "grounding": "refs",
    "refcoco_weakly": "refs",
    "refcoco_block_num_search": "refs",
}


def entries(task, split, count):
    """With absolute paths, and one caption in each."""
    if not DEMO.exists():
        write_demo()
    found = json.loads((DEMO / f"{KINDS[task]}_{split}.json").read_text())[:count]
    for entry in found:
        entry.pop("split", None)
        if "images" in entry:
            entry["images"] = [str(DEMO / name) for name in entry["images"]]
        else:
            entry["image"] = str(DEMO / entry["image"])
        if isinstance(entry.get("caption"), list):
            (entry["caption"],) = entry["caption"]
    return found


def write(path, rows):
    """In the format of its suffix. A CSV gets lists as pandas writes them."""
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with open(path, "w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def flags(task, folder, suffix="jsonl"):
    """Writes train.<suffix> and val.<suffix>, and returns the flags of a short run on them."""
    train = write(folder / f"train.{suffix}", entries(task, "train", 24))
    val = write(folder / f"val.{suffix}", entries(task, "val", 12))
    short = "--steps 2 --eval_every 0 --eval_samples 0 --max_length 8 --sc_train_sample_n 2"
    return f"--task {task} --train_data {train} --val_data {val} {short}"
