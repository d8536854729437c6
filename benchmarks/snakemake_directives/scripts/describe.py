import json
from pathlib import Path

job = globals()["snakemake"]
resources = {name: value for name, value in job.resources.items() if name != "tmpdir"}
Path(job.output[0]).write_text(json.dumps([job.rule, job.threads, resources, job.config], sort_keys=True))
