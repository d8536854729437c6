"""An ensemble of molecular dynamics runs with OpenMM, one task for each. Units: nm, ps, K and kJ/mol.

    gpuflow run --devices all workflows/molecular_dynamics.py [PDB]... [--steps N] [-o OUTPUT]

Without files it simulates boxes of argon of mixed sizes. Each run starts cold, is given heat, and is left to itself.
One small system leaves most of a GPU idle, so sharing pays.
"""

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask
import numpy as np
import openmm
from openmm import app, unit

from gpuflow import array_module

RUNS = 12
FORCE_FIELD = ("amber14-all.xml", "amber14/tip3p.xml")
CUTOFF_NM = 0.9


def simulate(system: Any, positions: Any, temperature_k: float, step_ps: float, steps: int, seed: int) -> Any:
    """Returns the kinetic and potential energy at eleven moments, as a table of two columns."""
    # Named, because OpenMM would otherwise fall back to the CPU without a word.
    name, options = ("CPU", {"Threads": "1"}) if array_module() is np else ("CUDA", {"Precision": "mixed"})
    integrator = openmm.VerletIntegrator(step_ps)
    context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName(name), options)
    context.setPositions(positions)
    openmm.LocalEnergyMinimizer.minimize(context)
    # About half of the heat turns into potential energy.
    context.setVelocitiesToTemperature(2 * temperature_k, seed)
    energies = []
    for stride in np.diff(np.linspace(0, steps, 11, dtype=int), prepend=0):
        integrator.step(int(stride))
        state = context.getState(energy=True)
        energies.append(
            [each / unit.kilojoule_per_mole for each in (state.getKineticEnergy(), state.getPotentialEnergy())]
        )
    return np.array(energies)


def run_argon(cells: int, steps: int, seed: int) -> Any:
    """A cube of crystal with `cells` unit cells along each edge, and four atoms in each cell."""
    spacing_nm, system, force = 0.55, openmm.System(), openmm.NonbondedForce()
    system.setDefaultPeriodicBoxVectors(*np.eye(3) * cells * spacing_nm)
    force.setNonbondedMethod(force.CutoffPeriodic)
    force.setCutoffDistance(CUTOFF_NM)
    force.setUseSwitchingFunction(True)
    force.setSwitchingDistance(0.8 * CUTOFF_NM)
    sites = [site for site in itertools.product(range(2 * cells), repeat=3) if sum(site) % 2 == 0]
    for _ in sites:
        system.addParticle(39.95)
        force.addParticle(0.0, 0.3405, 0.996)  # charge, sigma and epsilon
    system.addForce(force)
    return simulate(system, np.array(sites) * spacing_nm / 2, 90.0, 0.008, steps, seed)


def run_structure(path: Path, steps: int, seed: int) -> Any:
    """A PDB file with all its hydrogens: in its periodic box if it has one, and otherwise in a vacuum."""
    try:
        if not any(line.startswith((b"ATOM", b"HETATM")) for line in path.read_bytes().splitlines()):
            raise ValueError("it has no ATOM or HETATM lines")
        pdb = app.PDBFile(str(path))
        method = app.PME if pdb.topology.getPeriodicBoxVectors() else app.NoCutoff
        # Stopping the centre of mass would take energy away, which `check` would notice in a small system.
        options = {"constraints": app.HBonds, "removeCMMotion": False}
        system = app.ForceField(*FORCE_FIELD).createSystem(pdb.topology, method, CUTOFF_NM, **options)
    except (OSError, ValueError, LookupError, AttributeError, AssertionError) as error:
        raise ValueError(f"cannot use {path} as a PDB file: {error}") from None
    return simulate(system, pdb.positions, 300.0, 0.001, steps, seed)


def build(scale: float = 1.0, seed: int = 0, workdir: Path | None = None) -> list[Any]:
    random = np.random.default_rng(seed)
    edges = scale ** (1 / 3) * np.resize([5, 5, 6, 6, 7, 10], RUNS) * random.uniform(0.9, 1.1, RUNS)
    steps = max(int(100 * scale**1.5), 50)
    return [
        dask.delayed(run_argon)(max(round(cells), 4), steps, int(random.integers(1, 2**31)))
        for cells in random.permutation(edges)
    ]


def check(results: Sequence[Any]) -> str:
    drift = np.max([np.ptp(energies.sum(axis=1)) / energies[0, 0] for energies in results])
    assert drift < 0.02, f"a run's energy changed by {drift:.1%} of its heat"
    for energies in results:
        share = energies[5:, 0].mean() / energies[0, 0]
        assert 0.2 < share < 0.9, f"a run kept {share:.0%} of its heat as motion, where about half is expected"
    return f"Every run of {len(results)} shared out its heat, and kept its energy to within {drift:.2%} of that heat."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("structures", nargs="*", type=Path, metavar="PDB")
    parser.add_argument("--cells", type=int, nargs="+", default=[], help="boxes of argon, by unit cells along an edge")
    parser.add_argument("--steps", type=int, default=200, help="steps of each run (default: 200)")
    parser.add_argument("--seed", type=int, default=1, help="for the first velocities (default: 1)")
    parser.add_argument("-o", "--output", type=Path, help="a CSV file for the energies")
    options = parser.parse_args()
    if options.steps < 50 or options.seed < 1 or min(options.cells, default=4) < 4:
        parser.error("--steps must be at least 50, --seed at least 1, and --cells at least 4")
    if not options.structures and not options.cells:
        options.cells = [4, 4, 5, 5, 6, 6, 7, 9]
    systems = [(run_structure, path.absolute()) for path in options.structures] + [
        (run_argon, n) for n in options.cells
    ]
    try:
        results = dask.compute(
            *(dask.delayed(run)(what, options.steps, options.seed + i) for i, (run, what) in enumerate(systems))
        )
        print(check(results))
        if options.output:
            table = [[run, *row] for run, energies in enumerate(results) for row in energies]
            np.savetxt(options.output, table, "%.9g", ",", header="run,kinetic_kj_mol,potential_kj_mol", comments="")
    except (OSError, ValueError, AssertionError, openmm.OpenMMException) as error:
        sys.exit(f"molecular_dynamics: {error}")


if __name__ == "__main__":
    main()
