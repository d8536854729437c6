# Flags on files, shadows and groups.

rule flags:
    input: "shadowed.txt", "pair.b", "piped.txt", "served.txt", "grouped.txt", "near.txt", "totals.txt", "kept.txt"
    output: touch("flags.done")

rule shadowed:
    output: "shadowed.txt"
    shadow: "minimal"
    shell: "echo litter > litter.txt; mv litter.txt {output}; touch more_litter.txt"

rule pair:
    output: multiext("pair", ".a", ".b")
    shell: "echo pair | tee {output} > /dev/null"

rule kept:
    output: protected(ensure("kept.txt", non_empty=True))
    shell: "echo kept > {output}"

rule produce:
    output: pipe("numbers.pipe")
    shell: "seq 1000 > {output}"

rule consume:
    input: "numbers.pipe"
    output: "piped.txt"
    shell: "wc -l < {input} > {output}"

rule serve:
    output: service("service.socket")
    shell: "echo ready > {output}; exec sleep 600"

rule ask:
    input: "service.socket"
    output: "served.txt"
    shell: "until [ -s {input} ]; do sleep 0.1; done; cat {input} > {output}"

rule first:
    output: temp("first.txt")
    group: "chain"
    shell: "echo 5 > {output}"

rule second:
    input: "first.txt"
    output: "grouped.txt"
    group: "chain"
    params: n=lambda wildcards, input: int(open(input[0]).read())
    resources: mem_mb=lambda wildcards, input: 100 + input.size
    shell: "echo {params.n} {resources.mem_mb} > {output}"

rule scratch:
    output: temp("scratch.txt", group_jobs=True)
    shell: "echo near > {output}"

rule near:
    input: "scratch.txt"
    output: "near.txt"
    shell: "cp {input} {output}"

rule add:
    output: update("totals.txt")
    shell: "echo more >> {output}"
