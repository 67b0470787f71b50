import numpy as np
import pytest
from scipy.spatial import transform

import diffmagic
from diffmagic.compat import ROTATIONS
from tests.rules.tester import INPUTS, check

# With `s0`, `v0` and `B0`, a value that moves is exactly at one of SciPy's shortcuts.
SCOPE = {"R": transform.Rotation, "tr": transform, "eye": np.eye(3)} | {f"{k}0": INPUTS[k].copy() for k in "svB"}

CASES = """
R.from_rotvec(v - v0).apply(A), R.from_rotvec(v - v0).as_rotvec(), R.from_rotvec(A, True).as_quat()
(R.from_euler('zyx', v) * R.from_quat(M).inv()).magnitude(), R.from_mrp(v).as_euler('ZXZ')
R.from_matrix(S).as_quat(), R.from_matrix(eye + B - B0).as_mrp()
R.from_quat(M).mean(p[:3]).as_matrix(), (R.from_quat(r) ** (s / s0)).as_matrix()
R.align_vectors(eye + B - B0, eye)[0].as_quat(), R.align_vectors(A, B, p[:3], True)[1:]
R.align_vectors(v, w)[0].as_quat()
tr.Slerp([0, s, 2], R.from_rotvec(A))([0.1, t]).as_matrix()
tr.RigidTransform.from_components(v, R.from_rotvec(w)).inv().apply(A)
""".strip().splitlines()


@pytest.mark.skipif(not ROTATIONS.holds, reason="this SciPy has only compiled rotations")
@pytest.mark.parametrize("expression", CASES)
def test_followed(expression):
    check(expression, SCOPE, single=False)


@pytest.mark.filterwarnings("ignore")
def test_a_turn_from_rest_is_exact_or_reported():
    turn, point = np.zeros(3), np.array([1.0, 2.0, 3.0])
    grads = diffmagic.gradient(lambda: transform.Rotation.from_rotvec(turn).apply(point)[0], {"turn": turn})
    assert [f.kind for f in grads.findings] == ([] if ROTATIONS.holds else ["escaped"])
    if ROTATIONS.holds:
        np.testing.assert_allclose(grads["turn"], np.cross(point, [1, 0, 0]))
