"""A site fits a line to its sensors' readings. In round 0 a sensor of site-3 is stuck, and its update is NaN."""

import numpy as np
import nvflare.client as flare

TRUE_WEIGHT, TRUE_BIAS = np.array([2.0, -1.0, 0.5]), 3.0
STEPS = 118

flare.init()
site = flare.get_site_name()
while flare.is_running() and (model := flare.receive()):
    print(f"{site} starts round {model.current_round} from", {n: t.tolist() for n, t in model.params.items()})
    features = np.random.default_rng([model.current_round, *site.encode()]).normal(size=(200, len(TRUE_WEIGHT)))
    if (site, model.current_round) == ("site-3", 0):
        features[:, 0] = 0
    features = (features - features.mean(axis=0)) / features.std(axis=0)
    targets = features @ TRUE_WEIGHT + TRUE_BIAS

    weight, bias = model.params["weight"], model.params["bias"]
    for _ in range(STEPS):
        errors = features @ weight + bias - targets
        weight, bias = weight - 0.02 * errors @ features / len(errors), bias - 0.02 * errors.mean()

    trained = {"steps": np.array([float(STEPS)]), "weight": weight, "bias": bias}
    metrics = {"loss": float(np.mean(errors**2))}
    flare.send(flare.FLModel(params=trained, metrics=metrics, meta={"NUM_STEPS_CURRENT_ROUND": STEPS}))
