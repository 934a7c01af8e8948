"""Embeds Parquet files on a Ray cluster, with an actor for each GPU.

    pip install '.[models]' 'ray[data]'
    python examples/ray_embed.py texts/ embeddings/

It joins the cluster that RAY_ADDRESS names, or else starts one here. Without GPUs it has one actor.
"""

import argparse
from typing import Any

import ray


class Embed:
    def __init__(self, model: str, column: str) -> None:
        # Imported in the actor, where Ray has left only its own GPU visible.
        from jaxops.text import Embedder

        self.embedder, self.column = Embedder(model), column

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"embedding": self.embedder.encode(batch[self.column])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("input", help="a Parquet file, or a folder of them")
    parser.add_argument("output", help="a new folder")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--column", default="text")
    arguments = parser.parse_args()
    ray.init(ignore_reinit_error=True)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    embedded = ray.data.read_parquet(arguments.input).map_batches(
        Embed,
        fn_constructor_args=(arguments.model, arguments.column),
        compute=ray.data.ActorPoolStrategy(size=max(gpus, 1)),
        num_gpus=min(gpus, 1),
        batch_size=8192,
    )
    embedded.write_parquet(arguments.output, mode=ray.data.SaveMode.ERROR)


if __name__ == "__main__":
    main()
