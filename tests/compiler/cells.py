"""Cells that between them need every kind of kernel. `xp` is NumPy or CuPy, and `n` sets the arrays' length."""

SETUP = """
def made(*shape):
    return xp.asarray(np.cos(np.arange(math.prod(shape)) * 1.7 + len(shape)).reshape(shape))
w, a = made(3) + 0.1, 0.7
t, rows, grid = made(n), made(n, 3), made(n // 40 + 2, 40)
pairs = xp.asarray(np.random.default_rng(0).integers(n, size=(2, n)))
shuffled = xp.asarray(np.random.default_rng(0).permutation(n))
"""
CELLS = {
    "chain": "xp.mean((w[0] * xp.exp(-a * t) * xp.cos(w[1] * t) + w[2] - t) ** 2)",
    "pairwise": "p = rows[:90] * w\nd = xp.sqrt(xp.sum((p[:, None] - p[None]) ** 2, axis=-1) + a**2)\nxp.sum((d - 1.5) ** 3 * (d < 1.5))",
    "sums": "g = xp.sin(grid * a + w[0])\nxp.sum(g.sum(0) ** 2) + xp.sum(g.mean(1) ** 2) * w[1] + (g.T[::-2] ** 2).sum() * w[2]",
    "three-axes": "g = xp.tanh(grid.reshape(-1, 5, 8) * a)\nxp.sum((g.sum((0, 2)) * w[0]) ** 2) + xp.sum(xp.cos(g.sum(1, keepdims=True) * w[1] + g * w[2]))",
    "stencil": "u = grid * a\nfor i in range(3):\n    u[1:-1, 1:-1] += w[i] * (u[2:, 1:-1] + u[1:-1, :-2] - 2 * u[1:-1, 1:-1])\nxp.sum(u**2)",
    "edges": "p = rows * w\nd = p[pairs[0]] - p[pairs[1]] * a\nxp.sum(xp.log(1 + xp.sum(d**2, 1)))",
    "scatter": "u, v = t * a, t * w[1]\nxp.add.at(u, pairs[0], t * w[0])\nv[shuffled[:20]] = w[2]\nxp.sum(u**2 * v)",
    "products": "h = xp.tanh((rows * a) @ xp.outer(w, w))\nxp.sum((h.T @ h @ w) ** 2) / n + h[:, 0] @ h[:, 1] / n",
    "choices": "x = t * a\nxp.sum(xp.where((x > w[0]) | ~(t < 0.5), xp.maximum(x, w[1]), xp.abs(x * w[2])) + xp.clip(x, -0.3, w[0] ** 2))",
    "scalars": "s = a\nfor i in range(60):\n    s = xp.sin(s * w[i % 3]) + t[i % n] / (2 + s * s)\ns",
    "growing": "s = 0\nfor i in range(1, 30):\n    s = s + xp.sum(xp.tanh(t[:i] * a + w[i % 3])) ** 2\ns",
    "single": "x = t.astype('f') * w.astype('f')[0] + 0.1\nxp.mean(xp.exp(x) * (x > 0.1)) * a + w @ w",
    "complex": "z = t * w[0] + 1j * a\nz.imag[::2] *= w[1]\nxp.sum(xp.abs(z * z + w[2]))",
    "moves": "u = xp.roll(grid * a, 3, 1) + xp.roll(grid * w[0], -1, 0)\nv = xp.stack([u[0], u[1] * w[1]], 1)\nxp.sum(xp.pad(v, 1, constant_values=2) ** 2 * xp.tile(w, 56).reshape(42, 4)) + xp.sum(xp.hstack([w, t * a, w[2]]) ** 3) + xp.sum(xp.roll(u, 5) * grid)",
    "extremes": "p = rows * w + a\nxp.sum(xp.max(p, 1) ** 2) + xp.min(p[:4], axis=(0, 1), keepdims=True).sum() + xp.linalg.norm(p, axis=1).mean() + xp.logaddexp(p, a).sum()",
    "powers": "x = 1.5 + t * w[0] * a\nxp.sum(x**-1.5 + x**7 + x**0.5 * w[1] + x ** w[2] + x**-1 + x**1 + x**0)",
    "letters": "m = (rows[:39] * w).reshape(-1, 3, 3)\nxp.sum((m @ m[0] @ m) ** 2) + xp.sum(xp.einsum('bii,bj,k->kjb', m, m[:, 0], w * a) ** 2) + xp.sum((w @ m) ** 2) + xp.einsum('ij,ij->i', rows * a, rows * w).var()",
    "systems": "m = rows[:3] * w + a * xp.eye(3)[::-1]\nxp.sum(xp.linalg.inv(m.T) ** 2) + xp.linalg.solve(m, w) @ w + xp.sum(xp.linalg.solve(m, rows[:5].T) ** 2)",
    "whole": "xp.sum((pairs[0] * a / n - w[0]) ** 2) + xp.max(t * w[1]) + xp.cumsum(t * w[2])[-1] ** 2",
}
