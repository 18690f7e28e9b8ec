"""Simulates a Lennard-Jones fluid in a periodic box, all in one jitted program.

``farthest_points`` places the atoms apart. Each step of velocity Verlet then finds the pairs within
the cutoff by ``radius_neighbors``, and gets the forces by differentiating their energy. Lengths,
energies and masses are in the potential's own units.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops as jo

CUTOFF, DENSITY, TIME_STEP = 2.5, 0.5, 0.003

State = tuple[Array, Array, Array]
"""The positions, the velocities, and the gradient of the energy."""


class Trajectory(NamedTuple):
    """Each field has a value for each step."""

    kinetic: Array
    potential: Array
    most_neighbors: Array
    """Where this exceeds the size of the lists, some pairs were left out of the forces."""


def lennard_jones(r: Array) -> Array:
    return 4 * (r**-12 - r**-6)


def potential_energy(positions: Array, box: Array, size: int) -> tuple[Array, Array]:
    """Returns the energy, and the most neighbours that an atom has."""
    distances, indices, counts = jo.radius_neighbors(positions, CUTOFF, size=size, box=box)
    r = jnp.where(indices >= 0, distances, CUTOFF)
    # Shifted so that the energy and the force are 0 at the cutoff, and so in the empty slots.
    value, slope = jax.value_and_grad(lennard_jones)(CUTOFF)
    pairs = lennard_jones(r) - value - slope * (r - CUTOFF)
    return pairs.sum() / 2, counts.max()  # Each pair is in two lists.


@partial(jax.jit, static_argnames=("atoms", "steps", "size"))
def simulate(key: Array, atoms: int, steps: int, size: int) -> Trajectory:
    box = jnp.full(3, (atoms / DENSITY) ** (1 / 3))
    for_sites, for_velocities = jax.random.split(key)
    # The margin keeps atoms apart across the boundary too.
    sites = jax.random.uniform(for_sites, (16 * atoms, 3)) * (box - 1)
    positions = sites[jo.farthest_points(sites, atoms)]
    velocities = jax.random.normal(for_velocities, (atoms, 3))
    energy = jax.value_and_grad(partial(potential_energy, box=box, size=size), has_aux=True)

    def step(state: State, _: None) -> tuple[State, Trajectory]:
        positions, velocities, gradient = state
        velocities -= TIME_STEP / 2 * gradient
        positions += TIME_STEP * velocities  # Atoms may leave the box.
        (potential, most_neighbors), gradient = energy(positions)
        velocities -= TIME_STEP / 2 * gradient
        kinetic = jnp.sum(velocities**2) / 2
        return (positions, velocities, gradient), Trajectory(kinetic, potential, most_neighbors)

    return lax.scan(step, (positions, velocities, energy(positions)[1]), length=steps)[1]


def main(atoms: int = 2000, steps: int = 500, size: int = 32) -> None:
    while True:
        kinetic, potential, most_neighbors = simulate(jax.random.key(0), atoms, steps, size)
        if (needed := int(most_neighbors.max())) <= size:
            break
        print(f"An atom had {needed} neighbours, and the lists hold {size}. Running again.")
        size = needed + needed // 4
    print(f"{atoms:,} atoms with up to {needed} neighbours. Energies for each atom:")
    print("  step   kinetic  potential     total")
    for i in (*range(0, steps, steps // 5), steps - 1):
        parts = kinetic[i], potential[i], kinetic[i] + potential[i]
        print(f"{i + 1:6}", *(f"{part / atoms:9.4f}" for part in parts))


if __name__ == "__main__":
    main()
