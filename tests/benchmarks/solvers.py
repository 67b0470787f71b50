"""Time the value and gradient of a loss through SciPy's solvers, as a multiple of the plain loss.

python -m tests.benchmarks.solvers [WORD...]
"""

import sys
import time
import warnings

import numpy as np
from scipy.integrate import odeint, quad, solve_ivp

import diffmagic
from diffmagic.model.findings import GradientWarning
from tests.benchmarks.harness import best, span, table

TIGHT = {"rtol": 1e-8, "atol": 1e-10}
GRID = np.linspace(0, 1, 102)[1:-1]
COUPLING = np.random.default_rng(0).normal(size=(6, 6))


def herds(t, y, a, b, c, d):
    return [a * y[0] - b * y[0] * y[1], d * y[0] * y[1] - c * y[1]]


def epidemic(t, y, beta, gamma):
    s, i, _ = y
    return -beta * s * i, beta * s * i - gamma * i, gamma * i


def pendulum(t, y, g, drag):
    return np.array([y[1], -g * np.sin(y[0]) - drag * y[1]])


def network(t, y, gain, leak):
    return np.tanh(gain * (COUPLING @ y)) - leak * y


def front(t, u, diffusion, growth):
    change = growth * u * (1 - u)
    change[1:-1] += diffusion * 1e4 * (u[2:] - 2 * u[1:-1] + u[:-2])
    return change


def robertson(t, y, a, b, c):
    return [-a * y[0] + b * y[1] * y[2], a * y[0] - b * y[1] * y[2] - c * y[1] ** 2, c * y[1] ** 2]


def relaxation(t, y, mu):
    return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]


def ivp(f, end, y0, *parameters, **options):
    times = np.linspace(0, end, 60)
    return lambda *p: np.sum(solve_ivp(f, (0, end), y0, t_eval=times, args=p, **options).y ** 2), parameters


def lsoda(f, end, y0, *parameters):
    return lambda *p: np.sum(odeint(f, y0, np.linspace(0, end, 60), p, tfirst=True) ** 2), parameters


HERDS = herds, 30, [10.0, 5.0], 0.8, 0.1, 0.6, 0.05
EPIDEMIC = epidemic, 100, [0.99, 0.01, 0.0], 0.4, 0.1
PENDULUM = pendulum, 10, [1.0, 0.0], 9.8, 0.3
NETWORK = network, 10, np.linspace(-1, 1, 6), 0.8, 0.5
FRONT = front, 5, np.exp(-50 * (GRID - 0.5) ** 2), 1e-3, 1.0
STIFF_FRONT = front, 2, np.exp(-50 * (GRID - 0.5) ** 2), 0.1, 1.0
ROBERTSON = robertson, 1e3, [1.0, 0.0, 0.0], 0.04, 1e4, 3e7
MODELS = HERDS, EPIDEMIC, PENDULUM, NETWORK, FRONT
PROBLEMS = {
    "`solve_ivp` at tight tolerances": [
        *(ivp(*model, **TIGHT) for model in MODELS),
        ivp(*HERDS, method="DOP853", **TIGHT),
    ],
    "`solve_ivp` at the default tolerances": [ivp(*model) for model in MODELS],
    "`odeint`": [lsoda(*model) for model in MODELS],
    "Stiff solvers": [
        ivp(*ROBERTSON, method="BDF", rtol=1e-6, atol=1e-10),
        ivp(*ROBERTSON, method="Radau", rtol=1e-6, atol=1e-10),
        ivp(relaxation, 100, [2.0, 0.0], 100.0, method="LSODA", **TIGHT),
        ivp(*STIFF_FRONT, method="BDF", rtol=1e-6),
    ],
    "`quad`": [
        (lambda a: quad(lambda x: np.exp(-a * x * x), 0, 3)[0], (0.7,)),
        (lambda a: quad(lambda x: x**a * np.exp(-x), 0, np.inf)[0], (0.7,)),
    ],
}


def multiple(loss, parameters):
    gradient = diffmagic.grad(loss, tuple(range(len(parameters))))
    return best(gradient, *parameters, clock=time.process_time) / best(loss, *parameters, clock=time.process_time)


def main(words):
    warnings.simplefilter("ignore", GradientWarning)  # some solutions drift at the default tolerances
    names = [name for name in PROBLEMS if not words or any(word in name for word in words)]
    rows = ([name, len(PROBLEMS[name]), span([multiple(*problem) for problem in PROBLEMS[name]])] for name in names)
    table(["Solver", "Problems", "Times the plain solve"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
