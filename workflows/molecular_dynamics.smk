# The ensemble of molecular_dynamics.py, which must lie beside this file, with one job for each run.
#
#     snakemake -s workflows/molecular_dynamics.smk --executor gpuflow -j 8
#     snakemake -s workflows/molecular_dynamics.smk --executor gpuflow -j 8 --config cells=[10,20,30] steps=50000
#
# Nothing here is specific to gpuflow: `gpu=1` asks for a GPU, and gpuflow learns how much of one.

import sys


rule all:
    input:
        expand(
            "results/argon_{cells}_{replica}.csv",
            cells=config.get("cells", [4, 6, 9]),
            replica=range(1, 1 + config.get("replicas", 2)),
        ),


rule simulate:
    input:
        script=f"{workflow.basedir}/molecular_dynamics.py",
    output:
        "results/argon_{cells}_{replica}.csv",
    params:
        steps=config.get("steps", 200),
    resources:
        gpu=1,
    shell:
        "{sys.executable:q} {input.script:q}"
        " --cells {wildcards.cells} --seed {wildcards.replica} --steps {params.steps} -o {output:q}"
