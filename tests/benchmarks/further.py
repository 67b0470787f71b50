"""Eight more programs, which lean on other operations. Most are written once, over an array module and a `scan`."""

from tests.benchmarks.workloads import Workload


def workload(setup, params, cell, ported=None):
    """`ported` is the cell with its loop as a `scan`, if it has one."""

    def port(xp, scan, variables):
        *body, last = (ported or cell).splitlines()
        space = vars(variables) | {"np": xp, "scan": scan}
        exec(f"def loss({', '.join(params.split())}):\n    " + "\n    ".join([*body, f"return {last}"]), space)
        return space["loss"]

    return Workload(setup, params, cell, port)


def looping(setup, params, start, state, body, end):
    """A loop over `items`, whose `body` updates the names in `state`."""
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    scanned = f"def step(state, item):\n    {state} = state\n{lines}    return {state}\n"
    return workload(
        setup,
        params,
        f"{start}\nfor item in items:\n{lines}{end}",
        f"{start}\n{scanned}{state} = scan(step, ({state}), items)\n{end}",
    )


FURTHER = {
    "pendulum": looping(
        "g, drag = 9.8, 0.1\nitems = rng.normal(size=3000)",
        "g drag",
        "x, v, total = 1.0 + 0 * g, 0 * g, 0 * g",
        "x, v, total",
        "v = v - 0.01 * (g * np.sin(x) + drag * v * np.abs(v))\nx = x + 0.01 * v\ntotal = total + (x - item) ** 2",
        "total",
    ),
    "kalman": looping(
        "F, H = np.eye(4) * 0.9 + rng.normal(size=(4, 4)) / 20, rng.normal(size=(2, 4))\n"
        "items, x0, Q, R = rng.normal(size=(200, 2)), np.zeros(4), np.eye(4) / 10, np.eye(2)",
        "F H",
        "x, P, total = x0, Q, 0 * F[0, 0]",
        "x, P, total",
        "x, P = F @ x, F @ P @ F.T + Q\nS, miss = H @ P @ H.T + R, item - H @ x\nK = P @ H.T @ np.linalg.inv(S)\n"
        "x, P = x + K @ miss, P - K @ H @ P\ntotal = total + miss @ np.linalg.solve(S, miss)",
        "total",
    ),
    "wave": looping(
        "c, start, items = rng.uniform(0.1, 0.2, (64, 64)), rng.normal(size=(64, 64)), np.zeros(100)",
        "c",
        "u, old = start, start",
        "u, old",
        "near = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)\n"
        "u, old = 2 * u - old + c * (near - 4 * u), u",
        "np.sum(u**2)",
    ),
    "orbit": looping(
        "v0, x0, items = np.array([0.1, 0.9, 0.2]), np.array([1.0, 0, 0]), np.zeros(1000)",
        "v0",
        "x, v = x0, v0",
        "x, v",
        "v = v - 0.01 * x / np.linalg.norm(x) ** 3\nx = x + 0.01 * v + 1e-4 * np.stack([v[1], -v[0], v[2]])",
        "np.sum(x**2)",
    ),
    "logistic": workload(
        "w, X = rng.normal(size=50) / 7, rng.normal(size=(50_000, 50))\ny = rng.integers(2, size=50_000) * 1.0",
        "w",
        "z = X @ w\nnp.mean(np.logaddexp(0 * z, z) - y * z) + 0.01 * w @ w",
    ),
    "mixture": workload(
        "mu, s, x = rng.normal(size=(8, 5)), np.zeros(8), rng.normal(size=(20_000, 5))",
        "mu s",
        "p = -np.sum((x[:, None] - mu) ** 2, 2) * np.exp(-2 * s) / 2 - 5 * s\ntop = np.amax(p, 1)\n"
        "-np.mean(top + np.log(np.sum(np.exp(p - top[:, None]), 1)))",
    ),
    "process": workload(
        "scale, noise = 1.0, 0.1\nt, y, eye = rng.uniform(0, 10, 400), rng.normal(size=400), np.eye(400)",
        "scale noise",
        "K = np.exp(-((t[:, None] - t) / scale) ** 2) + noise * eye\n"
        "y @ np.linalg.solve(K, y) + 2 * np.sum(np.log(np.diag(np.linalg.cholesky(K))))",
    ),
    "mesh": workload(
        "pos = rng.normal(size=(20_000, 3))\ni = rng.integers(20_000, size=200_000)\n"
        "j = (i + rng.integers(1, 100, i.size)) % 20_000",
        "pos",
        "np.sum((np.sqrt(np.sum((pos[i] - pos[j]) ** 2, 1)) - 1) ** 2)",
    ),
}
