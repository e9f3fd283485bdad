"""PyPOTS's GRU-D on the arrays in an .npz file: `fit FILE HIDDEN`, or `predict FILE HIDDEN MODELS`."""

import json
import sys
import time

import numpy as np
import torch
from pypots.classification import GRUD

task, arrays, hidden = sys.argv[1], np.load(sys.argv[2]), int(sys.argv[3])
test = {"X": arrays["test"]}
torch.manual_seed(0)


def network():
    return GRUD(*test["X"].shape[1:], 2, hidden, batch_size=64, epochs=100, patience=5, device="cpu", verbose=False)


if task == "fit":
    model = network()
    sets = [{"X": arrays[name], "y": arrays[f"{name}_labels"]} for name in ("train", "check")]
    started = time.perf_counter()
    model.fit(*sets)
    seconds = time.perf_counter() - started
    print(json.dumps({"seconds": seconds, "scores": model.predict_proba(test)[:, 1].tolist()}))
else:
    models = [network() for _ in range(int(sys.argv[4]))]
    started = time.perf_counter()
    for model in models:
        model.predict(test)
    print(json.dumps({"seconds": time.perf_counter() - started}))
