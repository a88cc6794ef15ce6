"""Train, validate and test with Pointcept's own engines, and print the times as a line of JSON.

It takes one GPU's share of the stock recipes: three scenes in a batch, and six workers.
"""

import argparse
import json
import logging
import tempfile
import time
from importlib import import_module
from itertools import chain
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from benchmarks.measure import Row
from benchmarks.pointcept_checkout import WAYS, open_checkout

BATCH, WORKERS = 3, 6
KEPT = 10  # batches, for the steps without a loader


class _Watch:
    """A hook that notes each step's end and loss. Pointcept's hooks have waited for the GPU."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.ends: list[float] = []
        self.losses: list[float] = []
        self.batches: list[dict[str, Any]] = []  # the last ones, as the loader gave them

    def __getattr__(self, event: str) -> Any:
        return lambda: None

    def before_step(self) -> None:
        if self.trainer.comm_info["iter"] >= len(self.trainer.train_loader) - KEPT:
            self.batches.append(dict(self.trainer.comm_info["input_dict"]))

    def after_step(self) -> None:
        self.losses.append(self.trainer.storage.history("loss").val)
        self.ends.append(time.perf_counter())


def _trained(options: argparse.Namespace, save_path: str, seed: int) -> tuple[Any, _Watch]:
    defaults, train = (import_module(f"pointcept.engines.{x}") for x in ("defaults", "train"))
    logging.disable(logging.INFO)
    scenes = 4  # in each of our datasets
    settings = dict(save_path=save_path, enable_wandb=False, seed=seed, eval_epoch=1)
    settings |= dict(batch_size=BATCH, num_worker=WORKERS, epoch=options.steps * BATCH // scenes)
    settings |= {f"data.{x}.data_root": str(options.scenes) for x in ("train", "val", "test")}
    path = str(options.checkout / "configs" / f"{options.config}.py")
    config = defaults.default_setup(defaults.default_config_parser(path, settings))
    config.hooks = [
        x for x in config.hooks if x.type not in ("CheckpointSaver", "PreciseEvaluator")
    ]
    trainer = train.TRAINERS.build(dict(type=config.train.type, cfg=config))
    trainer.hooks.append(watch := _Watch(trainer))
    trainer.train()
    trainer.hooks.remove(watch)
    trainer.train_loader._iterator._shutdown_workers()  # At exit, each would take 5 seconds.
    return trainer, watch


def _testing_time(trainer: Any) -> float:
    settings = dict(cfg=trainer.cfg, model=trainer.model, **trainer.cfg.test)
    tester = import_module("pointcept.engines.test").TESTERS.build(settings)
    start = time.perf_counter()
    tester.test()
    return (time.perf_counter() - start) / len(tester.test_loader) * 1e3


def _step_time_at_hand(trainer: Any, batches: list[dict[str, Any]]) -> float:
    """Go four times through batches that have been loaded, and time all but the first."""
    trainer.model.train()
    ends: list[float] = []
    with trainer.storage:
        for _ in range(4):
            trainer.scheduler = trainer.build_scheduler()  # It refuses steps beyond its last.
            for batch in batches:
                trainer.comm_info.update(iter=len(ends), input_dict=dict(batch))
                trainer.before_step(), trainer.run_step(), trainer.after_step()
                ends.append(time.perf_counter())
    return _mean_step(ends)


def _mean_step(ends: list[float]) -> float:
    """Leave out the first quarter. By then the batches are used up that the workers made ahead."""
    steady = ends[len(ends) // 4 :]
    return (steady[-1] - steady[0]) / (len(steady) - 1) * 1e3


def _loading_time(dataset: Any, samples: int = 12) -> float:
    for index in range(2):  # After a fork, the first write to each page is slow.
        dataset[index]
    start = time.process_time()
    for index in range(samples):
        dataset[index]
    return (time.process_time() - start) / samples * 1e3


def run(options: argparse.Namespace, save_path: str) -> Row:
    open_checkout(options.checkout, options.way)
    start = time.perf_counter()
    trainer, watch = _trained(options, save_path, seed=1)
    row: Row = {"Step, ms": _mean_step(watch.ends)}
    if not options.only_train:
        row["Batches at hand, ms"] = _step_time_at_hand(trainer, watch.batches)
    row["Ten steps, s"] = watch.ends[:10][-1] - start
    tenth = max(len(watch.losses) // 10, 1)
    row["Loss"] = [mean(watch.losses[i : i + tenth]) for i in range(0, len(watch.losses), tenth)]
    further = (_trained(options, save_path, seed)[0] for seed in range(2, options.seeds + 1))
    row["mIoU"] = [float(x.comm_info["current_metric_value"]) for x in chain([trainer], further)]
    if not options.only_train:
        row["Testing a scene, ms"] = _testing_time(trainer)
        torch.set_num_threads(1)  # as in a worker
        row["Loading a sample, ms"] = _loading_time(trainer.train_loader.dataset)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pointcept_run", description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("config", help="such as scannet/semseg-pt-v3m1-0-base")
    parser.add_argument("scenes", type=Path, help="a dataset of four scenes for that config")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=1, help="train so often, for further mIoUs")
    parser.add_argument("--only-train", action="store_true", help="time only the steps as they run")
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(run(parser.parse_args(), folder)))


if __name__ == "__main__":
    main()
