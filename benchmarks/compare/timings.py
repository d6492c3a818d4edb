"""Prints one timing as JSON. It runs on another commit's package too, so it uses only what every release offers."""

import json
import subprocess
import sys
import time
from statistics import median

import workbench as wb
from benchmarks.jobs import CNN, MLP, job_data, train
from benchmarks.steps import random_data, step_seconds
from tests.browser.example import EXAMPLE
from tests.models import ds_cnn, mobilenet_v3, resnet8


def first_progress() -> float:
    """From starting Python until the README's example prints progress."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", f"{EXAMPLE}experiment.run()"], stdout=subprocess.PIPE) as child:
        next(line for line in child.stdout if b"superbatch" in line)
        child.kill()
        return time.perf_counter() - start


def tuners_answer() -> float:
    """From moving a slider until the Tuner has trained and drawn the new run."""
    names: dict = {}
    exec(EXAMPLE, names)
    tuner = wb.Tuner(names["experiment"])
    tuner.controls["train_on_change"].value = True
    tuner.train()
    tuner.wait()
    answers = []
    for index in range(5):
        start = time.perf_counter()
        tuner.controls["final_sparsity"].value = 0.951 + index / 1000
        tuner.wait()
        answers.append(time.perf_counter() - start)
    assert [run.status for run in tuner.runs.values()] == ["finished"] * 7
    return median(answers)


def dense_step(model: wb.nn.Sequential, shape: tuple[int, ...]) -> float:
    return step_seconds(model, random_data(shape, model.output_shape(shape)[0], 1024), 128, 0.5)


TIMINGS = {
    "MLP job": lambda: median(train(MLP, job_data(), seed).seconds for seed in range(3)),
    "CNN job": lambda: train(CNN, job_data(), 0).seconds,
    "DS-CNN step": lambda: dense_step(*ds_cnn()),
    "ResNet-8 step": lambda: dense_step(*resnet8()),
    "MobileNetV3 step": lambda: dense_step(*mobilenet_v3()),
    "first progress": lambda: median(first_progress() for _ in range(3)),
    "Tuner's answer": tuners_answer,
}

if __name__ == "__main__":
    print(json.dumps({"seconds": TIMINGS[sys.argv[1]]()}))
