"""One of the two processes of test_ring_processes.py. Takes a port and its own number."""

import functools
import sys

import jax
from flash_checks import ARRAYS, Problem, runs
from jax.experimental import multihost_utils
from jaxlib import _jax
from rings import mesh_of, on_mesh


def join(port, number):
    # Gloo would listen on the host's own address, and JAX has no setting for that.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    # On a CPU, JAX's collectives across processes hang once their program comes from the cache.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        coordinator_address=f"127.0.0.1:{port}",
        coordinator_bind_address=f"127.0.0.1:{port}",
        num_processes=2,
        process_id=number,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )


def check_ring():
    mask = runs([(1, 7), (2, 9), (0, 2), (3, 6)])
    problem, mesh = Problem.random((1, 24, 24, 2, 32), "float32", mask=mask), mesh_of(sequence=4)
    placed = {
        name: jax.device_put(problem.arguments[name], jax.NamedSharding(mesh, jax.P()))
        for name in ARRAYS
    }
    results, gradients = problem.compiled(on_mesh(mesh), **placed)()
    assert not results["out"].is_fully_addressable
    found = multihost_utils.process_allgather(results | gradients, tiled=True)
    problem.assert_results(found)
    print("checked", *sorted(found))


if __name__ == "__main__":
    join(*map(int, sys.argv[1:]))
    check_ring()
