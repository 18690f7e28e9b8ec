import jax
import numpy as np

from examples import molecular_dynamics


def test_it_reports_an_overflow_and_then_conserves_energy(device, capsys):
    molecular_dynamics.main(atoms=200, steps=300, size=16)
    lines = capsys.readouterr().out.splitlines()
    assert "the lists hold 16" in lines[0]
    _, kinetic, _, total = np.ptp(np.loadtxt(lines[-6:]), axis=0)
    assert total < 1e-3
    assert kinetic > 0.02  # Atoms that felt no force would conserve their energy too.


def test_the_energy_is_that_of_all_pairs_of_images(device):
    rng, side = np.random.default_rng(0), 6.0
    positions = np.indices((5, 5, 5)).reshape(3, -1).T * 1.2 + rng.normal(0, 0.05, (125, 3))
    images = (np.indices((3, 3, 3)).reshape(3, -1).T - 1) * side
    r = np.linalg.norm(positions[:, None, None] - positions[:, None] + images, axis=-1)
    r = r[(r > 0) & (r <= 2.5)]
    pairs = 4 * (r**-12 - r**-6 - 2.5**-12 + 2.5**-6) + (48 * 2.5**-13 - 24 * 2.5**-7) * (r - 2.5)
    energy = jax.jit(molecular_dynamics.potential_energy, static_argnums=2)
    found, _ = energy(positions, np.full(3, side), 64)
    np.testing.assert_allclose(found, pairs.sum() / 2, rtol=1e-5)
