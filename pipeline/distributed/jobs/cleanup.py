"""Clean up after a submitted job: `python -m pipeline.distributed.jobs.cleanup STATUS ARCHIVE`.

Ray evicts cached uploads only by size, so the job's tables would otherwise stay on every node that used them.
"""

import os
import shutil
import sys
import zipfile
from pathlib import Path

UPLOADS_DIRECTORY = "uploads"
SCRATCH_OUTPUT_DIRECTORY = "output"
REMOVE_TIMEOUT_SECONDS = 30.0


def archive_outputs(output: Path, archive: Path) -> None:
    """Zip a failed job's outputs, which may hold the only copy of its model. Only the owner can read `archive`."""
    files = [file for file in output.rglob("*") if file.is_file() and "/." not in f"/{file.relative_to(output)}"]
    if not files:
        return
    archive.touch(0o600, exist_ok=False)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zip_file:
        for file in files:
            zip_file.write(file, file.relative_to(output))


def remove_from_all_nodes(directory: Path) -> list[str]:
    """Remove `directory` on each live node with CPUs, and return the addresses of those that timed out."""
    from pipeline.distributed.connection import open_ray_session

    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)  # Or these tasks would fetch the uploads first.
    with open_ray_session("auto"):
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        remove = ray.remote(num_cpus=0)(lambda: shutil.rmtree(directory, ignore_errors=True))
        nodes = {
            remove.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)).remote(): node
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU")
        }
        _, pending = (
            ray.wait(list(nodes), num_returns=len(nodes), timeout=REMOVE_TIMEOUT_SECONDS) if nodes else ([], [])
        )
        return [nodes[reply]["NodeManagerAddress"] for reply in pending]


def main(status: str, archive: str) -> None:
    work_directory = Path.cwd()
    if status != "0":
        archive_outputs(work_directory / SCRATCH_OUTPUT_DIRECTORY, Path(archive))
    if (work_directory / UPLOADS_DIRECTORY).exists():
        os.chdir(work_directory.parent)
        for node in remove_from_all_nodes(work_directory):
            print(f"The node {node} did not answer, and may still hold the uploaded files in {work_directory}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
