import copy

import numpy as np
import pytest
import scipy.sparse as sp

import diffmagic
from diffmagic.capture.state.snapshot import Snapshot
from tests.rules.tester import check

ROWS, COLUMNS = np.array([0, 2, 2, 1, 0, 2]), np.array([1, 0, 3, 1, 1, 2])
PLAIN = np.array([[1.0, 0, 2, 0], [0, 0, 3, -1], [4, 0.5, 0, 0]])


def triplets(values, kind=sp.csr_array):
    return kind((values, (ROWS, COLUMNS)), shape=(3, 4))


def assembled(kind, values):
    matrix = kind((3, 4))
    matrix[0, 0] = 2.0
    for i, j, value in zip(ROWS, COLUMNS, values, strict=True):
        matrix[i, j] += value
    matrix[2, 0] *= matrix[0, 1]
    first = matrix.toarray()
    matrix[1, 1] = 5.0
    matrix[-1, -1] -= values[0]
    return first + matrix.tocsr().toarray()


def with_boundary(values, row):
    matrix = triplets(values).tolil()
    matrix[0, :] = 0
    matrix[1] = row
    matrix[[0, 2], [0, 3]] = values[:2]
    matrix[1:, 1:2] = values[2:4, None]
    matrix.setdiag(values[3:5], 2)
    return matrix.toarray()


def through_data(values, scale):
    matrix = sp.csr_matrix(PLAIN)
    shared = matrix.T
    matrix.data[:] = values
    before = matrix @ np.arange(4.0)
    matrix.data *= scale
    matrix *= scale
    rebuilt = matrix + matrix
    rebuilt.data = rebuilt.data**2
    return before, shared.toarray(), rebuilt.toarray()


def changed_after_use(x):
    matrix = sp.csr_array(PLAIN)
    first = matrix @ x
    matrix[0, 0] = 7.0
    second = matrix @ x
    matrix.data[1] = -3.0
    matrix *= 2
    return first, second, matrix @ x


def accumulated(kind, values):
    total = kind((3, 4))
    total += triplets(values, kind=sp.csr_matrix)
    total -= triplets(values**2, kind=sp.csr_matrix)
    total *= values[0]
    total /= values[1]
    return copy.deepcopy(total).toarray()


SCOPE = {name: value for name, value in globals().items() if not name.startswith("_")}
SCOPE |= {"C": sp.csr_array(PLAIN), "OLD": sp.csc_matrix(PLAIN), "BAND": sp.diags([1.0, -2.0], [0, 1], shape=(3, 3))}


@pytest.mark.parametrize(
    "expression",
    [
        "C @ r, v @ C, OLD * r, v * OLD, C.dot(K), M.T @ OLD, C.T @ v, BAND @ (BAND @ v), OLD @ [s, t, s, 1.0]",
        "(s * C + C / t - C.multiply(M)).toarray(), (C * r).toarray(), C + M, M - C, C @ z[:4]",
        "(triplets(x) @ r, v @ triplets(x, sp.coo_matrix), triplets(x, sp.csc_array).T @ A, PLAIN.T @ triplets(x))",
        "triplets(z) @ z[:4], triplets(z).conj().toarray(), triplets(z).real.toarray()",
        "triplets(x0).toarray(), (triplets(x) - triplets(x0 * 0 + x)).toarray(), sp.csr_array(x0.reshape(2, 3)) @ v",
        "sp.csr_array((x, [3, 0, 1, 1, 0, 2], [0, 2, 4, 6])).toarray()",
        "sp.coo_array(([s, 2.0], ([0, 1], [1, 1]))).sum()",
        "sp.diags([v[:2], -s, w[1:]], [-1, 0, 1], shape=(3, 3), format='csc').toarray(), sp.diags(x) @ y",
        "sp.diags([s, 1.0], [0, 1], shape=(3, 3)).toarray(), sp.spdiags(A, [0, 1, -1], 3, 3).toarray()",
        "sp.diags_array(v, offsets=1).toarray(), sp.dia_array((M, [0, 2, -1]), shape=(4, 4)).toarray()",
        "(triplets(x) @ triplets(y).T).toarray(), (OLD.T * triplets(x, sp.csr_matrix)).toarray()",
        "(triplets(x) * triplets(y)).toarray(), (sp.csr_matrix(A) ** 3).toarray(), (triplets(x) ** 2).toarray()",
        "sp.kron(triplets(x), sp.eye(2) * s).toarray(), sp.kronsum(sp.diags(v), BAND * s).toarray()",
        "sp.bmat([[triplets(x), None], [C, sp.diags(v)]]).toarray(), sp.block_diag([A, C * s]).toarray()",
        "sp.hstack([triplets(x), C]).toarray(), sp.vstack((OLD, triplets(x)), format='csr').toarray()",
        "triplets(x)[1:, ::-1].toarray(), triplets(x)[[2, 0]][:, [1, 3]].toarray()",
        "triplets(x)[0, 1], triplets(x)[1, 0]",
        "triplets(x).diagonal(1), triplets(x).trace(), sp.tril(triplets(x)).toarray()",
        "triplets(x).reshape(2, 6).toarray()",
        "triplets(x).sum(0), triplets(x).sum(axis=-1), triplets(x).mean(), np.sum(abs(-triplets(x))), triplets(x).data",
        "(s * OLD).sum(axis=1).A1, np.asarray((s * OLD).todense()), np.array((s * OLD).sum(0).flatten())",
        "sum([triplets(x), triplets(y)]).toarray(), (triplets(x) / p[:4]).toarray(), (s * sp.identity(3)) @ v",
        "assembled(sp.lil_matrix, x), assembled(sp.dok_array, x), assembled(sp.csr_array, x)",
        "with_boundary(x, r)",
        "through_data(x, s)",
        "changed_after_use(r)",
        "accumulated(sp.lil_matrix, p), accumulated(sp.csr_matrix, p)",
    ],
)
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_rule(expression):
    check(expression, SCOPE)


def truncated(x):
    matrix = sp.lil_array((2, 2), dtype=int)
    matrix[0, 0] = x[0]
    return matrix.sum()


def resized(x):
    matrix = triplets(x)
    matrix.resize((2, 2))
    return matrix.sum()


def written_while_shared(x):
    matrix = sp.csr_array(PLAIN)
    shared = matrix.T
    matrix[0, 0] = x[0]
    return shared.sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: triplets(x).max(),
        lambda x: triplets(x).maximum(0.1).sum(),
        lambda x: (triplets(x, sp.csr_matrix).todense() * np.ones((4, 1))).sum(),
        lambda x: np.sum(sp.find(triplets(x))[2]),
        lambda x: triplets(x).tolil().data[0][0],
        lambda x: sum(triplets(x).todok().values()),
        truncated,
        resized,
        written_while_shared,
    ],
)
def test_what_has_no_rule_is_reported(function):
    x = np.arange(1.0, 7.0)
    found = diffmagic.gradient(lambda: function(x) + x[0], {"x": x})
    assert "escaped" in [finding.kind for finding in found.findings]


def test_a_matrix_is_itself_during_and_after_the_run():
    x, kept = np.arange(1.0, 7.0), {"constant": sp.csr_array(PLAIN)}
    constant = kept["constant"]

    def loss():
        matrix = kept["made"] = triplets(x)
        kept["is"] = sp.issparse(matrix), isinstance(matrix, sp.csr_array), type(matrix), matrix.tocsr() is matrix
        kept["has"] = matrix.shape, matrix.nnz, (matrix != matrix).nnz
        return matrix.multiply(kept["constant"]).sum()

    assert not diffmagic.gradient(loss, {"x": x}).findings
    assert (kept["is"], kept["has"]) == ((True, True, sp.csr_array, True), ((3, 4), 5, 0))
    assert kept["constant"] is constant and type(kept["made"]) is sp.csr_array


def test_the_data_of_a_matrix_may_be_the_parameter():
    matrix = sp.csr_array(PLAIN)
    found = diffmagic.gradient(lambda: np.sum(matrix @ np.arange(4.0)), {"data": matrix.data})
    np.testing.assert_array_equal(found["data"], matrix.indices)


@pytest.mark.parametrize("kind", [sp.csr_array, sp.lil_matrix, sp.dok_array])
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_a_snapshot_takes_back_writes(kind):
    matrix, snapshot = kind(PLAIN), Snapshot(arrays=True)
    snapshot.reach([matrix])
    matrix[0, 0], matrix[0, 1] = 9.0, 8.0
    snapshot.restore()
    np.testing.assert_array_equal(matrix.toarray(), PLAIN)
